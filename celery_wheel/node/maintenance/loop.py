"""Runs a node's periodic jobs for one database, each when it is due."""

from collections.abc import Callable
from dataclasses import dataclass

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.node.maintenance.clock_steps import ClockStepCorrector
from celery_wheel.node.maintenance.history import HistoryPruner
from celery_wheel.node.maintenance.lost_messages import BrokerWatcher
from celery_wheel.node.maintenance.overdue_runs import Announce
from celery_wheel.node.maintenance.removed_limits import RemovedLimitReleaser
from celery_wheel.node.maintenance.retired_entries import RetiredEntryPruner
from celery_wheel.node.maintenance.survey import Surveyor
from celery_wheel.settings import Settings

# How soon a node notices that it has become the caretaker.
_LOOK_AGAIN_S = 1.0


@dataclass
class _Job:
    # Does some of the work, and returns the seconds until it is due again.
    run: Callable[[], float]
    # Whether only one node does it, which is the database's caretaker.
    is_caretakers: bool = True
    due_us: int = 0


class Maintenance(Service):
    """Runs the periodic jobs. A job works in short steps, and its failure holds up no other."""

    def __init__(
        self,
        context: Context,
        database: Database,
        settings: Settings,
        is_caretaker: Callable[[], bool],
        announce: Announce,
        is_broker_blocked: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__("maintenance")
        self._clock, self._is_caretaker = database.clock, is_caretaker
        self._jobs = [
            _Job(ClockStepCorrector(database, 2 * settings.heartbeat_interval).run, is_caretakers=False),
            _Job(RetiredEntryPruner(database).run),
            _Job(HistoryPruner(database, settings).run),
        ]
        self._watcher: BrokerWatcher | None = None
        # Without wheel_url no worker claims or reports.
        if settings.url:
            interval_s = settings.heartbeat_interval
            self._watcher = BrokerWatcher(context.app, database, interval_s)
            self._jobs[:0] = (
                _Job(self._watcher.run, is_caretakers=False),
                _Job(Surveyor(context, database, interval_s, announce, is_broker_blocked).run),
            )
            if database.position == 0:
                self._jobs.append(_Job(RemovedLimitReleaser(Context.of(context.app), database).run))

    def step(self) -> float:
        failure, waits_s = None, []
        for job in self._jobs:
            if job.is_caretakers and not self._is_caretaker():
                waits_s.append(_LOOK_AGAIN_S)
                continue
            if job.due_us <= self._clock.local_us():
                try:
                    wait_s = job.run()
                except Exception as error:
                    failure, wait_s = failure or error, 0
                job.due_us = self._clock.local_us() + round(wait_s * SECOND_US)
            waits_s.append((job.due_us - self._clock.local_us()) / SECOND_US)
        if failure:
            raise failure
        return max(min(waits_s), 0)

    def stop(self, timeout_s: float = 5.0) -> None:
        super().stop(timeout_s)
        if self._watcher:
            self._watcher.close()
