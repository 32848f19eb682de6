"""Workflows and their runs as users see them."""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from kombu.utils import json as kombu_json

from celery_wheel.base.instants import SECOND_US, optional_datetime, to_datetime
from celery_wheel.base.records import json_fields, load_for_browsers
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.workflows.rules.calls import step_run_id
from celery_wheel.workflows.rules.graphs import Step, When, read_graph
from celery_wheel.workflows.rules.outcomes import Outcome, Tally, read_tallies, review
from celery_wheel.workflows.rules.progress import WorkflowState

StepState = Literal["pending", "waiting", "running", "succeeded", "failed", "cancelled", "skipped"]


@dataclass(frozen=True)
class Workflow:
    """The present version of a workflow."""

    name: str
    version: int
    steps: dict[str, dict[str, Any]]
    """Its steps as `put` takes them, without defaults. Each comes after those that it needs."""
    group: str | None
    changed_at: datetime

    @classmethod
    def from_row(cls, row: Any) -> "Workflow":
        steps = {name: _keywords(step) for name, step in read_graph(row.graph).items()}
        return cls(row.name, row.version, steps, row.group, to_datetime(row.changed_us))

    def to_json(self) -> dict[str, Any]:
        return json_fields(self) | {"steps": load_for_browsers(json.dumps(self.steps))}


@dataclass(frozen=True)
class StepRun:
    """One step of a workflow run, as it stood when it was read."""

    name: str
    task: str
    """The name of its task. A step that has none has "workflow:NAME" or "wait_for:EVENT" here."""
    needs: tuple[str, ...]
    shards: int | None
    """The number of its shards. For a mapped step that has begun, that is the number of its elements."""
    state: StepState
    """It is pending until its needs have ended, and skipped if they did not call for it."""
    succeeded: int = 0
    """The number of its shards that have succeeded. `failed` counts those that have failed."""
    failed: int = 0
    run_id: str | None = None
    """The id of its run in `wheel.runs`, or that of its first shard. A step's workflow run has the same id."""
    started_at: datetime | None = None
    finished_at: datetime | None = None
    error: str | None = None
    map: str | None = None
    when: When = "succeeded"
    workflow: str | None = None
    wait_for: str | None = None

    @property
    def state_in_words(self) -> str:
        """Its state, with the event that it is waiting for."""
        return f"waiting for {self.wait_for}" if self.wait_for and self.state == "waiting" else self.state

    def to_json(self) -> dict[str, Any]:
        return json_fields(self) | {"needs": list(self.needs)}


@dataclass(frozen=True)
class WorkflowRun:
    """A run of a workflow, as it stood when it was read."""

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
    parent: str | None = None
    """The id of the workflow run of which it is a step."""

    @classmethod
    def from_row(
        cls, row: Any, first_runs: Mapping[str, Any], unstopped: Container[str] = ()
    ) -> "WorkflowRun":
        """Make a run of a row, and those of `first_run_ids` by id. Runs in `unstopped` are cancelled but run on."""
        graph, tallies, steps = read_graph(row.graph), read_tallies(row.tallies), {}
        outcomes = review(graph, tallies, row.state == "cancelled").outcomes
        for name, step in graph.items():
            if (tally := tallies.get(name)) and not tally.is_withdrawn:
                id = _first_run_id(row.id, step)
                steps[name] = _begun(step, tally, first_runs.get(id), id in unstopped)
            else:
                is_pending = row.finished_us is None and outcomes[name] is Outcome.UNDECIDED
                steps[name] = _step_run(step, "pending" if is_pending else "skipped")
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
            parent=row.parent,
        )

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(kombu_json.loads(self._input))

    @property
    def is_finished(self) -> bool:
        """Whether nothing is under way. A cancelled run may still be cleaning up."""
        return self.finished_at is not None

    @property
    def waits_for(self) -> list[str]:
        """The events for which its steps are waiting now."""
        waiting = (step.wait_for for step in self.steps.values() if step.state == "waiting")
        return list(dict.fromkeys(filter(None, waiting)))

    def to_json(self) -> dict[str, Any]:
        steps = {name: step.to_json() for name, step in self.steps.items()}
        return json_fields(self) | {"steps": steps, "kwargs": load_for_browsers(self._input)}


def first_run_ids(row: Any) -> list[str]:
    graph = read_graph(row.graph)
    return [_first_run_id(row.id, graph[name]) for name in read_tallies(row.tallies)]


def _first_run_id(id: str, step: Step) -> str:
    return step_run_id(id, step.name, 0 if step.shards or step.map else None)


def _step_run(step: Step, state: StepState) -> StepRun:
    kind = {name: getattr(step, name) for name in ("map", "when", "workflow", "wait_for")}
    return StepRun(step.name, step.task, step.needs, step.shards, state, **kind)


def _begun(step: Step, tally: Tally, first: RunRecord | None, runs_on: bool) -> StepRun:
    """Describe a step that has begun. A mapped one has no `first` run if it had no elements."""
    state: StepState
    if is_over := tally.is_over(step) and not runs_on:
        state = "failed" if tally.failed else "cancelled" if tally.cancelled else "succeeded"
    else:
        state = "running" if tally.ended or (first and first.started_us) else "waiting"
    return replace(
        _step_run(step, state),
        shards=tally.parts(step),
        succeeded=tally.succeeded,
        failed=tally.failed,
        run_id=first.id if first else None,
        started_at=optional_datetime(first.started_us if first else None),
        finished_at=optional_datetime(tally.last_end_us if is_over else None),
        error=tally.error or (first.error if first else None),
    )


def _keywords(step: Step) -> dict[str, Any]:
    optional = {
        "task": None if step.workflow or step.wait_for else step.task,
        "workflow": step.workflow,
        "wait_for": step.wait_for,
        "map": step.map,
        "needs": list(step.needs),
        "when": step.is_handler and step.when,
        **Call(*json.loads(step.call))._asdict(),
        "wait": step.wait_us / SECOND_US,
        "at_most": (step.at_most_us or 0) / SECOND_US,
    }
    return {name: value for name, value in optional.items() if value} | dict(json.loads(step.policy))
