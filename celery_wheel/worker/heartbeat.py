"""Shows that this worker is alive, in each database and in the broker."""

import os
from typing import Any

from celery import bootsteps
from sqlalchemy import Connection

from celery_wheel.base.errors import BrokerError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.base.process.usage import ResourceMonitor
from celery_wheel.broker.data_loss import StandingConnection
from celery_wheel.cluster.rules.workers import MISSES, MOST_LISTED, StoredWorker, WorkerStatus
from celery_wheel.cluster.sql import workers
from celery_wheel.compat.slots import can_stop_tasks, slots
from celery_wheel.compat.worker.consumer import is_shutting_down, running_tasks
from celery_wheel.db.database import Database
from celery_wheel.pools.worker.member import member_of
from celery_wheel.worker.tracking.tracker import Tracker


class BrokerPresence(Service):
    """Keeps a connection to Redis open under this worker's id.

    The kernel keeps it open while a task holds the GIL or blocks gevent's hub, which stops every heartbeat.
    """

    def __init__(self, tracker: Tracker) -> None:
        super().__init__("presence in the broker")
        self._tracker = tracker
        self._connection = StandingConnection(tracker.context.app, tracker.id)
        self._interval_s = tracker.context.settings.heartbeat_interval

    def step(self) -> float | None:
        if not self._connection.is_redis:
            return None
        try:
            self._connection.renew()
        except BrokerError:
            # Celery's consumer tells of the broker's failures.
            self._tracker.is_present = False
        else:
            self._tracker.is_present = True
        return self._interval_s

    def stop(self, timeout_s: float = 5.0) -> None:
        super().stop(timeout_s)
        self._connection.close()


class Heartbeat(Service):
    """Writes this worker's status to one database at every interval."""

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
        database.call(workers.remove, [self._tracker.id])

    def _write(self, connection: Connection, row: StoredWorker) -> None:
        # What was on its way here when the connection to the broker broke may be gone.
        if (connections := self._worker.consumer.restart_count) > self._connections:
            workers.note_possible_loss(connection, self._database, row.seen_us)
            self._connections = connections
        workers.heartbeat(connection, self._database, row)

    def _status(self) -> WorkerStatus:
        worker, member, busy = self._worker, member_of(self._worker), running_tasks()
        is_draining = worker.blueprint.state != bootsteps.RUN or is_shutting_down()
        return WorkerStatus(
            hostname=worker.hostname,
            pid=os.getpid(),
            state="draining" if is_draining else "busy" if busy else "idle",
            pool=member.name if member else None,
            queues=tuple(worker.app.amqp.queues.consume_from),
            slots=slots(worker),
            busy=busy,
            overloaded=bool(member and member.load.reason),
            recent_wait_s=member.recent_wait_s() if member else None,
            resources=self._monitor.sample(),
            holding=tuple(list(self._tracker.received)[-MOST_LISTED:]),
            delivered=dict(self._tracker.delivered),
            can_stop=can_stop_tasks(worker.pool),
            is_present=self._tracker.is_present,
        )
