"""Adds our steps and threads to `celery worker`, and stops them after its last task."""

from contextlib import suppress
from typing import Any

from celery import bootsteps

from celery_wheel.base.errors import StoreError
from celery_wheel.base.process.service import Service
from celery_wheel.broker.data_loss import ORIGIN_KEY, STATS_KEY
from celery_wheel.compat.worker.consumer import after_stopping
from celery_wheel.context import Context
from celery_wheel.pools import worker as pools
from celery_wheel.worker import commands
from celery_wheel.worker.cancel_watcher import CancelWatcher
from celery_wheel.worker.countdowns import CountdownDiverter
from celery_wheel.worker.heartbeat import BrokerPresence, Heartbeat
from celery_wheel.worker.limits.arrivals import Arrivals
from celery_wheel.worker.reception import Reception
from celery_wheel.worker.tracking.claim_checker import ClaimChecker
from celery_wheel.worker.tracking.tracker import Tracker


def install(worker: Any) -> None:
    """Set a worker up, at `worker_init`. It opens nothing, so a worker starts while SQL is down."""
    context = Context.of(worker.app)
    pools.install(worker, context.settings)
    worker.wheel_arrivals = Arrivals(context)
    worker.wheel_tracker = Tracker(context, worker.hostname)
    worker.wheel_diverter = CountdownDiverter(context)
    worker.wheel_services = [worker.wheel_diverter]
    worker.app.steps["worker"].add(Services)
    worker.app.steps["consumer"].add(Reception)
    commands.install()


class Services(bootsteps.StartStopStep):  # type: ignore[misc]
    """The step of Celery's worker that runs our threads."""

    # Those fork, and a child would inherit any lock that one of our threads held at that moment.
    requires = ("celery.worker.components:Pool", "celery.worker.components:Beat")

    def create(self, worker: Any) -> None:
        self._tracker: Tracker = worker.wheel_tracker
        tracker, databases = self._tracker, self._tracker.context.store.databases
        self._heartbeats = [Heartbeat(worker, tracker, database) for database in databases]
        self._services: list[Service] = worker.wheel_services
        self._services += (
            *self._heartbeats,
            BrokerPresence(tracker),
            *tracker.claim_writers,
            *tracker.ending_writers,
            *(writer.step_publisher for writer in tracker.ending_writers),
            *(writer.announcer for writer in tracker.ending_writers),
            tracker.returner,
            *(ClaimChecker(tracker, database) for database in databases),
            *(CancelWatcher(worker, tracker, database) for database in databases),
        )
        if tracker.limit_writer:
            self._services += (tracker.limit_writer, tracker.limit_writer.sweeper)
        self._is_settled = False
        # Steps stop before the pool does, and the threads must outlast its last task.
        after_stopping(worker, self._finish, self._leave)

    def start(self, worker: Any) -> None:
        for service in self._services:
            service.start()

    def close(self, worker: Any) -> None:
        for heartbeat in self._heartbeats:
            heartbeat.wake()

    def info(self, worker: Any) -> dict[str, str | None]:
        tracker = self._tracker
        # One that gives messages back must not pass for another store's worker, which would have run them.
        return {STATS_KEY: tracker.id, ORIGIN_KEY: None if tracker.is_any_stalled else tracker.context.origin}

    def _finish(self) -> None:
        self._is_settled = self._tracker.finish()

    def _leave(self) -> None:
        for service in self._services:
            service.stop(0.5)
        # A worker that leaves runs behind must be seen to die.
        for heartbeat in self._heartbeats if self._is_settled else ():
            if not heartbeat.failure and not heartbeat.busy_s:
                with suppress(StoreError):
                    heartbeat.leave()
