"""Workflows and their runs as users see them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from kombu.utils import json as kombu_json

from celery_wheel.base.instants import SECOND_US, optional_datetime, to_datetime
from celery_wheel.runs.rules.call import Call
from celery_wheel.workflows.rules.graphs import Step, read_graph
from celery_wheel.workflows.rules.progress import Tally, WorkflowState, read_tallies, step_run_id

StepState = Literal["pending", "waiting", "running", "succeeded", "failed", "cancelled", "skipped"]


@dataclass(frozen=True)
class Workflow:
    """The present version of a workflow."""

    name: str
    version: int
    steps: dict[str, dict[str, Any]]
    """As `put` takes them, without defaults. Each comes after those that it needs."""
    group: str | None
    changed_at: datetime

    @classmethod
    def from_row(cls, row: Any) -> "Workflow":
        steps = {name: _keywords(step) for name, step in read_graph(row.graph).items()}
        return cls(row.name, row.version, steps, row.group, to_datetime(row.changed_us))

    def to_json(self) -> dict[str, Any]:
        return _plain(self) | {"steps": _for_browsers(json.dumps(self.steps))}


@dataclass(frozen=True)
class StepRun:
    """One step of a workflow run, as it stood when it was read."""

    name: str
    task: str
    needs: tuple[str, ...]
    shards: int | None
    state: StepState
    """It is pending until its needs are met, and skipped if the run ended before that."""
    succeeded: int = 0
    """With `failed`, a count of its shards."""
    failed: int = 0
    run_id: str | None = None
    """Its run in `wheel.runs`, or that of its first shard."""
    started_at: datetime | None = None
    finished_at: datetime | None = None
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        return _plain(self) | {"needs": list(self.needs)}


@dataclass(frozen=True)
class WorkflowRun:
    """A run as it stood when it was read."""

    id: str
    workflow: str
    version: int
    state: WorkflowState
    steps: dict[str, StepRun]
    key: str | None
    schedule: str | None
    group: str | None
    created_at: datetime
    finished_at: datetime | None
    error: str | None
    _input: str = field(repr=False)
    began: bool = field(default=False, compare=False)
    """Whether the call of `start` that returned it began it, and did not find its key in use."""

    @classmethod
    def from_row(cls, row: Any, first_runs: Mapping[str, Any]) -> "WorkflowRun":
        """`first_runs` holds the rows of `first_run_ids`, by id."""
        tallies, steps = read_tallies(row.tallies), {}
        for name, step in read_graph(row.graph).items():
            if first := first_runs.get(_first_run_id(row.id, step)):
                steps[name] = _begun(step, tallies[name], first)
            else:
                state: StepState = "pending" if row.state == "running" else "skipped"
                steps[name] = StepRun(name, step.task, step.needs, step.shards, state)
        times = to_datetime(row.created_us), optional_datetime(row.finished_us)
        return cls(
            row.id,
            row.workflow,
            row.version,
            row.state,
            steps,
            row.key,
            row.schedule,
            row.group,
            *times,
            row.error,
            row.input,
        )

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(kombu_json.loads(self._input))

    @property
    def is_finished(self) -> bool:
        return self.state != "running"

    def to_json(self) -> dict[str, Any]:
        steps = {name: step.to_json() for name, step in self.steps.items()}
        return _plain(self) | {"steps": steps, "kwargs": _for_browsers(self._input)}


def first_run_ids(row: Any) -> list[str]:
    graph = read_graph(row.graph)
    return [_first_run_id(row.id, graph[name]) for name in read_tallies(row.tallies)]


def _first_run_id(id: str, step: Step) -> str:
    return step_run_id(id, step.name, 0 if step.shards else None)


def _begun(step: Step, tally: Tally, first: Any) -> StepRun:
    state: StepState
    if is_over := tally.ended == step.size:
        state = "failed" if tally.failed else "cancelled" if tally.cancelled else "succeeded"
    else:
        state = "running" if tally.ended or first.started_us else "waiting"
    return StepRun(
        *(step.name, step.task, step.needs, step.shards, state, tally.succeeded, tally.failed, first.id),
        started_at=optional_datetime(first.started_us),
        finished_at=optional_datetime(tally.last_end_us if is_over else None),
        error=tally.error or first.error,
    )


def _keywords(step: Step) -> dict[str, Any]:
    call = Call(*json.loads(step.call))._asdict()
    optional = {"needs": list(step.needs), **call, "wait": step.wait_us / SECOND_US}
    return {"task": step.task, **{k: v for k, v in optional.items() if v}, **json.loads(step.policy)}


def _plain(record: object) -> dict[str, Any]:
    return {
        name: value.isoformat() if isinstance(value, datetime) else value
        for name, value in vars(record).items()
        if not name.startswith("_")
    }


def _for_browsers(text: str) -> Any:
    """JSON has no NaN, and a browser would refuse the whole text."""
    return json.loads(text, parse_constant=str)
