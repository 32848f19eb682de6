"""Checks, stores and delivers the signals of `wheel.workflows.signal`."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError, InvalidError, StoreError, suggest
from celery_wheel.base.text import check_name
from celery_wheel.broker.publisher import Publisher
from celery_wheel.context import Context
from celery_wheel.db.borrowing import after_commit
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.call import to_json
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sending.recording import record_sent
from celery_wheel.runs.sql import rows
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.runs.sql.transactions import Transaction, in_callers, joins_open_transaction
from celery_wheel.workflows.rules.calls import signal_id
from celery_wheel.workflows.rules.outcomes import Outcome, review
from celery_wheel.workflows.rules.progress import Flow
from celery_wheel.workflows.sending import MOST_AT_ONCE, publish_steps
from celery_wheel.workflows.sql import flows, lifecycle, signals
from celery_wheel.workflows.sql.advancing import Outbox
from celery_wheel.workflows.steps import StepBuilder, no_run

logger = logging.getLogger(__name__)

# The caller may be a web request, and a node sends the steps anyway. So a sick broker gets little time, and seldom.
_BROKER_TIMEOUT_S = 1.0
_BROKER_REST_S = 30.0


class Signaller:
    """Delivers a signal and publishes the next steps in the caller's own thread, which saves a node's next look."""

    def __init__(self, context: Context) -> None:
        self._context, self._builder = context, StepBuilder(context)
        # By process, since a forked one must neither use nor close its parent's connection.
        self._publishers: dict[int, Publisher] = {}
        self._rests_until_s = 0.0

    def signal(self, database: Database, id: str, event: str, data: Any, given: Any) -> bool:
        """Give a signal, and return whether it is the event's first. `given` is the caller's connection, or None."""
        store = partial(
            _store, id, check_name(event, "event"), to_json([data], "data")[1:-1], database.now_us()
        )
        if given is not None:
            is_first = in_callers(given, self._context.store, store)
        elif joins_open_transaction(database):
            is_first = database.transact(lambda connection: store(Transaction(connection, database, True)))
        else:
            return self._deliver(database, signal_id(id, event), store)
        after_commit(given, database, partial(self._try_to_deliver, database, signal_id(id, event)))
        return is_first

    def _deliver(
        self, database: Database, id: str, store: Callable[[Transaction], bool] | None = None
    ) -> bool:
        """Deliver a signal in a transaction of our own, which first calls `store`. Returns whether it was new."""
        outbox = Outbox(partial(self._can_send, database))

        def deliver(connection: Connection) -> list[Ended]:
            outbox.runs.clear()
            if store is not None and not store(Transaction(connection, database)):
                return []
            now_us = database.clock.now_us()
            return lifecycle.end(connection, database, [signals.delivery(id, now_us)], now_us, outbox)

        ended = database.transact(deliver)
        self._try_to_send(database, outbox.runs)
        announce(ended)
        return bool(ended)

    def _try_to_deliver(self, database: Database, id: str) -> None:
        """Call `_deliver` for a caller whose signal has been committed, and so must not see it fail."""
        try:
            self._deliver(database, id)
        except StoreError as error:
            logger.warning("A node will deliver this signal. %s", error)

    def _can_send(self, database: Database, task: str) -> bool:
        app = self._context.app
        # A test may have no broker, never commit, or run a task in place of building its message.
        is_test = not self._context.has_broker or database.joins_caller or app.conf.task_always_eager
        return not is_test and task in app.tasks and time.monotonic() >= self._rests_until_s

    def _try_to_send(self, database: Database, steps: Sequence[RunRecord]) -> None:
        try:
            for some in chunks(steps, MOST_AT_ONCE):
                sent = publish_steps(self._builder, self._publisher(), some, self._context.origin)
                database.call(record_sent, sent=sent, sent_us=database.clock.now_us())
        except Exception as error:  # The signal is committed, so its caller must not see it fail.
            self._rests_until_s = time.monotonic() + _BROKER_REST_S
            logger.warning("A node will send the steps that follow this signal. %s", error)

    def _publisher(self) -> Publisher:
        if (pid := os.getpid()) not in self._publishers:
            self._publishers[pid] = Publisher(
                self._context.app, timeout_s=_BROKER_TIMEOUT_S, waits_out_alarms=False
            )
        return self._publishers[pid]


def _store(id: str, event: str, data: str, now_us: int, tx: Transaction) -> bool:
    """Store a signal unless it is a repeat. In a caller's transaction, which may stay open, nothing else is locked."""
    database, own_id = tx.database, signal_id(id, event)
    with tx.searching() as connection:
        flow = flows.read(connection, database, [id]).get(id)
    if flow is None:
        raise no_run(id)
    _check_event(flow, event)
    # Not where the run was read: on MySQL that shows another caller's signal, which may yet be rolled back.
    if rows.read(tx.connection, database, [own_id]):
        return False
    signals.add(tx.connection, database, flow, event, data, now_us)
    if not tx.is_callers:
        # Its wait may have ended meanwhile. Only now is the run locked, as the insert may wait for another caller.
        for locked in flows.read(tx.connection, database, [id], lock=True).values():
            _check_event(locked, event)
    return True


def _check_event(flow: Flow, event: str) -> None:
    """Refuse an event that no step of the run waits for, or will."""
    events = {step.wait_for for step in flow.graph.values() if step.wait_for}
    if event not in events:
        mend = suggest(event, events)
        if not mend and any(step.workflow for step in flow.graph.values()):
            mend = " To signal a workflow that is one of its steps, give that step's run_id."
        raise InvalidError(f"No step of workflow run {flow.id} waits for {event!r}.{mend}", "event")
    if flow.is_finished:
        raise ConflictError(f"Workflow run {flow.id} has ended as {flow.state}, so it takes no signal.")
    outcomes = review(flow.graph, flow.tallies, flow.state == "cancelled").outcomes
    ends = {outcomes[name] for name, step in flow.graph.items() if step.wait_for == event}
    if ends.isdisjoint((Outcome.UNDECIDED, Outcome.SUCCEEDED)):
        raise ConflictError(
            f"Workflow run {flow.id} no longer waits for {event!r}, so it takes no such signal."
        )
