"""A run of a workflow: how its steps stand, and which are next."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.ids import partition_in
from celery_wheel.base.text import clip
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.workflows.rules.calls import StepCall, signal_id, step_run_id, step_run_ids
from celery_wheel.workflows.rules.graphs import Graph, Step, ancestors, final_steps, read_graph
from celery_wheel.workflows.rules.outcomes import Outcome, Tally, review
from celery_wheel.workflows.rules.results import Shape, elements_of, skips_rest

WorkflowState = Literal["running", "succeeded", "failed", "cancelled"]
WORKFLOW_STATES: tuple[WorkflowState, ...] = get_args(WorkflowState)
End = Literal["succeeded", "failed", "cancelled"]

# A longer input is not copied to each step and shard, but read when a message is built.
LONGEST_COPIED_INPUT = 1000
# A longer result is not handed to the next step in memory, but read when its message is built.
LONGEST_HANDED_RESULT = 10_000


class Beginning(NamedTuple):
    """A step whose needs have just called for it."""

    step: Step
    # For a mapped step, its elements as JSON.
    items: list[str] | None = None
    # It had been withdrawn, so it has its runs already, and those that did not succeed are to be replayed.
    is_repeat: bool = False


@dataclass(slots=True)
class Flow:
    """A workflow run as it was read, or while its row is locked."""

    id: str
    workflow: str
    graph_text: str
    # None if it is too long to be copied.
    input: str | None
    schedule: str | None
    group: str | None = None
    state: WorkflowState = "running"
    tallies: dict[str, Tally] = field(default_factory=dict)
    # A cancelled run has none until it has cleaned up.
    finished_us: int | None = None
    error: str | None = None
    # The workflow run of which it is a step.
    parent: str | None = None
    # The stored form of the trace that all its steps join.
    trace: str | None = None
    # That of its partition, which is None while there are no holds.
    holds_version: int | None = None
    # The short results of the unsharded steps that have succeeded in this transaction.
    fresh_results: dict[str, str] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return read_graph(self.graph_text)

    @property
    def is_finished(self) -> bool:
        return self.finished_us is not None

    def count(
        self,
        step: str,
        was: str | None,
        now: str | None,
        at_us: int | None = None,
        error: str | None = None,
        result: str | None = None,
    ) -> None:
        """Count that one run of a step has moved from one end to another. None stands for not having ended."""
        tally = self.tallies[step]._asdict()
        tally["is_withdrawn"] = False
        if was:
            tally[was] -= 1
        if now:
            tally[now] += 1
            tally["last_end_us"] = max(at_us or 0, tally["last_end_us"] or 0)
        if now == "failed" or (now == "cancelled" and not tally["failed"]):
            tally["error"] = error
        elif not tally["failed"] and not tally["cancelled"]:
            tally["error"] = None
        # A signal's data comes from outside, and has no say in what runs.
        if now == "succeeded" and skips_rest(result) and not self.graph[step].wait_for:
            tally["skips_rest"] = True
        self.tallies[step] = Tally(**tally)

    def advance(self, now_us: int, result_of: Callable[[str], Any]) -> list[Beginning]:
        """Begin the steps that their needs call for, and end the run if nothing is under way.

        `result_of` reads the result of a step that another maps. A failed run can go on by itself, since the
        worker of a lost step may come back with a success.
        """
        begun: list[Beginning] = []
        while True:
            found = review(self.graph, self.tallies, self.state == "cancelled")
            for name in found.withdrawn:
                self.tallies[name] = self.tallies[name]._replace(is_withdrawn=True)
            begun += (self._begin(step, now_us, result_of) for step in found.ready)
            # A mapped step without elements ends as it begins.
            if not any(self.tallies[step.name].is_over(step) for step in found.ready):
                self._conclude(found.outcomes, now_us)
                return begun

    def cancel(self, why: str | None) -> list[Step]:
        """Mark the run as cancelled, and return the steps whose runs are to be stopped. Call `advance` next."""
        self.state, self.finished_us, self.error = "cancelled", None, why and clip(why)
        return [step for step in self.unsucceeded() if step.when != "always"]

    def reopen(self) -> None:
        self.state, self.finished_us, self.error = "running", None, None

    def unsucceeded(self) -> list[Step]:
        """Return the steps that have begun and not succeeded as a whole."""
        graph = self.graph
        return [graph[name] for name, one in self.tallies.items() if one.succeeded < one.size(graph[name])]

    def waiting(self) -> list[Step]:
        """Return the steps that are waiting for a signal."""
        return [step for step in self.unsucceeded() if step.wait_for and not self.tallies[step.name].ended]

    def repeatable(self, asked: Collection[str]) -> set[str]:
        """Return those of some steps that may be sent again. A handler must first see how its needs end this time."""
        return {
            step.name for step in review(self.graph, self.tallies, again=asked).ready if step.name in asked
        }

    def cleaning_up(self) -> str | None:
        """Name a step that is under way although one before it has failed or was cancelled, if there is any."""
        is_ending = self.state == "cancelled" and not self.is_finished
        for step in self.unsucceeded():
            is_left_over = is_ending or (step.is_handler and self.failures(step.name))
            if is_left_over and not self.tallies[step.name].is_over(step):
                return step.name
        return None

    def failures(self, step: str) -> dict[str, str]:
        """Return the reason of each step before this one that has failed or was cancelled."""
        before = ((name, self.tallies.get(name)) for name in ancestors(self.graph, step))
        return {
            name: tally.error or ("It failed." if tally.failed else "It was cancelled.")
            for name, tally in before
            if tally and (tally.failed or tally.cancelled) and not tally.is_withdrawn
        }

    def shapes(self, steps: Iterable[str]) -> dict[str, Shape | None]:
        """Say where the results of some steps are. One that has not begun has none."""
        graph, shapes = self.graph, dict[str, Shape | None]()
        for name in steps:
            tally = self.tallies.get(name)
            shapes[name] = tally and Shape(tally.parts(graph[name]), graph[name].workflow is not None)
        return shapes

    def run_ids(self, steps: Iterable[Step]) -> list[str]:
        """Return the ids of the runs of some steps that have begun."""
        parts = ((step.name, self.tallies[step.name].parts(step)) for step in steps)
        return [id for name, count in parts for id in step_run_ids(self.id, name, count)]

    def all_run_ids(self) -> list[str]:
        """Return the ids of the runs of all its steps, and those that its signals have or would have."""
        events = {step.wait_for for step in self.graph.values() if step.wait_for}
        begun = self.run_ids(self.graph[name] for name in self.tallies)
        return begun + [signal_id(self.id, event) for event in sorted(events)]

    def with_fresh_results(self, step: Step, its_runs: list[RunRecord]) -> list[RunRecord]:
        """Return copies of a step's runs that carry the results at hand, for the process that will send them."""
        known = {need: self.fresh_results[need] for need in step.needs if need in self.fresh_results}
        if not known or step.map:
            return its_runs
        call = self._call_of(step)._replace(known=known).to_text()
        return [run._replace(call=call) for run in its_runs]

    def runs_of(
        self, beginning: Beginning, due_us: int, state: RunState, next_check_us: int | None
    ) -> list[RunRecord]:
        """Return a run for a step that begins, or one for each of its shards or elements."""
        step, items = beginning.step, beginning.items
        partition, call = partition_in(self.id), self._call_of(step)
        calls: Iterable[tuple[int | None, str]]
        if items is not None:
            calls = enumerate(call._replace(elements=len(items), item=item).to_text() for item in items)
        else:
            calls = enumerate([call.to_text()] * step.shards) if step.shards else [(None, call.to_text())]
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
                call=text,
                state=state,
                next_check_us=next_check_us,
                workflow_run=self.id,
                step=step.name,
                group=self.group,
                trace=self.trace,
            )
            for shard, text in calls
        ]

    def _begin(self, step: Step, now_us: int, result_of: Callable[[str], Any]) -> Beginning:
        graph, tallies = self.graph, self.tallies
        if (old := tallies.get(step.name)) and old.size(step):
            tallies[step.name] = old._replace(failed=0, cancelled=0, error=None, is_withdrawn=False)
            return Beginning(step, is_repeat=True)
        if step.map is None:
            tallies[step.name] = Tally()
            return Beginning(step)
        try:
            items = self._items_of(step, graph[step.map], result_of)
            tallies[step.name] = Tally(last_end_us=None if items else now_us, elements=len(items))
        except InvalidError as error:
            items, tallies[step.name] = (
                [],
                Tally(failed=1, last_end_us=now_us, error=clip(str(error)), elements=0),
            )
        return Beginning(step, items)

    def _items_of(self, step: Step, source: Step, result_of: Callable[[str], Any]) -> list[str]:
        tally = self.tallies.get(source.name)
        # Only a handler can meet a list that was never made, and it then has nothing to do.
        if tally is None or tally.failed or tally.cancelled or tally.skips_rest:
            return []
        other_runs = sum(one.size(self.graph[name]) for name, one in self.tallies.items())
        return elements_of(
            result_of(source.name), source.name, other_runs, len(self._call_of(step).to_text())
        )

    def _conclude(self, outcomes: dict[str, Outcome], now_us: int) -> None:
        graph, tallies = self.graph, self.tallies
        undecided = [graph[name] for name, outcome in outcomes.items() if outcome is Outcome.UNDECIDED]
        if self.state == "cancelled":
            # A workflow among its steps may be cleaning up too.
            is_cleaning_up = any(step.when == "always" or step.workflow for step in undecided)
            self.finished_us = None if is_cleaning_up else self.finished_us or now_us
            return
        if undecided:
            self.reopen()
            return
        counted = {name: tally for name, tally in tallies.items() if not tally.is_withdrawn}
        if failed := next((name for name, tally in counted.items() if tally.failed), None):
            self._finish("failed", now_us, f"Step {failed!r} failed: {tallies[failed].error}")
        elif cancelled := [name for name, tally in counted.items() if tally.cancelled]:
            self._finish("cancelled", now_us, f"Step {min(cancelled)!r} was cancelled.")
        else:
            self._finish("succeeded", now_us, None)

    def _finish(self, state: End, now_us: int, error: str | None) -> None:
        self.state, self.finished_us, self.error = state, now_us, error and clip(error)

    def _call_of(self, step: Step) -> StepCall:
        graph = self.graph
        needs = {need: graph[need].shards for need in step.needs}
        is_needed = any(step.name in other.needs for other in graph.values()) or (
            self.parent is not None and step.name in final_steps(graph)
        )
        reads_run = step.is_handler or any(graph[need].map or graph[need].workflow for need in step.needs)
        call = StepCall(
            self.workflow, self.id, step.name, self.schedule, step.call, self.input, needs, is_needed
        )
        return call._replace(reads_run=True) if reads_run else call
