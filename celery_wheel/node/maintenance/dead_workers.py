"""Settles the runs of workers that have died."""

import logging
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection

from celery_wheel.base.errors import BrokerError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.broker.data_loss import roll_call
from celery_wheel.broker.queues import asking
from celery_wheel.cluster.rules.workers import MISSES
from celery_wheel.cluster.sql import workers
from celery_wheel.db.database import Database
from celery_wheel.node.maintenance.lost_messages import LostMessageFinder
from celery_wheel.node.membership.ownership import Ownership
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.sql import endings, sweeping

logger = logging.getLogger(__name__)


class DeadWorkerReaper(Service):
    def __init__(
        self,
        app: Any,
        database: Database,
        ownership: Ownership,
        searcher: LostMessageFinder,
        interval_s: float,
    ) -> None:
        super().__init__()
        self._app, self._database, self._ownership, self._searcher = app, database, ownership, searcher
        self._interval_s, self._patience_us = interval_s, round(MISSES * interval_s * SECOND_US)
        self._steady_since_us = 0
        self._expected_by_us: int | None = None

    def step(self) -> float:
        database, clock = self._database, self._database.clock
        expected_by_us, self._expected_by_us = self._expected_by_us, None
        if not self._ownership.is_caretaker:
            return min(self._interval_s, 1)
        now_us = clock.now_us()
        survey = database.execute(
            lambda connection: sweeping.survey(connection, database, now_us, self._patience_us)
        )
        # Silence means death only if the database was there to be told.
        if expected_by_us is None or clock.local_us() > expected_by_us:
            self._steady_since_us = clock.local_us()
        is_steady = clock.local_us() - self._steady_since_us >= self._patience_us
        if (survey.has_silent_workers or survey.has_orphans) and is_steady:
            self._bury()
        # The dispatcher tells of the broker's failures.
        with suppress(BrokerError):
            self._searcher.search(survey)
        self._expected_by_us = clock.local_us() + round(
            (self._interval_s + max(self._interval_s, 1)) * SECOND_US
        )
        return self._interval_s

    def _bury(self) -> None:
        database, now_us = self._database, self._database.clock.now_us()
        answering: set[str | None] = set()
        # One that is cut off only from the database still runs its tasks.
        with suppress(BrokerError), asking(self._app) as broker:
            answering.update(roll_call(self._app, broker).values())

        def bury(connection: Connection) -> tuple[set[str], list[endings.Ended]]:
            lost = [
                Ending(id, "abandoned", now_us, f"Its worker {worker} died.", attempt, worker, ["running"])
                for id, attempt, worker in sweeping.orphans(connection, database, now_us, self._patience_us)
                if worker not in answering
            ]
            dead = {id for id in sweeping.silent_workers(connection, database, now_us) if id not in answering}
            if dead:
                workers.remove(connection, database, dead)
                workers.note_possible_loss(connection, database, now_us)
            return dead, endings.end(connection, database, lost, now_us)

        dead, ended = database.transact(bury)
        for worker in sorted(dead):
            logger.warning("The worker %s has missed %d heartbeats, and counts as dead.", worker, MISSES)
        announce(ended)
