"""A run of a workflow: how its steps stand, and which are next."""

import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from celery_wheel.base.ids import due_of_run, partition_in, run_id
from celery_wheel.base.text import clip
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.workflows.rules.graphs import Graph, Step, read_graph

WorkflowState = Literal["running", "succeeded", "failed", "cancelled"]
WORKFLOW_STATES: tuple[WorkflowState, ...] = get_args(WorkflowState)
End = Literal["succeeded", "failed", "cancelled"]

# A longer input is not copied to each step and shard, but read when a message is built.
LONGEST_COPIED_INPUT = 1000
# A longer result is not handed to the next step in memory, but read when its message is built.
LONGEST_HANDED_RESULT = 10_000

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Tally(NamedTuple):
    """How the runs of a begun step have ended. With counts, a shard costs the same however many there are."""

    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    last_end_us: int | None = None
    error: str | None = None

    @property
    def ended(self) -> int:
        return self.succeeded + self.failed + self.cancelled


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

    def to_text(self) -> str:
        fields = self._asdict()
        if not self.known:
            # The first release refuses a key that it does not know.
            del fields["known"]
        return _encode(fields)

    @classmethod
    def from_text(cls, text: str) -> "StepCall":
        return cls(**json.loads(text))


def step_run_id(workflow_run: str, step: str, shard: int | None) -> str:
    """Return the id of a step's run. Those of its shards sort in their order, and are stored and sent so."""
    at_us = due_of_run(workflow_run) + (shard or 0)
    return run_id(at_us, partition_in(workflow_run), f"{workflow_run}\n{step}\n{shard}")


def read_tallies(text: str) -> dict[str, Tally]:
    return {name: Tally(*values) for name, values in json.loads(text).items()}


@dataclass(slots=True)
class Flow:
    """A workflow run while its row is locked."""

    id: str
    workflow: str
    graph_text: str
    # None if it is too long to be copied.
    input: str | None
    schedule: str | None
    group: str | None = None
    state: WorkflowState = "running"
    tallies: dict[str, Tally] = field(default_factory=dict)
    finished_us: int | None = None
    error: str | None = None
    # The short results of the unsharded steps that have succeeded in this transaction.
    fresh_results: dict[str, str] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return read_graph(self.graph_text)

    def count(
        self, step: str, was: str | None, now: str | None, at_us: int | None = None, error: str | None = None
    ) -> None:
        """Count that one run of a step has moved from one end to another. None stands for not having ended."""
        tally = self.tallies[step]._asdict()
        if was:
            tally[was] -= 1
        if now:
            tally[now] += 1
            tally["last_end_us"] = max(at_us or 0, tally["last_end_us"] or 0)
        if now == "failed" or (now == "cancelled" and not tally["failed"]):
            tally["error"] = error
        elif not tally["failed"] and not tally["cancelled"]:
            tally["error"] = None
        self.tallies[step] = Tally(**tally)

    def advance(self, now_us: int) -> list[Step]:
        """Begin the steps whose needs are met, and end the run if nothing is under way.

        A failed run can go on by itself, since the worker of a lost step may come back with a success.
        """
        if self.state == "cancelled":
            return []
        graph, tallies = self.graph, self.tallies
        done = {name for name, tally in tallies.items() if tally.succeeded == graph[name].size}
        ready = [step for name, step in graph.items() if name not in tallies and done.issuperset(step.needs)]
        tallies.update((step.name, Tally()) for step in ready)
        if any(tally.ended < graph[name].size for name, tally in tallies.items()):
            self.reopen()
        elif len(done) == len(graph):
            self.finish("succeeded", now_us, None)
        elif failed := next((name for name, tally in tallies.items() if tally.failed), None):
            self.finish("failed", now_us, f"Step {failed!r} failed: {tallies[failed].error}")
        else:
            self.finish("cancelled", now_us, f"Step {min(tallies.keys() - done)!r} was cancelled.")
        return ready

    def finish(self, state: End, now_us: int, error: str | None) -> None:
        self.state, self.finished_us, self.error = state, now_us, error and clip(error)

    def reopen(self) -> None:
        self.state, self.finished_us, self.error = "running", None, None

    def unsucceeded_ids(self) -> list[str]:
        """Return the ids of the runs of each step that has begun and not succeeded as a whole."""
        return [
            step_run_id(self.id, name, shard)
            for name, tally in self.tallies.items()
            if tally.succeeded < self.graph[name].size
            for shard in self.graph[name].shard_numbers
        ]

    def with_fresh_results(self, step: Step, its_runs: list[RunRecord]) -> list[RunRecord]:
        """Return copies of a step's runs that carry the results at hand, for the process that will send them."""
        if not (
            known := {need: self.fresh_results[need] for need in step.needs if need in self.fresh_results}
        ):
            return its_runs
        call = self._call_of(step)._replace(known=known).to_text()
        return [run._replace(call=call) for run in its_runs]

    def _call_of(self, step: Step) -> StepCall:
        graph = self.graph
        needs = {need: graph[need].shards for need in step.needs}
        is_needed = any(step.name in other.needs for other in graph.values())
        return StepCall(
            self.workflow, self.id, step.name, self.schedule, step.call, self.input, needs, is_needed
        )

    def runs_of(self, step: Step, due_us: int, state: RunState, next_check_us: int) -> list[RunRecord]:
        """Return a run for a step that begins, or one for each of its shards."""
        partition, call = partition_in(self.id), self._call_of(step).to_text()
        return [
            RunRecord(
                id=step_run_id(self.id, step.name, shard),
                partition=partition,
                rank=step.rank,
                attempt=0,
                due_us=due_us,
                shard=shard,
                task=step.task,
                policy=step.policy,
                call=call,
                state=state,
                next_check_us=next_check_us,
                workflow_run=self.id,
                step=step.name,
                group=self.group,
            )
            for shard in step.shard_numbers
        ]
