"""Stops a task whose run was cancelled, and ends the run of one that Celery has dropped."""

import logging
from typing import Any

from celery_wheel.base.process.service import Service
from celery_wheel.db.database import Database
from celery_wheel.runs.sql import claims
from celery_wheel.worker import requests
from celery_wheel.worker.requests import Tracked
from celery_wheel.worker.tracker import Tracker

logger = logging.getLogger(__name__)

_EVERY_S = 1.0


class Warden(Service):
    """It asks only about runs that it has seen twice, so short tasks cost nothing."""

    def __init__(self, worker: Any, tracker: Tracker, database: Database) -> None:
        super().__init__()
        self._worker, self._tracker, self._database = worker, tracker, database
        self._seen: set[Tracked] = set()
        self._forgotten: set[Tracked] = set()
        self._stopped: set[Tracked] = set()

    def step(self) -> float:
        database, of_partition = self._database, self._tracker.context.store.of_partition
        running = {
            one
            for one in self._tracker.claimed.copy().values()
            if one.report and not one.has_ended and of_partition(one.ticket.partition) is database
        }
        lasting, self._seen = running & self._seen, running
        self._stopped &= running
        forgotten = {one for one in running if one.is_forgotten}
        for one in forgotten & self._forgotten:
            one.end(
                "abandoned" if one.reached_pool else "returned", "Its worker lost the broker, and dropped it."
            )
        self._forgotten = forgotten
        if watched := lasting - self._stopped:
            ids = [one.ticket.id for one in watched]
            found = database.execute(lambda connection: claims.holders(connection, database, ids))
            for one in watched:
                if holder := found.get(one.ticket.id):
                    self._check(one, holder)
        return _EVERY_S

    def _check(self, tracked: Tracked, holder: claims.Holder) -> None:
        # A cancelled run may have been replayed since the last look.
        is_withdrawn = holder.state == "cancelled" or tracked.ticket.attempt < (holder.replayed_attempt or 0)
        if is_withdrawn and not tracked.has_ended:
            logger.warning("The run of %s was cancelled or replayed.", tracked.request.humaninfo())
            self._stopped.add(tracked)
            self._worker.consumer.call_soon(requests.stop, tracked, self._worker.pool)
