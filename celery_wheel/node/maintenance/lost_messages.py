"""Looks for runs that were sent, have left their queue, and were never claimed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from kombu import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.broker.data_loss import Marker, queues_of_strangers
from celery_wheel.broker.queues import asking, queue_depth
from celery_wheel.cluster.sql import workers
from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import chunks
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.states import GRACE_US
from celery_wheel.runs.sql import endings, sweeping
from celery_wheel.runs.sql.sweeping import Survey, Unclaimed

logger = logging.getLogger(__name__)

# A run that nobody has claimed by then holds its schedule back no longer.
_LONGEST_WAIT_US = 86_400 * SECOND_US
_IDLE_VISIT_US = 60 * SECOND_US
_MOST_AT_ONCE = 5000
# Looking takes longer in a backlog, and gets no more than one part in this many of the time.
_SPARING = 20
_GONE = "No worker claimed it. It was purged, or taken by a worker without wheel_url."

Lane = tuple[str | None, int]


class LostMessageFinder:
    """Such a run may have been lost, or run by a worker that does not claim.

    It is sent again only if something has since happened that loses messages, and no such worker is in sight.
    Otherwise it becomes untracked. Either is harmless if it was still waiting, since a copy can yet claim it.
    """

    def __init__(self, app: Any, database: Database, store_id: Callable[[], str]) -> None:
        self._app, self._database, self._store_id = app, database, store_id
        self._marker: Marker | None = None
        # When the queues were looked at, and for each lane the time before which all that was sent had left it.
        self._looked_us = 0
        self._passed_us: dict[Lane, int] = {}
        self._rest_until_us = self._visit_us = 0

    def search(self, survey: Survey) -> None:
        local_us = self._database.clock.local_us()
        if survey.has_sent_runs or local_us >= self._visit_us:
            with asking(self._app) as broker:
                self._visit(broker, survey)
            self._visit_us = local_us + _IDLE_VISIT_US
        else:
            self._passed_us = {}

    def _visit(self, broker: Connection, survey: Survey) -> None:
        database, clock = self._database, self._database.clock
        self._marker = self._marker or Marker(f"_celery_wheel.{self._store_id()}.{database.position}")
        # A store's first look finds no marker, which is no loss. It leaves `possible_loss_us` above zero.
        was_lost = self._marker.was_lost(broker) and survey.has_sent_runs and survey.possible_loss_us > 0
        if was_lost or not survey.possible_loss_us:
            at_us = clock.now_us() if was_lost else 1
            database.execute(lambda connection: workers.note_possible_loss(connection, database, at_us))
        self._marker.renew(broker, clock.now_us())
        if was_lost or not survey.has_sent_runs:
            self._passed_us = {}
        elif self._passed_us and not survey.has_silent_workers:
            self._settle(broker, survey.possible_loss_us)
        if survey.has_sent_runs and not self._passed_us and clock.local_us() >= self._rest_until_us:
            self._look(broker)

    @contextmanager
    def _sparing(self) -> Iterator[None]:
        began_us = self._database.clock.local_us()
        yield
        rest_us = _SPARING * (self._database.clock.local_us() - began_us)
        self._rest_until_us = max(self._rest_until_us, began_us) + rest_us

    def _look(self, broker: Connection) -> None:
        database = self._database
        with self._sparing(), database.connect() as connection:
            lanes = sweeping.lanes_of_sent(connection, database)
            started_us = sweeping.last_started(connection, database)
        self._looked_us = now_us = database.clock.now_us()
        waiting = {queue for queue in {queue for queue, _ in lanes} if queue and queue_depth(broker, queue)}
        # Whoever records a run as sent, or claims it first, notes a time up to `GRACE_US` after the true one.
        self._passed_us = {
            lane: max(started_us.get(lane, 0) - GRACE_US, now_us - _LONGEST_WAIT_US)
            if lane[0] in waiting
            else now_us
            for lane in lanes
        }

    def _settle(self, broker: Connection, possible_loss_us: int) -> None:
        database = self._database
        with self._sparing(), database.connect() as connection:
            # Each must since have said what it holds. One that never will is first buried, which is a mishap.
            known = workers.live(connection, database, 0)
            if any(worker.seen_us <= self._looked_us for worker in known):
                return
            held = {id for worker in known for id in worker.status.holding}
            gone = {
                one: lane
                for lane, passed_us in self._passed_us.items()
                for one in sweeping.unclaimed(
                    connection, database, *lane, passed_us, _MOST_AT_ONCE + len(held)
                )
                if one.id not in held
            }
        self._passed_us = {}
        lost = [one for one in gone if one.sent_us < possible_loss_us]
        if lost and (shared := queues_of_strangers(self._app, broker)):
            lost = [one for one in lost if gone[one][0] is not None and gone[one][0] not in shared]
        self._write(lost, list(gone.keys() - lost))

    def _write(self, lost: list[Unclaimed], untracked: list[Unclaimed]) -> None:
        database, now_us = self._database, self._database.clock.now_us()
        for some in chunks([one.id for one in lost]):
            database.execute(partial(sweeping.send_again, ids=some, now_us=now_us))
        if lost:
            logger.warning("%d runs have vanished from the broker, and are sent again.", len(lost))
        if ends := [
            Ending(one.id, "untracked", now_us, _GONE, one.attempt, None, ["sent"]) for one in untracked
        ]:
            database.transact(lambda connection: endings.end(connection, database, ends, now_us))
