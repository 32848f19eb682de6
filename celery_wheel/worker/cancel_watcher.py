"""Stops a task whose run was cancelled, and ends the run of one that Celery has dropped."""

import logging
from typing import Any

from celery_wheel.base.process.service import Service
from celery_wheel.compat.worker import requests
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import endings, rows
from celery_wheel.worker.delivery import Delivery
from celery_wheel.worker.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

_EVERY_S = 1.0


class CancelWatcher(Service):
    """Looks for cancelled runs. It asks only about those that it has seen twice, so short tasks cost nothing."""

    def __init__(self, worker: Any, tracker: Tracker, database: Database) -> None:
        super().__init__("watch for cancelled runs")
        self._worker, self._tracker, self._database = worker, tracker, database
        self._seen: set[Delivery] = set()
        self._forgotten: set[Delivery] = set()
        self._stopped: set[Delivery] = set()

    def step(self) -> float:
        database, of_partition = self._database, self._tracker.context.store.of_partition
        running = {
            one
            for one in self._tracker.handed_on()
            if not one.handle and of_partition(one.ticket.partition) is database
        }
        lasting, self._seen = running & self._seen, running
        self._stopped &= running
        self._end_the_forgotten(running)
        if stopping := [one.ticket.id for one in self._stopped if not one.has_ended]:
            database.execute(
                lambda sql: endings.still_stopping(sql, database, stopping, database.clock.now_us())
            )
        if watched := lasting - self._stopped:
            ids = [one.ticket.id for one in watched]
            found = database.call(rows.read, ids)
            for delivery in watched:
                if run := found.get(delivery.ticket.id):
                    self._stop_if_withdrawn(delivery, run)
        return _EVERY_S

    def _end_the_forgotten(self, running: set[Delivery]) -> None:
        forgotten = {one for one in running if requests.is_forgotten(one.request, self._worker.pool)}
        for delivery in forgotten & self._forgotten:
            if delivery.request.acknowledged:
                delivery.end("abandoned", "Celery dropped it without a word.")
            else:
                delivery.end("returned")
        self._forgotten = forgotten

    def _stop_if_withdrawn(self, delivery: Delivery, run: RunRecord) -> None:
        # A cancelled run may have been replayed since the last look.
        is_withdrawn = run.state == "cancelled" or delivery.ticket.attempt < (run.replayed_attempt or 0)
        if is_withdrawn and not delivery.has_ended:
            logger.warning("The run of %s was cancelled or replayed.", delivery)
            self._stopped.add(delivery)
            self._worker.consumer.call_soon(self._stop, delivery)
            self._worker.wheel_intake.wake()

    def _stop(self, delivery: Delivery) -> None:
        # By now its process may be running another task.
        if not delivery.has_ended:
            requests.stop(delivery.request, self._worker.pool)
