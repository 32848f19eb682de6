"""Claims the runs of limited tasks, frees their shares, and sends the tasks whose turn has then come."""

from collections import deque
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count

from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.db.store import Store
from celery_wheel.holds.checking import HoldReader
from celery_wheel.limits.rules.ledger import KeyName, Place
from celery_wheel.limits.sql import tables
from celery_wheel.limits.sql.limiter import Limiter, Outcome, Participant, Report, transact
from celery_wheel.limits.sql.sweeping import SWEEP_EVERY_US, LimitRepairer
from celery_wheel.runs.rules.record import RunKind, RunRecord
from celery_wheel.runs.rules.states import HELD_BY_LIMIT
from celery_wheel.runs.rules.tickets import Answer, Claim, Ticket, Verdict
from celery_wheel.runs.sql import claims, rows
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.worker.delivery import Delivery
from celery_wheel.worker.limits.arrivals import LimitedCall
from celery_wheel.worker.tracking.claim_writer import ClaimWriter, OnVerdicts

# The answer to a new message whose ticket an earlier one has had. It must get another.
REPEAT = Verdict(Answer.ASK_AGAIN, "belongs to an earlier task with the same id")

# A key is checked this long after it has room. By then a claim has often done that, or there is room for two.
_CHECK_AFTER_US = 8_000
_MOST_AT_ONCE = 500


class LimitWriter(ClaimWriter):
    """It has a thread of its own, so that no other run waits for the lock on limits.

    `send` publishes runs that are committed. Without it, a node does.
    """

    def __init__(
        self,
        context: Context,
        worker_id: str,
        on_verdicts: OnVerdicts,
        send: Callable[[Sequence[RunRecord]], object] | None,
    ) -> None:
        settings, self._store = context.settings, context.store
        if send:
            # The server ends a frozen worker's transaction as soon as a node's, since every limit waits for it.
            patience_s = max(settings.session_timeout // 2, 1)
            self._store = Store(context.urls(""), settings, context.clock, patience_s)
        super().__init__(self._store.of_partition(0), context, worker_id, on_verdicts)
        self.name = "keeping of limits"
        self._holds = {one: HoldReader(context.app, one) for one in self._store.databases}
        self._participant = Participant(self._store, settings.limits, bool(send), self._is_held)
        self.sweeper = _RepairService(LimitRepairer(self._participant), self, context)
        self._limits, self._send = settings.limits, send
        self._reports: deque[Report] = deque()
        self._outcomes: deque[Outcome] = deque()
        # The keys that this worker changed last, and so must check when their rates allow another start.
        self._checks_us: dict[KeyName, int] = {}
        self._soonest: list[tuple[int, int, KeyName]] = []
        self._order = count()
        self._due: set[KeyName] = set()

    @property
    def is_done(self) -> bool:
        return not (self._reports or self._outcomes or self.busy_s)

    @property
    def next_check_us(self) -> int | None:
        return self._soonest[0][0] if self._soonest else None

    def report(self, delivery: Delivery, is_returned: bool) -> None:
        """Free the shares of a claimed task, which has ended or has gone back to the broker."""
        needs = _call_of(delivery).needs
        if any(self._limits[need.limit].concurrency for need in needs):
            self._reports.append(Report(_ticket_of(delivery), self._worker_id, needs if is_returned else ()))
            self.wake()

    def carry_out(self, outcome: Outcome) -> None:
        """Do what a transaction has left to do. Any thread may call this."""
        if self._send:
            self._send(outcome.to_send)
        self._outcomes.append(outcome)

    def step(self) -> float | None:
        self._find_due_keys()
        if self.waiting or self.failure:
            super().step()
        # Claims take the reports and checks along.
        if (self._reports or self._due) and not self.waiting:
            self._judge([], [])
        self._plan_checks()
        if self.waiting or self._reports:
            return 0
        at_us = self.next_check_us
        return None if at_us is None else max(at_us - self._context.clock.now_us(), 0) / SECOND_US

    def _plan_checks(self) -> None:
        while self._outcomes:
            for key, at_us in self._outcomes.popleft().checks_us.items():
                if at_us is None:
                    self._checks_us.pop(key, None)
                else:
                    self._checks_us[key] = at_us = at_us + (_CHECK_AFTER_US if self._send else 0)
                    heappush(self._soonest, (at_us, next(self._order), key))

    def _find_due_keys(self) -> None:
        """Note the keys whose time has come, unless another worker has changed them and so checks them itself."""
        self._plan_checks()
        home, now_us, keys = self._database, self._context.clock.now_us(), set[KeyName]()
        while self._soonest and self._soonest[0][0] <= now_us and len(keys) < _MOST_AT_ONCE:
            at_us, _, key = heappop(self._soonest)
            if self._checks_us.get(key) == at_us:
                del self._checks_us[key]
                keys.add(key)
        if keys and not self.waiting:
            found = home.call(tables.read_usages, keys)
            keys = {(one.limit, one.key) for one, at_us in found if at_us is not None and at_us <= now_us}
        self._due |= keys

    def _is_held(self, connection: Connection, version: int, run: RunRecord) -> bool:
        return self._holds[self._store.of_partition(run.partition)].is_held(connection, version, run)

    def _take_plain(self, asked: list[Claim]) -> list[Claim]:
        return asked

    def _judge(self, batch: list[Delivery], asked: list[Claim]) -> tuple[list[Verdict], list[Ended]]:
        # By index, since another thread may append meanwhile.
        reports = [self._reports[index] for index in range(len(self._reports))]

        def work(limiter: Limiter) -> tuple[list[Verdict], list[Ended]]:
            needs = [need for one in batch for need in _call_of(one).needs]
            needs += (need for one in reports for need in one.needs_again)
            limiter.read({*map(_ticket_of, batch), *(one.ticket for one in reports)}, needs)
            limiter.check(self._due)
            for report in reports:
                limiter.take_report(report)
            verdicts, ended = dict[Delivery, Verdict](), list[Ended]()
            pairs = zip(batch, asked, strict=True)
            for database, some in self._store.spread(pairs, lambda pair: pair[0].ticket.partition).items():
                ended += self._claim_in(database, limiter, dict(some), verdicts)
            return [verdicts[one] for one in batch], ended

        judged, outcome = transact(self._participant, work)
        self._due.clear()
        self.carry_out(outcome)
        for _ in reports:
            self._reports.popleft()
        return judged

    def _claim_in(
        self,
        database: Database,
        limiter: Limiter,
        asked: dict[Delivery, Claim],
        verdicts: dict[Delivery, Verdict],
    ) -> list[Ended]:
        """Judge the claims on one database's runs, and put the answers in `verdicts`."""
        connection, ledger = limiter.connection_to(database), limiter.ledger
        claimed = _store_adopted(connection, database, asked, limiter.now_us)
        verdicts |= dict.fromkeys(asked.keys() - claimed.keys(), REPEAT)
        deliveries, to_keep = {id(claim): delivery for delivery, claim in claimed.items()}, []

        def ask_limits(claim: Claim, run: RunRecord) -> bool:
            delivery = deliveries[id(claim)]
            call, ticket = _call_of(delivery), claim.ticket
            since_us = limiter.now_us if ticket.attempt else run.due_us
            place = Place(run.id, ticket.attempt, call.needs, call.rank, since_us)
            if not call.needs or ledger.ask(place, self._worker_id):
                return True
            if not _has_message(run, ticket) and (message := self._row_of(delivery).message):
                to_keep.append((ticket, message))
            return False

        judged, ended = self._settle(connection, database, list(claimed.values()), ask_limits)
        claims.keep_messages(connection, to_keep)
        for delivery, verdict in zip(claimed, judged, strict=True):
            verdicts[delivery], place = verdict, ledger.places.get(_ticket_of(delivery))
            will_not_run = verdict.answer in (Answer.REVOKE, Answer.EXPIRE) or not _call_of(delivery).needs
            if will_not_run and place and place.state != "running":
                ledger.leave(place)
        return ended

    def _claim_of(self, delivery: Delivery) -> Claim:
        """A task fails if its message is all that there is of it, and the store could not keep that."""
        claim, call = super()._claim_of(delivery), _call_of(delivery)
        row = self._row_of(delivery) if claim.ticket.kind == "retry" else claim.part
        if row and row.message is None and call.needs:
            call.needs, call.error = (), InvalidError(f"{delivery} cannot wait for its limits. {row.error}")
        if claim.part and call.is_adopted:
            claim = claim._replace(part=claim.part._replace(due_us=call.since_us))
        return claim


class _RepairService(Service):
    """Sweeps beside the writer, which must not be held up by the reading."""

    def __init__(self, sweeper: LimitRepairer, writer: LimitWriter, context: Context) -> None:
        super().__init__("sweeping of limits")
        self._sweeper, self._writer = sweeper, writer
        self._every_s = min(SWEEP_EVERY_US / SECOND_US, context.settings.heartbeat_interval)
        self._idle_s = context.settings.heartbeat_interval

    def step(self) -> float:
        if (outcome := self._sweeper.sweep()) != Outcome():
            self._writer.carry_out(outcome)
            self._writer.wake()
        return (
            self.busy_s
            if self._sweeper.has_more
            else self._every_s
            if self._sweeper.is_in_use
            else self._idle_s
        )


def _store_adopted(
    connection: Connection, database: Database, asked: dict[Delivery, Claim], now_us: int
) -> dict[Delivery, Claim]:
    """Make the runs of messages that had none. Returns the claims to judge, which leaves out the repeats."""
    taken = rows.read(connection, database, {one.ticket.id for one in asked if _call_of(one).may_be_repeat})
    new, claimed = [], {}
    for delivery, claim in asked.items():
        call = _call_of(delivery)
        if call.may_be_repeat and (delivery.is_copy or claim.ticket.id in taken):
            continue
        # Even if this transaction seems to fail, a row with its id may from now on be its own.
        call.may_be_repeat = False
        if call.is_adopted and claim.part:
            # As a delay and not a part, whose id would be kept for a month after its history.
            new.append(claim.part._replace(schedule=None, acks_late=claim.acks_late))
        claimed[delivery] = claim._replace(part=None) if call.is_adopted else claim
    # As a run that waits is left, so that one which must wait is written only once.
    rows.insert(connection, database, new, now_us, sent_us=now_us, next_check_us=None, held_by=HELD_BY_LIMIT)
    return claimed


def _has_message(run: RunRecord, ticket: Ticket) -> bool:
    """Whether the store has the message of this attempt, and not only a call from which a node could build one."""
    is_its_first = ticket.kind != "retry" and run.kind in (RunKind.DELAY, RunKind.PART)
    return is_its_first or run.retry_attempt == ticket.attempt


def _call_of(delivery: Delivery) -> LimitedCall:
    assert delivery.limited is not None
    return delivery.limited


def _ticket_of(delivery: Delivery) -> str:
    return f"{delivery.ticket.id}:{delivery.ticket.attempt}"
