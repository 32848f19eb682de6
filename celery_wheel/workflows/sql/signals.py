"""Keeps signals, and ends the steps that wait for them.

A signal is a row among the runs, which is stored as waiting and succeeds when its workflow run takes note of it. So
a caller's transaction has only to insert it, and a node delivers it if the caller cannot. A step that waits is a
waiting run too, and falls due only when its `at_most` is up.
"""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection

from celery_wheel.base.ids import partition_in
from celery_wheel.base.priority import rank_of
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import moves, rows
from celery_wheel.workflows.rules.calls import SIGNAL_PREFIX, WAIT_PREFIX, signal_id, step_run_id
from celery_wheel.workflows.rules.graphs import Step
from celery_wheel.workflows.rules.progress import Flow
from celery_wheel.workflows.sql import results

_UNSENT: tuple[RunState, ...] = ("waiting", "sending")


def add(connection: Connection, database: Database, flow: Flow, event: str, data: str, now_us: int) -> None:
    """Store a signal, unless the workflow run has had one for this event."""
    signal = RunRecord(
        id=signal_id(flow.id, event),
        partition=partition_in(flow.id),
        rank=rank_of(None),
        attempt=0,
        due_us=now_us,
        task=SIGNAL_PREFIX + event,
        next_check_us=now_us,
        workflow_run=flow.id,
        group=flow.group,
        result=data,
    )
    rows.insert(connection, database, [signal], now_us)


def delivery(id: str, now_us: int) -> Ending:
    """Return the ending by which a stored signal is delivered."""
    return Ending(id, "succeeded", now_us, attempt=0, only_from=_UNSENT)


def answers(
    connection: Connection, database: Database, waits: Sequence[tuple[Flow, Step]], now_us: int
) -> list[Ending]:
    """Return a success for each of these waiting steps, of locked workflow runs, whose signal has been delivered."""
    signals = {
        step_run_id(flow.id, step.name, None): signal_id(flow.id, step.wait_for or "") for flow, step in waits
    }
    data = results.texts(connection, set(signals.values()))
    answered = rows.read(connection, database, [id for id, signal in signals.items() if signal in data])
    return [
        Ending(id, "succeeded", now_us, attempt=run.attempt, only_from=_UNSENT, result=data[signals[id]])
        for id, run in answered.items()
    ]


def when_due(
    connection: Connection, database: Database, due: Iterable[tuple[RunRecord, int]], now_us: int
) -> tuple[list[Ending], list[Ending]]:
    """Return the deliveries and then the failures for signals and waiting steps that a node has just committed.

    A node commits ahead of time, and so a step whose time is not yet up is put back.
    """
    signals, failures, early = set[str](), list[Ending](), list[tuple[RunRecord, RunRecord]]()
    for run, fire_us in due:
        if run.task.startswith(SIGNAL_PREFIX):
            signals.add(run.id)
        elif fire_us > now_us:
            committed = run._replace(state=Move.COMMIT.target, next_check_us=None)
            early.append((committed, run._replace(state=Move.DEFER.target, next_check_us=fire_us)))
        else:
            event = run.task.removeprefix(WAIT_PREFIX)
            # The signal may have come in time, and not have been delivered yet.
            signals.add(signal_id(run.workflow_run or "", event))
            why = f"No signal {event!r} came within its at_most."
            failures.append(Ending(run.id, "failed", now_us, why, only_from=_UNSENT))
    moves.save(connection, early)
    # Only those that are committed: on MySQL, locking one that a caller has inserted would wait for that caller.
    return [delivery(id, now_us) for id in rows.read(connection, database, signals)], failures
