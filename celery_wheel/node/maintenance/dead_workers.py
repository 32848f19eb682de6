"""Settles the runs of workers that have died."""

import logging
from collections.abc import Collection, Sequence

from kombu import Connection as Broker
from sqlalchemy import Connection

from celery_wheel.broker.data_loss import is_connected, roll_call
from celery_wheel.broker.queues import asking, queue_depth
from celery_wheel.cluster.rules.workers import MISSES, MISSES_WHILE_CONNECTED, StoredWorker
from celery_wheel.cluster.sql import workers
from celery_wheel.compat.worker import unacked
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.endings import MOST_DEATHS, Ending
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.tickets import ticket_of
from celery_wheel.runs.sql import sweeping
from celery_wheel.workflows.sql import lifecycle

logger = logging.getLogger(__name__)

# For how many intervals after a worker's death its messages may still be on their way to another worker.
_REDELIVERY_INTERVALS = 12


class DeadWorkerReaper:
    """Settles dead workers' runs. One goes on if the broker still has its message, and is otherwise lost."""

    def __init__(self, context: Context, database: Database, interval_us: int) -> None:
        self._context, self._app = context, context.app
        self._database, self._interval_us = database, interval_us
        # When each worker that still has runs was found dead.
        self._died_us: dict[str | None, int] = {}

    def reap(self) -> None:
        """Look into the silent workers. Raises `BrokerError`, since nobody is judged without the broker's word."""
        with asking(self._app) as broker:
            self._reap(broker)

    def _reap(self, broker: Broker) -> None:
        database, now_us = self._database, self._database.clock.now_us()
        # One that is cut off only from the database still runs its tasks.
        answering = set(roll_call(self._app, broker, self._context.origin).values())
        with database.connect() as connection:
            known = workers.live(connection, database, 0)
            orphans = sweeping.orphans(connection, database, now_us, MISSES * self._interval_us)
        silent_us = {run.worker: run.started_us or 0 for run in orphans}
        silent_us |= {one.id: one.seen_us for one in known if one.expires_us <= now_us}
        self._died_us = {
            id: self._died_us.get(id, now_us)
            for id, since_us in silent_us.items()
            if id and id not in answering and not self._is_blocked(broker, id, known, now_us - since_us)
        }
        orphans = [run for run in orphans if run.worker in self._died_us]
        tags = _unacknowledged(broker, orphans, self._context.origin)
        # RabbitMQ redelivers at once. On other brokers, what a live worker holds is only a second copy.
        others = [one for one in known if one.id not in self._died_us and _redelivers_at_once(broker)]
        held = {id for one in others for id in one.status.holding}
        returned = {run.id for run in orphans if run.redelivered or run.id in tags or run.id in held}
        awaited = self._awaiting_redelivery(
            broker, [run for run in orphans if run.id not in returned], now_us
        )
        endings = [_ending(run, run.id in returned, now_us) for run in orphans if run.id not in awaited]
        dead = [one.id for one in known if one.id in self._died_us]

        self._restore_ordinary(broker, [one.id for one in known if one.id in dead and one.status.is_present])

        def remove_dead(connection: Connection) -> None:
            workers.remove(connection, database, dead)
            workers.note_possible_loss(connection, database, now_us)

        if dead:
            database.transact(remove_dead)
        for worker in dead:
            logger.warning("The worker %s has missed %d heartbeats, and counts as dead.", worker, MISSES)
        # A run that is locked stays an orphan, and is found again by the next survey.
        ended, locked = lifecycle.end_what_is_free(database, endings)
        announce(ended)
        for run in orphans:
            if run.id in tags and run.id not in locked and run.deaths < MOST_DEATHS and not run.redelivered:
                unacked.restore(broker.default_channel, tags[run.id])

    def _is_blocked(self, broker: Broker, id: str, known: Sequence[StoredWorker], silent_us: int) -> bool:
        """Whether a silent worker's process seems to exist still, as when its task holds the GIL."""
        if silent_us > MISSES_WHILE_CONNECTED * self._interval_us:
            return False
        # Of the workers that have had a name, the broker knows only the latest.
        names = {one.status.hostname: one.id for one in sorted(known, key=lambda one: one.started_us)}
        hostname = next((name for name in names if names[name] == id), None)
        return bool(is_connected(self._app, broker, id, hostname))

    def _restore_ordinary(self, broker: Broker, dead: Sequence[str]) -> None:
        """Put back in Redis the messages without a run that were held by workers whose processes have ended.

        They fetch further ahead than Celery does. Nothing stops a copy of such a message, so a frozen worker keeps its.
        """
        ended = [id for id in dead if is_connected(self._app, broker, id, None) is False]
        if prefixes := tuple(map(unacked.tag_prefix, ended)):
            for tag, headers in list(unacked.unacknowledged(broker.default_channel)):
                if tag.startswith(prefixes) and not ticket_of(
                    headers, headers.get("id"), headers.get("retries")
                ):
                    unacked.restore(broker.default_channel, tag)

    def _awaiting_redelivery(self, broker: Broker, orphans: Sequence[RunRecord], now_us: int) -> set[str]:
        """Return the runs whose messages RabbitMQ may have put back in a queue that no worker has got to yet."""
        if not _redelivers_at_once(broker):
            return set()
        waited = {run.id: (now_us - self._died_us[run.worker]) / self._interval_us for run in orphans}
        queues = {queue for queue in {run.queue for run in orphans} if queue and queue_depth(broker, queue)}
        # A worker that has just had one needs an interval to say so.
        return {
            run.id
            for run in orphans
            if waited[run.id] < (_REDELIVERY_INTERVALS if run.queue in queues else 1)
        }


def _redelivers_at_once(broker: Broker) -> bool:
    return bool(broker.transport.driver_type == "amqp")


def _ending(run: RunRecord, is_returned: bool, now_us: int) -> Ending:
    why = f"Its worker {run.worker} died."
    ending = Ending(run.id, "abandoned", now_us, why, run.attempt, run.worker, ["running"], by_death=True)
    return ending._replace(outcome="returned") if is_returned else ending


def _unacknowledged(broker: Broker, orphans: Collection[RunRecord], origin: str | None) -> dict[str, str]:
    """Return the delivery tag of each of these runs whose message Redis still holds for a worker."""
    if not orphans or broker.transport.driver_type != "redis":
        return {}
    attempts = {(run.id, run.attempt) for run in orphans}
    return {
        ticket.id: tag
        for tag, headers in unacked.unacknowledged(broker.default_channel)
        if (ticket := ticket_of(headers, headers.get("id"), headers.get("retries"), origin))
        and (ticket.id, ticket.attempt) in attempts
    }
