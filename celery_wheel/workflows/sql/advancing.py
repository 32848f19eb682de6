"""Moves workflow runs on. Each stays locked until the transaction ends, so a join begins once."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, func, select
from sqlalchemy.exc import IntegrityError

from celery_wheel.base.ids import partition_in
from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, chunks, using
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunKind, RunRecord
from celery_wheel.runs.rules.states import GRACE_US
from celery_wheel.runs.sql import history, moves, rows
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.schedules import turns
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.store.schema import partitions, workflow_runs
from celery_wheel.workflows.rules.graphs import Step
from celery_wheel.workflows.rules.progress import (
    LONGEST_COPIED_INPUT,
    LONGEST_HANDED_RESULT,
    Flow,
    WorkflowState,
    read_tallies,
)
from celery_wheel.workflows.sql.definitions import StoredWorkflow

# A worker leaves more than this to the nodes, which pace a burst and put urgent runs first.
_MOST_SENT_BY_WORKER = 500

_INPUT = workflow_runs.c.input
_SHORT_INPUT = case((func.length(_INPUT) <= LONGEST_COPIED_INPUT, _INPUT))
# Read along with the workflow runs, so that a worker learns of holds without a statement of its own.
_HOLDS_VERSION = select(partitions.c.holds_version).where(
    partitions.c.namespace == workflow_runs.c.namespace, partitions.c.partition == workflow_runs.c.partition
)
_READ = using(
    select(
        *workflow_runs.c["id", "workflow", "schedule", "group", "state", "tallies", "finished_us", "error"],
        workflow_runs.c.graph.label("graph_text"),
        _SHORT_INPUT.label("input"),
        _HOLDS_VERSION.scalar_subquery().label("holds_version"),
    ),
    workflow_runs,
).where(workflow_runs.c.id.in_(bindparam("ids")), workflow_runs.c.namespace == bindparam("space"))
_LOCK = _READ.order_by(workflow_runs.c.id).with_for_update()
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
        self._states_before: dict[str, WorkflowState] = {}
        self._starts: dict[str, Start] = {}
        self._endings: list[Ending] = []
        self._holds_version: int | None = None

    def lock(self, ids: Collection[str]) -> None:
        """Lock workflow runs and add them to `flows`. One that does not exist is left out."""
        for flow in self._read(_LOCK, set(ids) - self.flows.keys()):
            self.flows[flow.id], self._states_before[flow.id] = flow, flow.state

    def lock_with_steps(self, ids: Collection[str]) -> None:
        """Lock their steps first, as a worker does. The other order would deadlock with a busy step's shards."""
        steps = [id for flow in self._read(_READ, ids) for id in flow.unsucceeded_ids()]
        rows.read(self._connection, self._database, steps, lock=True)
        self.lock(ids)

    def start(self, start: Start) -> Flow:
        """Add a workflow run. If its key is taken, `write` raises `KeyTakenError`."""
        input = start.input if len(start.input) <= LONGEST_COPIED_INPUT else None
        group = start.group or (None if start.workflow.group == CODE_GROUP else start.workflow.group)
        flow = Flow(start.id, start.workflow.name, start.workflow.graph, input, start.schedule, group)
        self.flows[flow.id], self._states_before[flow.id], self._starts[flow.id] = flow, flow.state, start
        return flow

    def follow(self, ended: Sequence[Ended]) -> None:
        """Count the ends of steps. An occurrence that is cancelled takes its workflow run with it."""
        steps = [one for one in ended if one.after.workflow_run and one.before.counted != "succeeded"]
        stopped = [run for _, run in ended if run.state == "cancelled" and run.kind is RunKind.WORKFLOW]
        self.lock_with_steps([run.id for run in stopped])
        self.lock([one.after.workflow_run or "" for one in steps])
        for before, after in steps:
            if flow := self.flows.get(after.workflow_run or ""):
                flow.count(after.step or "", before.counted, after.counted, after.finished_us, after.error)
                if after.shard is None and after.result and len(after.result) <= LONGEST_HANDED_RESULT:
                    flow.fresh_results[after.step or ""] = after.result
        for run in stopped:
            if (flow := self.flows.get(run.id)) and flow.state == "running":
                self.cancel(flow, run.error)

    def cancel(self, flow: Flow, why: str | None) -> None:
        flow.finish("cancelled", self._now_us, why)
        why = "Its workflow run was cancelled."
        self._endings += (Ending(id, "cancelled", self._now_us, why) for id in flow.unsucceeded_ids())

    def resume(self, flow: Flow) -> None:
        """Send a workflow run's failed and cancelled steps again, at once or when its schedule's turn comes."""
        if self._may_go_on(flow):
            self.restart(flow)
        else:
            self._queue_occurrence(flow)

    def restart(self, flow: Flow) -> None:
        """Like `resume`, for a workflow run that has its turn."""
        flow.reopen()
        self.replay(history.lock_replayable(self._connection, self._database, flow.unsucceeded_ids()))

    def replay(self, locked: Sequence[RunRecord], revives: bool = True) -> int:
        """Send finished runs again, and return how many. A cancelled workflow run goes on only if `revives`."""
        ids = {run.workflow_run for run in locked if run.workflow_run}
        self.lock(ids)
        flows = [self.flows[id] for id in sorted(ids) if id in self.flows]
        passed_over = {flow.id for flow in flows if flow.state == "cancelled" and not revives}
        queued = {flow.id for flow in flows if flow.id not in passed_over and not self._may_go_on(flow)}
        now = [run for run in locked if run.workflow_run not in passed_over | queued]
        self._uncount(now)
        history.replay(self._connection, now, self._now_us)
        for id in queued:
            self._queue_occurrence(self.flows[id])
        return sum(run.workflow_run not in passed_over for run in locked)

    def uncount(self, claimed: Sequence[RunRecord]) -> None:
        """Take back the ends of steps that have been claimed again."""
        steps = [run for run in claimed if run.workflow_run and run.counted not in (None, "succeeded")]
        self.lock([run.workflow_run or "" for run in steps])
        self._uncount(steps, revives=False)
        moves.save(self._connection, [(run, run._replace(counted=None)) for run in steps])

    def open_occurrences(self, ids: Sequence[str]) -> None:
        """Mark occurrences as running. Each has the id of the workflow run that it started."""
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

        scheduled = [flow for flow in self.flows.values() if flow.schedule is not None]
        # These had ended, and have been resumed or have heard late from a step.
        self.open_occurrences(
            [f.id for f in scheduled if self._states_before[f.id] not in ("running", f.state)]
        )
        return self._endings + [
            Ending(flow.id, flow.state, self._now_us, flow.error, only_from=["running"])
            for flow in scheduled
            if flow.state != "running"
        ]

    def _begin_steps(self, flow: Flow, outbox: Outbox | None) -> None:
        ready_us = self._starts[flow.id].created_us if flow.id in self._starts else self._now_us
        for step in flow.advance(self._now_us):
            due_us = ready_us + step.wait_us
            if outbox is not None and self._may_send(outbox, flow, step):
                its = flow.runs_of(step, due_us, "sending", self._now_us + GRACE_US)
                outbox.runs += flow.with_fresh_results(step, its)
            else:
                its = flow.runs_of(step, due_us, "waiting", due_us)
            self.begun += its

    def _may_send(self, outbox: Outbox, flow: Flow, step: Step) -> bool:
        if step.wait_us or not outbox.has_room_for(step.task, step.size):
            return False
        if self._holds_version is None:
            return True
        first, *_ = flow.runs_of(step, self._now_us, "waiting", self._now_us)
        return not outbox.is_held(self._connection, self._holds_version, first)

    def _may_go_on(self, flow: Flow) -> bool:
        """Whether a workflow run may run again now, which its schedule's `overlap` can forbid."""
        if flow.state == "running" or flow.schedule is None:
            return True
        found = rows.read(self._connection, self._database, [flow.id]).get(flow.id)
        return found is None or turns.take_turn(self._connection, self._database, found, self._now_us)

    def _queue_occurrence(self, flow: Flow) -> None:
        """Replay the occurrence that started a workflow run. A node resumes that when its turn comes."""
        locked = history.lock_replayable(self._connection, self._database, [flow.id])
        history.replay(self._connection, locked, self._now_us)

    def _uncount(self, again: Sequence[RunRecord], revives: bool = True) -> None:
        for run in again:
            if run.counted and (flow := self.flows.get(run.workflow_run or "")):
                flow.count(run.step or "", run.counted, None)
                if revives:
                    flow.reopen()

    def _read(self, query: Query, ids: Collection[str]) -> list[Flow]:
        flows = []
        for some in chunks(sorted(ids)):
            result = self._connection.execute(query, {"ids": some, "space": self._database.namespace})
            names = list(result.keys())
            for row in result.all():
                fields = dict(zip(names, row, strict=True))
                self._holds_version = fields.pop("holds_version")
                flows.append(Flow(tallies=read_tallies(fields.pop("tallies")), **fields))
        return flows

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
            "created_us": start.created_us,
        }


def _changing_columns(flow: Flow) -> dict[str, Any]:
    return {
        "id": flow.id,
        "state": flow.state,
        "tallies": json.dumps(flow.tallies),
        "finished_us": flow.finished_us,
        "error": flow.error,
    }
