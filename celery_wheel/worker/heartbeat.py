"""Tells one database that this worker is alive, and how it fares."""

import os
from typing import Any

from celery import bootsteps
from celery.worker import state
from sqlalchemy import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.base.process.usage import ResourceMonitor
from celery_wheel.cluster.rules.workers import MISSES, StoredWorker, WorkerStatus
from celery_wheel.cluster.sql import workers
from celery_wheel.compat.slots import can_stop_tasks, slots
from celery_wheel.db.database import Database
from celery_wheel.pools.worker.member import member_of
from celery_wheel.worker.tracker import Tracker

_MOST_LISTED = 2000


class Heartbeat(Service):
    def __init__(self, worker: Any, tracker: Tracker, database: Database) -> None:
        super().__init__("worker's heartbeat")
        self._worker, self._tracker, self._database = worker, tracker, database
        self._monitor = ResourceMonitor()
        self._started_us: int | None = None
        self._connections = 0

    def step(self) -> float:
        interval_s, now_us = self._tracker.context.settings.heartbeat_interval, self._database.now_us()
        self._started_us = self._started_us or now_us
        expires_us = now_us + round(MISSES * interval_s * SECOND_US)
        row = StoredWorker(self._tracker.id, self._started_us, now_us, expires_us, self._status())
        self._database.execute(lambda connection: self._write(connection, row))
        return interval_s

    def leave(self) -> None:
        database = self._database
        database.execute(lambda connection: workers.remove(connection, database, [self._tracker.id]))

    def _write(self, connection: Connection, row: StoredWorker) -> None:
        # What was on its way here when the connection to the broker broke may be gone.
        if (connections := self._worker.consumer.restart_count) > self._connections:
            workers.note_possible_loss(connection, self._database, row.seen_us)
            self._connections = connections
        workers.heartbeat(connection, self._database, row)

    def _status(self) -> WorkerStatus:
        worker, member, busy = self._worker, member_of(self._worker), len(state.active_requests)
        is_draining = worker.blueprint.state != bootsteps.RUN or state.should_stop is not None
        return WorkerStatus(
            hostname=worker.hostname,
            pid=os.getpid(),
            state="draining" if is_draining else "busy" if busy else "idle",
            pool=member.name if member else None,
            queues=tuple(worker.app.amqp.queues.consume_from),
            slots=worker.concurrency if is_draining else slots(worker),
            busy=busy,
            overloaded=bool(member and member.load.reason),
            recent_wait_s=member.recent_wait_s() if member else None,
            resources=self._monitor.sample(),
            holding=tuple(list(self._tracker.received)[-_MOST_LISTED:]),
            can_stop=can_stop_tasks(worker.pool),
        )
