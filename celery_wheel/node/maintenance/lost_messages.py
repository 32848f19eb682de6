"""Looks for runs that were sent, have left their queue, and were never claimed."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kombu import Connection as Broker

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS, BrokerError
from celery_wheel.base.instants import SECOND_US, read_message_time_us
from celery_wheel.broker.data_loss import StandingConnection, queues_of, roll_call
from celery_wheel.broker.queues import asking, queue_depth
from celery_wheel.cluster.rules.workers import MOST_LISTED, StoredWorker
from celery_wheel.cluster.sql import workers
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.record import RunKind, RunRecord
from celery_wheel.runs.rules.vanishing import Evidence, Fate, fate_of
from celery_wheel.runs.sql import sweeping
from celery_wheel.runs.sql.sweeping import Survey
from celery_wheel.workflows.sql import lifecycle

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 5000
# While a queue is long enough to hold its missing runs, only this many are sent again at each look.
_MOST_ON_SUSPICION = 100
_READ_AT_ONCE = 100
# Looking takes longer in a backlog, and gets no more than one part in this many of the time.
_SPARING = 20
# A worker without wheel_url may have run a task just before it left, so it is remembered for this many intervals.
_PLAIN_WORKER_INTERVALS = 12
_WHY = {
    "untracked": "No worker claimed it. It was purged, or taken by a worker without this store.",
    "missed": "Its message expired in the broker.",
}


class BrokerWatcher:
    """Notes when the broker may have lost messages, which is whenever this node cannot say that it has not."""

    def __init__(self, app: Any, database: Database, interval_s: float) -> None:
        self._database, self._interval_s = database, interval_s
        self._connection = StandingConnection(app)
        # By the local clock. Nothing is known of the time before this node started.
        self._unnoted_us: int | None = database.clock.local_us()
        self._is_first = True

    def run(self) -> float:
        database, clock = self._database, self._database.clock
        is_first, self._is_first = self._is_first, False
        # The dispatcher tells of the broker's failures.
        with suppress(BrokerError):
            if not self._connection.renew() and not is_first:
                self._unnoted_us = clock.local_us()
        if self._unnoted_us is not None:
            at_us = database.now_us() - (clock.local_us() - self._unnoted_us)
            database.call(workers.note_possible_loss, at_us)
            self._unnoted_us = None
        return self._interval_s

    def close(self) -> None:
        self._connection.close()


@dataclass
class _Look:
    """How one queue stood at some moment. Once workers have had that many messages, all that were in it are out."""

    at_us: int
    depth: int
    # How many messages each of its workers had had from it.
    delivered: dict[str, int]
    # The runs that the look before this one found missing.
    missing: set[str] = field(default_factory=set)
    passed_us: int | None = None


class LostMessageFinder:
    """Gathers the evidence on which `fate_of` decides. A run that merely waits in a backlog is left alone."""

    def __init__(self, context: Context, database: Database, interval_us: int) -> None:
        self._context, self._app = context, context.app
        self._database, self._interval_us = database, interval_us
        self._looks: dict[str | None, _Look] = {}
        # When a worker without wheel_url, or with another store, was last seen on each queue.
        self._plain_workers_us: dict[str | None, int] = {}
        # The queues of workers that answered the last roll call, and have never reached the database.
        self._unreported: set[str] = set()
        self._rest_until_us = self._called_us = 0
        self._is_roll_stale = True

    def search(self, survey: Survey) -> None:
        database, clock = self._database, self._database.clock
        if not survey.has_sent_runs:
            self._looks.clear()
        if not survey.has_sent_runs or (began_us := clock.local_us()) < self._rest_until_us:
            return
        with database.connect() as connection:
            queues = sweeping.queues_of_sent(connection, database)
            self._rest_until_us = began_us + _SPARING * (clock.local_us() - began_us)
            known = workers.live(connection, database, 0)
        self._is_roll_stale = True
        with asking(self._app) as broker:
            self._looks = {queue: self._follow(broker, queue, known, survey) for queue in queues}

    def _follow(
        self, broker: Broker, queue: str | None, known: Sequence[StoredWorker], survey: Survey
    ) -> _Look:
        """Take the look at one queue a step further, and return it or the next."""
        consumers = [one for one in known if queue is None or queue in one.status.queues]
        delivered = {
            one.id: one.status.delivered.get(queue or "", 0) + one.status.delivered.get("", 0)
            for one in consumers
        }
        now_us, depth = self._database.clock.now_us(), queue_depth(broker, queue) if queue else 0
        fresh = _Look(now_us, depth, delivered, passed_us=None if depth else now_us)
        # A worker that has left has put its messages back.
        if (look := self._looks.get(queue)) is None or not delivered.keys() >= look.delivered.keys():
            return fresh
        if look.passed_us is None:
            if sum(delivered.values()) - sum(look.delivered.values()) >= look.depth:
                look.passed_us = now_us
            return look if depth else fresh
        # Each must since have said what it holds.
        if any(one.seen_us <= look.passed_us for one in consumers if one.expires_us > now_us):
            return look
        is_all_seen = all(
            one.expires_us > now_us and len(one.status.holding) < MOST_LISTED for one in consumers
        )
        evidence = Evidence(
            now_us,
            self._interval_us,
            survey.possible_loss_us,
            is_certain=queue is not None and not look.depth and not depth and is_all_seen,
            has_claiming_workers=any(one.expires_us > now_us for one in consumers),
        )
        if missing := self._unclaimed(queue, look.at_us, {id for one in known for id in one.status.holding}):
            evidence = self._after_roll_call(broker, queue, evidence)
            most = max(len(missing) - depth, _MOST_ON_SUSPICION)
            self._carry_out(self._fates(missing, look, evidence, most), look.at_us)
        fresh.missing = {run.id for run in missing}
        return fresh

    def _unclaimed(self, queue: str | None, before_us: int, held: set[str]) -> list[RunRecord]:
        database, limit = self._database, _MOST_AT_ONCE + len(held)
        found = database.call(sweeping.unclaimed, queue, before_us, limit)
        return [run for run in found if run.id not in held]

    def _fates(
        self, missing: list[RunRecord], look: _Look, evidence: Evidence, most: int
    ) -> list[tuple[RunRecord, Fate | None]]:
        """Decide on some of the missing runs, beginning with those that are due to be sent again."""
        chosen = sorted(missing, key=lambda run: fate_of(run, evidence, False, None) is None)[:most]
        # A delay expires in the worker, but the broker drops an occurrence's message.
        ids = [run.id for run in chosen if run.kind is RunKind.OCCURRENCE]
        expires_us: dict[str, int | None] = {}
        for some in chunks(ids, _READ_AT_ONCE):
            found = self._database.call(sweeping.with_calls, ids=some)
            expires_us.update((run.id, _expires_us(run)) for run in found)
        return [
            (run, fate_of(run, evidence, run.id in look.missing, expires_us.get(run.id))) for run in chosen
        ]

    def _carry_out(self, fates: list[tuple[RunRecord, Fate | None]], before_us: int) -> None:
        database, now_us = self._database, self._database.clock.now_us()
        again = [run.id for run, fate in fates if fate == "sent again"]
        if count := database.call(sweeping.send_again, again, before_us, now_us):
            logger.warning("%d runs seem to have vanished from the broker, and are sent again.", count)
        if ends := [
            Ending(run.id, fate, now_us, _WHY[fate], run.attempt, None, ["sent"])
            for run, fate in fates
            if fate == "untracked" or fate == "missed"
        ]:
            ended, _ = lifecycle.end_what_is_free(database, ends)
            announce(ended)

    def _after_roll_call(self, broker: Broker, queue: str | None, evidence: Evidence) -> Evidence:
        """Add what the broker knows of workers that the store does not."""
        now_us, database = evidence.now_us, self._database
        if self._is_roll_stale:
            known = {one.id for one in database.call(workers.live, now_us=0)}
            answering = roll_call(self._app, broker, self._context.origin)
            others = {name: id for name, id in answering.items() if id not in known}
            self._called_us, self._unreported, self._is_roll_stale = now_us, set(), False
            for name, queues in queues_of(self._app, broker, others).items():
                if others[name] is None:
                    self._plain_workers_us |= dict.fromkeys((*queues, None), now_us)
                else:
                    self._unreported |= queues
        plain_us = self._plain_workers_us.get(queue, 0)
        return evidence._replace(
            is_certain=evidence.is_certain and queue not in self._unreported,
            has_plain_workers=plain_us == self._called_us,
            had_plain_workers=now_us - plain_us < _PLAIN_WORKER_INTERVALS * self._interval_us,
        )


def _expires_us(run: RunRecord) -> int | None:
    """Return when the message of an occurrence expires, or None if it never does."""
    with suppress(*CORRUPT_ROW_ERRORS):
        if expires := Call.from_text(run.call or "").options.get("expires"):
            if isinstance(expires, int | float):
                return (run.sent_us or 0) + round(expires * SECOND_US)
            return read_message_time_us(expires)
    return None
