"""Moves workflow runs on. Each stays locked until the transaction ends, so a join begins once."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, func, select, update

from celery_wheel.base.ids import partition_in
from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import Query, chunks, insert_many, update_many, using
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.states import GRACE_US, UNFINISHED, RunState, Sendable
from celery_wheel.runs.sql import claims, history
from celery_wheel.store.schema import runs, workflow_runs
from celery_wheel.workflows.rules.graphs import workflow_of
from celery_wheel.workflows.rules.progress import (
    LONGEST_COPIED_INPUT,
    End,
    Flow,
    WorkflowState,
    end_of,
    read_tallies,
)
from celery_wheel.workflows.sql.definitions import StoredWorkflow

if TYPE_CHECKING:
    from celery_wheel.runs.sql.endings import Ended

# A worker leaves more than this to the nodes, which pace a burst and put urgent runs first.
_MOST_SENT_BY_WORKER = 500

_WRITTEN = ("state", "tallies", "finished_us", "error")
_INPUT = workflow_runs.c.input
_SHORT_INPUT = case((func.length(_INPUT) <= LONGEST_COPIED_INPUT, _INPUT)).label("input")
_READ = (
    using(select(workflow_runs.c.graph.label("graph_text"), _SHORT_INPUT), workflow_runs)
    .add_columns(*workflow_runs.c[("id", "workflow", "schedule", *_WRITTEN)])
    .where(workflow_runs.c.id.in_(bindparam("ids")), workflow_runs.c.namespace == bindparam("space"))
)
_LOCK = _READ.order_by(workflow_runs.c.id).with_for_update()
# The message of an untracked run may yet arrive.
_MAY_START: tuple[RunState, ...] = (*UNFINISHED, "untracked")
_NEW_STEP = (*Sendable._fields, "namespace", "state", "next_check_us", "created_us", "workflow_run", "step")
_NEW_FLOW = (
    *("id", "input", "created_us", "key", "schedule"),
    *("namespace", "partition", "workflow", "version", "graph", "state", "tallies"),
)


class Start(NamedTuple):
    workflow: StoredWorkflow
    id: str
    input: str
    created_us: int
    key: str | None = None
    schedule: str | None = None


@dataclass
class Outbox:
    """The next steps that a worker commits as sending, to publish them itself. A node stands in if it dies."""

    has_task: Callable[[str], bool]
    runs: list[Sendable] = field(default_factory=list)

    def takes(self, new: Sequence[Sendable]) -> bool:
        if fits := len(self.runs) + len(new) <= _MOST_SENT_BY_WORKER and self.has_task(new[0].task):
            self.runs += new
        return fits


class Advance:
    """Change the runs in `flows`, then call `write` and pass what it returns to `endings.end`."""

    def __init__(self, connection: Connection, database: Database, now_us: int) -> None:
        self.flows: dict[str, Flow] = {}
        self._connection, self._database, self._now_us = connection, database, now_us
        self._states_before: dict[str, WorkflowState] = {}
        self._not_before_us: dict[str, int] = {}
        self._endings: list[Ending] = []

    def lock(self, ids: Collection[str]) -> None:
        for flow in self._read(_LOCK, ids):
            self.flows[flow.id], self._states_before[flow.id] = flow, flow.state

    def lock_with_steps(self, ids: Collection[str]) -> None:
        """Steps first, as a worker does. In the other order a busy step's shards would deadlock at every try."""
        steps = sorted(id for flow in self._read(_READ, ids) for id in flow.unsucceeded_ids())
        claims.holders(self._connection, self._database, steps, lock=True)
        self.lock(ids)

    def start(self, starts: Sequence[Start]) -> None:
        """One whose key is taken is passed over."""
        namespace = self._database.namespace
        rows = [
            (*one[1:], namespace, partition_in(one.id), *one.workflow[:3], "running", "{}") for one in starts
        ]
        insert_many(self._connection, workflow_runs, _NEW_FLOW, rows)
        self.lock([one.id for one in starts])
        self._not_before_us |= {one.id: one.created_us for one in starts}

    def follow(self, ended: Sequence["Ended"]) -> dict[str, tuple[End, str | None]]:
        """Count the ends of steps, and return the `counted` and `result` to be written to each.

        An occurrence that is cancelled takes its workflow run with it.
        """
        # Later steps may have used a result, so a success stands for good.
        steps = [one for one in ended if one.row.workflow_run and one.row.counted != "succeeded"]
        stopped = [one for one in ended if one.standing.state == "cancelled" and workflow_of(one.row.task)]
        self.lock_with_steps([one.row.id for one in stopped])
        self.lock({one.row.workflow_run for one in steps})
        counted: dict[str, tuple[End, str | None]] = {}
        for row, standing, ending in steps:
            if flow := self.flows.get(row.workflow_run):
                was = counted[row.id][0] if row.id in counted else row.counted
                counted[row.id] = (end := end_of(standing.state)), ending.result
                flow.count(row.step, was, end, ending.at_us, standing.error)
        for row, standing, _ in stopped:
            if (flow := self.flows.get(row.id)) and flow.state == "running":
                self.cancel(flow, standing.error)
        return counted

    def cancel(self, flow: Flow, why: str | None) -> None:
        flow.finish("cancelled", self._now_us, why)
        self._endings += (
            Ending(id, "cancelled", self._now_us, "Its workflow run was cancelled.", only_from=_MAY_START)
            for id in flow.unsucceeded_ids()
        )

    def resume(self, flow: Flow) -> None:
        flow.reopen()
        self.replay(history.lock_replayable(self._connection, self._database, flow.unsucceeded_ids()))

    def replay(self, locked: Sequence[str]) -> None:
        """Send finished runs again. The workflow run of a step goes on from there."""
        query = using(select(*runs.c["workflow_run", "step", "counted"]), runs).where(
            runs.c.counted.is_not(None)
        )
        steps = [
            row
            for some in chunks(locked)
            for row in self._connection.execute(query.where(runs.c.id.in_(some)))
        ]
        self.lock({row.workflow_run for row in steps} - self.flows.keys())
        for id, step, counted in steps:
            self.flows[id].count(step, counted, None, self._now_us)
            self.flows[id].reopen()
        history.replay(self._connection, locked, self._now_us)

    def write(self, outbox: Outbox | None = None) -> list[Ending]:
        now_us, new = self._now_us, []
        for flow in self.flows.values():
            for step in flow.advance(now_us):
                due_us = self._not_before_us.get(flow.id, now_us) + step.wait_us
                its = flow.runs_of(step, due_us)
                is_taken = outbox is not None and not step.wait_us and outbox.takes(its)
                standing = ("sending", now_us + GRACE_US) if is_taken else ("waiting", due_us)
                shared = (self._database.namespace, *standing, now_us, flow.id, step.name)
                new += [run + shared for run in its]
        insert_many(self._connection, runs, _NEW_STEP, new)
        rows = [(f.id, f.state, json.dumps(f.tallies), f.finished_us, f.error) for f in self.flows.values()]
        update_many(self._connection, workflow_runs, _WRITTEN, rows)
        self._tell_occurrences()
        return self._endings

    def hold_open(self, ids: Sequence[str]) -> None:
        """An occurrence has the id of the workflow run that it starts, and is running for as long as that is."""
        cleared = dict.fromkeys(("next_check_us", "finished_us", "error"))
        statement = using(update(runs), runs).values(state="running", started_us=self._now_us, **cleared)
        for some in chunks(ids):
            self._connection.execute(statement.where(runs.c.id.in_(some)).values(sent_us=self._now_us))

    def _read(self, query: Query, ids: Collection[str]) -> list[Flow]:
        return [
            Flow(**dict[str, Any](row._asdict(), tallies=read_tallies(row.tallies)))
            for some in chunks(sorted(ids))
            for row in self._connection.execute(query, {"ids": some, "space": self._database.namespace})
        ]

    def _tell_occurrences(self) -> None:
        scheduled = [flow for flow in self.flows.values() if flow.schedule is not None]
        # These had ended, and have been resumed or have heard late from a step.
        self.hold_open([f.id for f in scheduled if self._states_before[f.id] not in ("running", f.state)])
        self._endings += (
            Ending(flow.id, flow.state, self._now_us, flow.error, only_from=["running"])
            for flow in scheduled
            if flow.state != "running"
        )
