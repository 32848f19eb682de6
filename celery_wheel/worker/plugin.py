"""Our part of `celery worker`: its services, and how they start and stop."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps

from celery_wheel.base.errors import StoreError
from celery_wheel.cluster.rules.workers import STATS_KEY
from celery_wheel.context import Context
from celery_wheel.pools import worker as pools
from celery_wheel.worker.admission import Admission
from celery_wheel.worker.detour import Detour, Keeper
from celery_wheel.worker.heartbeat import Heartbeat
from celery_wheel.worker.reception import Reception
from celery_wheel.worker.tracker import Tracker
from celery_wheel.worker.warden import Warden


def install(worker: Any) -> None:
    """Call at `worker_init`. It opens nothing, so a worker starts while SQL is down."""
    context = Context.of(worker.app)
    pools.install(worker, context.settings)
    worker.wheel_tracker = Tracker(context, worker.hostname)
    worker.wheel_keeper = Keeper(context)
    worker.app.steps["worker"].add(Services)
    worker.app.steps["consumer"].update((Reception, Admission, Detour))


class Services(bootsteps.StartStopStep):  # type: ignore[misc]
    # Those fork, and a child would inherit any lock that one of our threads held at that moment.
    requires = ("celery.worker.components:Pool", "celery.worker.components:Beat")

    def create(self, worker: Any) -> None:
        self._tracker: Tracker = worker.wheel_tracker
        databases = self._tracker.context.store.databases
        self._heartbeats = [Heartbeat(worker, self._tracker, database) for database in databases]
        wardens = [Warden(worker, self._tracker, database) for database in databases]
        clerks = [service for clerk in self._tracker.clerks for service in clerk]
        self._services = [*self._heartbeats, *clerks, *wardens, worker.wheel_keeper]
        # Steps stop before the pool does, and these must outlast its last task.
        worker.blueprint.on_stopped = partial(self._leave, worker.blueprint.on_stopped)

    def start(self, worker: Any) -> None:
        for service in self._services:
            service.start()

    def close(self, worker: Any) -> None:
        for heartbeat in self._heartbeats:
            heartbeat.wake()

    def info(self, worker: Any) -> dict[str, str]:
        return {STATS_KEY: self._tracker.id}

    def _leave(self, on_stopped: Callable[[], None]) -> None:
        is_settled = self._tracker.finish()
        for service in self._services:
            service.stop(0.5)
        # A worker that leaves runs behind must be seen to die.
        for heartbeat in self._heartbeats if is_settled else ():
            if not heartbeat.failure and not heartbeat.busy_s:
                with suppress(StoreError):
                    heartbeat.leave()
        on_stopped()
