"""Writes a worker's claims to one database, in batches and off the thread that consumes."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError, StoreError
from celery_wheel.base.ids import due_of_run
from celery_wheel.base.origin import is_same_app, origin_of
from celery_wheel.base.priority import rank_of
from celery_wheel.base.process.service import Service
from celery_wheel.base.text import fit_name
from celery_wheel.broker.message import Message
from celery_wheel.broker.tracing import trace_id_of
from celery_wheel.cluster.sql import partitions
from celery_wheel.compat.worker.requests import forget_past
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.building import run_of
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import GROUP_HEADER, ORIGIN_HEADER, SCHEDULE_HEADER
from celery_wheel.runs.rules.tickets import NO_SUCH_RUN, OTHER_STORE, Answer, Claim, Verdict
from celery_wheel.runs.sql import claims
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.worker.delivery import Delivery
from celery_wheel.workflows.sql import lifecycle

OnVerdicts = Callable[[Sequence[Delivery], Sequence[Verdict | None]], object]

# The database counts as down once it has failed for this long, or has not answered for twice as long.
_STALLED_AFTER_S = 1.0
# How long a copy waits to see whether the run's holder is giving it back.
_COPY_WAITS_S = 1.0
# A node that records a run as sent locks it for a moment. Waiting that out keeps the tasks in their order.
_LOCKED_PAUSES_S = (0, 0.002, 0.01, 0.03)
_MOST_AT_ONCE = 500
_START = Verdict(Answer.START)


class ClaimWriter(Service):
    """Writes claims on a thread of its own, so that they never wait behind a workflow's transaction or a receiver."""

    def __init__(self, database: Database, context: Context, worker_id: str, on_verdicts: OnVerdicts) -> None:
        super().__init__("claiming of runs")
        self.waiting: deque[Delivery] = deque()
        self._database, self._context = database, context
        self._worker_id, self._on_verdicts = worker_id, on_verdicts
        self._patience_s = 2 * _STALLED_AFTER_S
        self._seems_wrong = self._has_had_node = False

    @property
    def is_stalled(self) -> bool:
        return self.failing_s > _STALLED_AFTER_S or self.busy_s > self._patience_s

    def step(self) -> float | None:
        if batch := [self.waiting.popleft() for _ in range(min(len(self.waiting), _MOST_AT_ONCE))]:
            verdicts: Sequence[Verdict | None] = [None] * len(batch)
            try:
                verdicts = self._answer(batch)
            finally:
                self._on_verdicts(batch, verdicts)
            # A database that is always this slow must still get its claims through.
            self._patience_s = 2 * max(_STALLED_AFTER_S, self.busy_s)
        elif self._seems_wrong:
            self._refuse_if_unused()
        elif self.failure:
            self._database.execute(self._database.read_clock)
        return 0 if self.waiting else None

    def _answer(self, batch: list[Delivery]) -> list[Verdict]:
        """Claim a batch. A run that this store lacks is refused only if its message may be this store's."""
        origin = origin_of(self._context.store.id, self._context.app.main)
        for delivery in batch:
            delivery.origin = origin
        if any(one.is_foreign and is_same_app(one.message.headers[ORIGIN_HEADER], origin) for one in batch):
            self._refuse_if_unused()
        verdicts = self._write(batch)
        for index, delivery in enumerate(batch):
            if verdicts[index] is not NO_SUCH_RUN:
                continue
            if delivery.is_foreign and delivery.ticket.kind != "part":
                verdicts[index] = OTHER_STORE
            elif ORIGIN_HEADER not in delivery.message.headers:
                self._refuse_if_unused()
        return verdicts

    def _write(self, batch: list[Delivery]) -> list[Verdict]:
        asked = [self._claim_of(one) for one in batch]
        if not (rest := self._take_plain(asked)):
            return [_START] * len(batch)
        # By identity, since two copies make equal claims.
        by_claim: dict[int, Verdict] = {}
        deliveries = dict(zip(map(id, asked), batch, strict=True))
        for pause_s in _LOCKED_PAUSES_S:
            if pause_s:
                time.sleep(pause_s)
            judged, ended = self._judge([deliveries[id(one)] for one in rest], rest)
            announce(ended)
            by_claim.update(zip(map(id, rest), judged, strict=True))
            if not (
                rest := [one for one in rest if by_claim[id(one)] is claims.LOCKED and not one.has_waited]
            ):
                break
        verdicts = [by_claim.get(id(claim), _START) for claim in asked]
        for delivery, verdict in zip(batch, verdicts, strict=True):
            if verdict.is_replay and delivery.task is not None:
                forget_past(delivery.task, delivery.task_id)
        return verdicts

    def _take_plain(self, asked: list[Claim]) -> list[Claim]:
        return self._database.call(claims.take_plain, asked, self._worker_id)

    def _judge(self, batch: list[Delivery], asked: list[Claim]) -> tuple[list[Verdict], list[Ended]]:
        return self._database.call_in_transaction(self._settle, asked)

    def _settle(
        self,
        connection: Connection,
        database: Database,
        asked: list[Claim],
        ask_limits: claims.AskLimits | None = None,
    ) -> tuple[list[Verdict], list[Ended]]:
        verdicts = claims.settle(connection, database, asked, self._worker_id, ask_limits)
        now_us = database.clock.now_us()

        def moved(*moves: Move) -> list[str]:
            return [
                one.ticket.id for one, verdict in zip(asked, verdicts, strict=True) if verdict.move in moves
            ]

        if reopened := moved(Move.RECLAIM, Move.CLAIM_RETRY):
            lifecycle.reopen(connection, database, reopened, now_us)
        late, why = moved(Move.MISS), "Its deadline passed before a worker could start it."
        return verdicts, lifecycle.end_runs(connection, database, late, "missed", now_us, why) if late else []

    def _refuse_if_unused(self) -> None:
        """Leave messages to others if no node has ever been here, since this worker's settings must be wrong."""
        database = self._database
        if not self._has_had_node:
            self._has_had_node = database.call(partitions.were_ever_owned)
        self._seems_wrong = not self._has_had_node
        if self._seems_wrong:
            raise StoreError(
                f"It was sent runs that {database.label} does not have, and no scheduler has ever used the namespace "
                f"{database.namespace!r} there. Give this worker the scheduler's wheel_url and wheel_namespace, "
                "or if it belongs to another app, give that app another name."
            )

    def _claim_of(self, delivery: Delivery) -> Claim:
        put_off_s = delivery.put_off_s
        return Claim(
            delivery.ticket,
            bool(delivery.task and delivery.task.acks_late),
            fit_name(delivery.message.delivery_info.get("routing_key")),
            delivery.mark,
            delivery.is_copy,
            put_off_s is not None and time.monotonic() - put_off_s >= _COPY_WAITS_S,
            self._row_of(delivery) if delivery.ticket.kind == "part" else None,
            trace_id_of(delivery.message.headers),
        )

    def _row_of(self, delivery: Delivery) -> RunRecord:
        """Make a part's row, with its message so that it can be sent again, or an error if that cannot be kept."""
        id, headers = delivery.ticket.id, delivery.message.headers
        task = fit_name(delivery.task.name if delivery.task else headers.get("task")) or ""
        row = RunRecord(id, delivery.ticket.partition, rank_of(None), 0, due_of_run(id), task=task)
        row = row._replace(task_id=fit_name(delivery.task_id))
        try:
            message = Message.from_delivery(delivery.message, self._context.app)
            row = run_of(self._context, message, id, row.due_us)
        except InvalidError as error:
            row = row._replace(error=str(error))
        if delivery.is_foreign:
            # A schedule or a group of the same name in this store has nothing to do with it.
            return row
        return row._replace(
            schedule=fit_name(headers.get(SCHEDULE_HEADER)), group=fit_name(headers.get(GROUP_HEADER))
        )
