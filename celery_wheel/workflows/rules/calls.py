"""The runs that belong to a workflow run: their ids, and what they store in place of a task and its call."""

import json
from typing import NamedTuple

from celery_wheel.base.ids import due_of_run, partition_in, run_id

# A step that waits, and a signal, store one of these and the event as their task. Neither has a message.
WAIT_PREFIX, SIGNAL_PREFIX = "wait_for:", "signal:"

_encode = json.JSONEncoder(separators=(",", ":")).encode


class StepCall(NamedTuple):
    """The `call` of a step's run. What the task gets depends on its signature, so sending settles that."""

    workflow: str
    workflow_run: str
    step: str
    schedule: str | None
    call: str
    input: str | None
    # The steps that it needs, each with its shards.
    needs: dict[str, int | None]
    is_needed: bool
    # The results of some needs as JSON, which a worker hands to itself so as not to read them. Never stored.
    known: dict[str, str] | None = None
    # True if `needs` does not say where their results are, so that the workflow run has to be read.
    reads_run: bool | None = None
    # For a mapped step, the number of elements, and this run's own as JSON.
    elements: int | None = None
    item: str | None = None

    def to_text(self) -> str:
        """Write the stored form. It leaves out unused fields, since the first release refuses their keys."""
        optional = self._field_defaults
        return _encode(
            {name: value for name, value in self._asdict().items() if value or name not in optional}
        )

    @classmethod
    def from_text(cls, text: str) -> "StepCall":
        return cls(**json.loads(text))


def step_run_id(workflow_run: str, step: str, shard: int | None) -> str:
    """Return the id of a step's run. Those of its shards sort in their order, and are stored and sent so."""
    at_us = due_of_run(workflow_run) + (shard or 0)
    return run_id(at_us, partition_in(workflow_run), f"{workflow_run}\n{step}\n{shard}")


def step_run_ids(workflow_run: str, step: str, parts: int | None) -> list[str]:
    """Return the ids of all the runs of a step that has so many shards or elements."""
    return [step_run_id(workflow_run, step, shard) for shard in ((None,) if parts is None else range(parts))]


def signal_id(workflow_run: str, event: str) -> str:
    """Return the id of the run that keeps a signal. A repeated signal has the same, and so is not stored."""
    return run_id(due_of_run(workflow_run), partition_in(workflow_run), f"{workflow_run}\n\n{event}")
