"""Moves workflow runs on. Each stays locked until the transaction ends, so a join begins once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from celery_wheel.base.ids import partition_in
from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.endings import Ending, replayed, resumed
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import FINISHED, GRACE_US
from celery_wheel.runs.sql import history, moves, rows
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.schedules import turns
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.store.schema import workflow_runs
from celery_wheel.workflows.rules.graphs import Step
from celery_wheel.workflows.rules.outcomes import tallies_text
from celery_wheel.workflows.rules.progress import (
    LONGEST_COPIED_INPUT,
    LONGEST_HANDED_RESULT,
    Beginning,
    Flow,
    WorkflowState,
)
from celery_wheel.workflows.sql import flows, results, signals
from celery_wheel.workflows.sql.definitions import StoredWorkflow

# A worker leaves more than this to the nodes, which pace a burst and put urgent runs first.
_MOST_SENT_BY_WORKER = 500

_OPEN = MoveStatement(Move.OPEN, next_check_us=None, finished_us=None, error=None, stopping_until_us=None)


class KeyTakenError(Exception):
    """A workflow run could not be started, since another has its key. The transaction must be rolled back."""


class Start(NamedTuple):
    """What a new workflow run is made from. Its first steps are due at `created_us`."""

    workflow: StoredWorkflow
    id: str
    input: str
    created_us: int
    key: str | None = None
    schedule: str | None = None
    # If None, the run is in its workflow's group.
    group: str | None = None
    parent: str | None = None
    trace: str | None = None


@dataclass
class Outbox:
    """The next steps that a worker commits as sending, to publish them itself. A node stands in if it dies."""

    has_task: Callable[[str], bool]
    runs: list[RunRecord] = field(default_factory=list)
    # Whether a hold covers a run, given the `holds_version`. It is asked only while there are holds, and what it
    # answers True for is left to a node.
    is_held: Callable[[Connection, int, RunRecord], bool] = field(default=lambda *_: True, kw_only=True)

    def has_room_for(self, task: str, count: int) -> bool:
        return len(self.runs) + count <= _MOST_SENT_BY_WORKER and self.has_task(task)


class Advancer:
    """Changes workflow runs inside one transaction.

    Lock or start some, change them, and then call `write` and pass what it returns to `lifecycle.end`.
    """

    def __init__(self, connection: Connection, database: Database, now_us: int) -> None:
        self.flows: dict[str, Flow] = {}
        # The runs of the steps that `write` began.
        self.begun: list[RunRecord] = []
        self._connection, self._database, self._now_us = connection, database, now_us
        # How those that had finished had done so.
        self._ends_before: dict[str, WorkflowState] = {}
        # The workflow runs in which a waiting step may have its signal now.
        self._to_answer: set[str] = set()
        # Until then, tasks that were cancelled here may still be running.
        self._stopping_until_us = 0
        self._starts: dict[str, Start] = {}
        self._endings: list[Ending] = []

    def lock(self, ids: Collection[str]) -> None:
        """Lock workflow runs and add them to `flows`. One that does not exist is left out."""
        locked = flows.read(self._connection, self._database, set(ids) - self.flows.keys(), lock=True)
        self.flows |= locked
        self._ends_before |= {id: flow.state for id, flow in locked.items() if flow.is_finished}

    def lock_with_steps(self, ids: Collection[str]) -> None:
        """Lock their steps first, as a worker does. The other order would deadlock with a busy step's shards."""
        found = flows.read(self._connection, self._database, ids).values()
        steps = [id for flow in found for id in flow.run_ids(flow.unsucceeded())]
        rows.read(self._connection, self._database, steps, lock=True)
        self.lock(ids)

    def start(self, start: Start) -> Flow:
        """Add a workflow run. If its key is taken, `write` raises `KeyTakenError`."""
        input = start.input if len(start.input) <= LONGEST_COPIED_INPUT else None
        group = start.group or (None if start.workflow.group == CODE_GROUP else start.workflow.group)
        flow = Flow(
            start.id,
            start.workflow.name,
            start.workflow.graph,
            input,
            start.schedule,
            group,
            parent=start.parent,
            trace=start.trace,
        )
        self.flows[flow.id], self._starts[flow.id] = flow, start
        return flow

    def follow(self, ended: Sequence[Ended]) -> None:
        """Count the ends of steps and note signals. A cancelled run takes the workflow run that it began with it."""
        steps = [one for one in ended if one.after.workflow_run and one.before.counted != "succeeded"]
        stopped = [run for _, run in ended if run.state == "cancelled" and run.workflow]
        self.lock_with_steps([run.id for run in stopped])
        self.lock([one.after.workflow_run or "" for one in steps])
        for before, after in steps:
            if (flow := self.flows.get(after.workflow_run or "")) is None:
                continue
            if after.step is None:
                self._to_answer.add(flow.id)
                continue
            flow.count(
                after.step, before.counted, after.counted, after.finished_us, after.error, after.result
            )
            self._stopping_until_us = max(self._stopping_until_us, after.stopping_until_us or 0)
            if after.shard is None and after.result and len(after.result) <= LONGEST_HANDED_RESULT:
                flow.fresh_results[after.step] = after.result
        for run in stopped:
            if (flow := self.flows.get(run.id)) and flow.state == "running":
                self.cancel(flow, run.error)

    def cancel(self, flow: Flow, why: str | None) -> None:
        """Cancel a workflow run with its steps, and the workflow runs that those have started."""
        stopped = flow.cancel(why)
        why = "Its workflow run was cancelled."
        of_workflows = flow.run_ids(step for step in stopped if step.workflow)
        self.lock_with_steps(of_workflows)
        # The step of each of these ends when that run does, which may be after it has cleaned up.
        children = {id: one for id in of_workflows if (one := self.flows.get(id)) and not one.is_finished}
        for child in children.values():
            if child.state == "running":
                self.cancel(child, why)
        ids = (id for id in flow.run_ids(stopped) if id not in children)
        self._endings += (Ending(id, "cancelled", self._now_us, why) for id in ids)

    def resume(self, flow: Flow) -> None:
        """Send a workflow run's failed and cancelled steps again, at once or when its schedule's turn comes."""
        if self._may_go_on(flow):
            self.restart(flow)
        else:
            self._queue_occurrence(flow)

    def restart(self, flow: Flow) -> None:
        """Resume a workflow run that has its turn."""
        flow.reopen()
        self.replay(
            history.lock_replayable(self._connection, self._database, flow.run_ids(flow.unsucceeded()))
        )

    def replay(self, locked: Sequence[RunRecord], revives: bool = True) -> int:
        """Send finished runs again, and return how many. A cancelled workflow run goes on only if `revives`."""
        asked = defaultdict[str, set[str]](set)
        for run in locked:
            if run.workflow_run:
                asked[run.workflow_run].add(run.step or "")
        self.lock(asked)
        found = [self.flows[id] for id in sorted(asked) if id in self.flows]
        allowed = {
            flow.id: flow.repeatable(asked[flow.id]) if revives or flow.state != "cancelled" else set()
            for flow in found
        }
        queued = {flow.id for flow in found if allowed[flow.id] and not self._may_go_on(flow)}
        taken = [run for run in locked if run.step in allowed.get(run.workflow_run or "", [run.step])]
        now = [run for run in taken if run.workflow_run not in queued]
        self._uncount(now)
        self._send_again(now)
        for id in queued:
            self._queue_occurrence(self.flows[id])
        return len(taken)

    def uncount(self, claimed: Sequence[RunRecord]) -> None:
        """Take back the ends of steps that have been claimed again."""
        steps = [run for run in claimed if run.workflow_run and run.counted not in (None, "succeeded")]
        self.lock([run.workflow_run or "" for run in steps])
        self._uncount(steps, revives=False)
        moves.save(self._connection, [(run, run._replace(counted=None)) for run in steps])

    def open_occurrences(self, ids: Sequence[str]) -> None:
        """Mark occurrences or steps as running. Each has the id of the workflow run that it started."""
        _OPEN.apply(self._connection, self._database, ids, started_us=self._now_us, sent_us=self._now_us)

    def write(self, outbox: Outbox | None = None) -> list[Ending]:
        """Begin the steps that are ready and store the workflow runs. Returns the endings that follow."""
        for flow in self.flows.values():
            self._begin_steps(flow, outbox)
        new = [self.new_row(id) for id in self._starts]
        has_keys = any(start.key is not None for start in self._starts.values())
        try:
            insert_rows(
                self._connection, workflow_runs, new, strict=has_keys, namespace=self._database.namespace
            )
        except IntegrityError:
            raise KeyTakenError from None
        old = [_changing_columns(flow) for flow in self.flows.values() if flow.id not in self._starts]
        update_rows(self._connection, workflow_runs, old)
        rows.insert(self._connection, self._database, self.begun, self._now_us)

        return self._endings + self._answers() + self._report_upwards()

    def _begin_steps(self, flow: Flow, outbox: Outbox | None) -> None:
        ready_us = self._starts[flow.id].created_us if flow.id in self._starts else self._now_us
        for beginning in flow.advance(self._now_us, partial(self._result_of, flow)):
            if beginning.is_repeat:
                ids = flow.run_ids([beginning.step])
                self._send_again(history.lock_replayable(self._connection, self._database, ids))
            else:
                self.begun += self._runs_of(flow, beginning, ready_us, outbox)

    def _runs_of(
        self, flow: Flow, beginning: Beginning, ready_us: int, outbox: Outbox | None
    ) -> list[RunRecord]:
        step = beginning.step
        if step.wait_for:
            self._to_answer.add(flow.id)
            return flow.runs_of(beginning, ready_us, "waiting", _end_of_wait_us(step, ready_us))
        # A clean-up must not overtake a task that is still being stopped.
        due_us = max(ready_us + step.wait_us, self._stopping_until_us if step.is_handler else 0)
        if outbox is None or due_us > ready_us or not self._may_send(outbox, flow, beginning):
            return flow.runs_of(beginning, due_us, "waiting", due_us)
        its = flow.runs_of(beginning, due_us, "sending", self._now_us + GRACE_US)
        outbox.runs += flow.with_fresh_results(step, its)
        return its

    def _result_of(self, flow: Flow, step: str) -> Any:
        return results.read(self._connection, self._database, flow.id, flow.shapes([step]))[step]

    def _send_again(self, locked: Sequence[RunRecord]) -> None:
        """Make finished runs wait to be sent again. A step that waits for a signal begins its `at_most` afresh."""
        changes = []
        for run in locked:
            again, flow = replayed(run, self._now_us), self.flows.get(run.workflow_run or "")
            if flow and (step := flow.graph[run.step or ""]).wait_for:
                again = again._replace(next_check_us=_end_of_wait_us(step, self._now_us))
                self._to_answer.add(flow.id)
            changes.append((run, again))
        moves.save(self._connection, changes)

    def _answers(self) -> list[Ending]:
        listening = (self.flows[id] for id in self._to_answer)
        waits = [(flow, step) for flow in listening for step in flow.waiting()]
        return signals.answers(self._connection, self._database, waits, self._now_us)

    def _report_upwards(self) -> list[Ending]:
        """Make the occurrences and steps that started these workflow runs follow them."""
        started = [
            flow for flow in self.flows.values() if flow.schedule is not None or flow.parent is not None
        ]
        # These had ended, and have been resumed or have heard late from a step.
        reopened = [flow for flow in started if self._ends_before.get(flow.id, flow.state) != flow.state]
        scheduled = [flow.id for flow in reopened if flow.parent is None]
        occurrences = rows.read(self._connection, self._database, scheduled, lock=True).values()
        moves.save(
            self._connection,
            [(run, resumed(run, self._now_us)) for run in occurrences if run.state in FINISHED],
        )
        self.open_occurrences([flow.id for flow in reopened])
        endings = [
            Ending(flow.id, flow.state, self._now_us, flow.error, only_from=["running"])
            for flow in started
            if flow.is_finished
        ]
        if steps := [flow.id for flow in reopened if flow.parent is not None]:
            parents = Advancer(self._connection, self._database, self._now_us)
            parents.uncount(list(rows.read(self._connection, self._database, steps, lock=True).values()))
            endings += parents.write()
        return endings

    def _may_send(self, outbox: Outbox, flow: Flow, beginning: Beginning) -> bool:
        step = beginning.step
        size = flow.tallies[step.name].size(step)
        if step.workflow or not size or not outbox.has_room_for(step.task, size):
            return False
        if flow.holds_version is None:
            return True
        first, *_ = flow.runs_of(beginning, self._now_us, "waiting", self._now_us)
        return not outbox.is_held(self._connection, flow.holds_version, first)

    def _may_go_on(self, flow: Flow) -> bool:
        """Whether a workflow run may run again now, which the `overlap` of the schedule at its top can forbid."""
        if not flow.is_finished or (top := self._top_of(flow)).schedule is None or not top.is_finished:
            return True
        found = rows.read(self._connection, self._database, [top.id]).get(top.id)
        return found is None or turns.take_turn(self._connection, self._database, found, self._now_us)

    def _queue_occurrence(self, flow: Flow) -> None:
        """Replay the occurrence that started a workflow run. A node resumes that when its turn comes."""
        self._send_again(history.lock_replayable(self._connection, self._database, [self._top_of(flow).id]))

    def _top_of(self, flow: Flow) -> Flow:
        while flow.parent and (found := flows.read(self._connection, self._database, [flow.parent])):
            flow = found[flow.parent]
        return flow

    def _uncount(self, again: Sequence[RunRecord], revives: bool = True) -> None:
        for run in again:
            if run.counted and (flow := self.flows.get(run.workflow_run or "")):
                flow.count(run.step or "", run.counted, None)
                if revives:
                    flow.reopen()

    def new_row(self, id: str) -> dict[str, Any]:
        """Return the columns of a workflow run that was started here."""
        flow, start = self.flows[id], self._starts[id]
        return _changing_columns(flow) | {
            "partition": partition_in(flow.id),
            "workflow": flow.workflow,
            "version": start.workflow.version,
            "graph": flow.graph_text,
            "input": start.input,
            "key": start.key,
            "schedule": start.schedule,
            "group": flow.group,
            "trace": flow.trace,
            "parent": start.parent,
            "created_us": start.created_us,
        }


def _end_of_wait_us(step: Step, from_us: int) -> int | None:
    return None if step.at_most_us is None else from_us + step.at_most_us


def _changing_columns(flow: Flow) -> dict[str, Any]:
    return {
        "id": flow.id,
        "state": flow.state,
        "tallies": tallies_text(flow.tallies),
        "finished_us": flow.finished_us,
        "error": flow.error,
    }
