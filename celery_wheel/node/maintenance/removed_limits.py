"""Sends the tasks that wait for a limit which has been taken out of the settings."""

from celery_wheel.base.instants import SECOND_US
from celery_wheel.context import Context
from celery_wheel.limits.sql import sweeping
from celery_wheel.limits.sql.limiter import Participant


class RemovedLimitReleaser:
    """A node does this, since a worker that has no limits left never looks at their tables."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def run(self) -> float:
        store, known = self._context.store, self._context.settings.limits
        home = store.of_partition(0)
        began_us, now_us = home.clock.local_us(), home.now_us()
        names = home.execute(lambda connection: sweeping.removed_limits(connection, home, known, now_us))
        if names and sweeping.let_go(store, names):
            return (home.clock.local_us() - began_us) / SECOND_US
        if names:
            sweeping.Sweeper(Participant(store, {})).sweep()
        return sweeping.REMOVED_AFTER_US / SECOND_US
