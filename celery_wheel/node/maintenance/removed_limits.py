"""Sends the tasks that wait for a limit which has been taken out of the settings."""

from celery_wheel.base.instants import SECOND_US
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.limits.sql import sweeping
from celery_wheel.limits.sql.limiter import Participant


class RemovedLimitReleaser:
    """Lets go what waits for a removed limit. A worker that has no limits left never looks at their tables."""

    def __init__(self, context: Context, home: Database) -> None:
        self._context, self._home = context, home

    def run(self) -> float:
        home, known = self._home, self._context.settings.limits
        began_us, now_us = home.clock.local_us(), home.clock.now_us()
        names = home.call(sweeping.removed_limits, known, now_us)
        if names and sweeping.let_go(self._context.store, names):
            return (home.clock.local_us() - began_us) / SECOND_US
        if names:
            sweeping.LimitRepairer(Participant(self._context.store, {})).sweep()
        return sweeping.REMOVED_AFTER_US / SECOND_US
