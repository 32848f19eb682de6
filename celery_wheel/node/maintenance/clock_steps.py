"""Brings schedules back after the database's clock was far ahead. They would otherwise wait for it to catch up."""

import logging

from celery_wheel.base.clock import CORRECTION_US
from celery_wheel.cluster.sql import nodes
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.sql import ScheduleFilter

logger = logging.getLogger(__name__)


class ClockStepCorrector:
    """Rewinds the schedules. Any node that notices does so, since doing it twice changes nothing more."""

    def __init__(self, database: Database, every_s: float) -> None:
        self._database, self._every_s = database, every_s
        self._corrections = 0
        self._has_looked_back = False

    def run(self) -> float:
        database, corrections = self._database, self._database.clock.corrections
        if corrections != self._corrections or (not self._has_looked_back and self._was_ahead()):
            logger.warning("The database's clock was set back by hours. Schedules go on from the new time.")
            self._rewind()
            database.execute(
                lambda connection: nodes.forget_future(connection, database, database.clock.now_us())
            )
        self._corrections, self._has_looked_back = corrections, True
        return self._every_s

    def _was_ahead(self) -> bool:
        """Whether it was set back while no node was running."""
        seen_us = self._database.call(nodes.last_seen_us)
        return (seen_us or 0) > self._database.clock.now_us() + CORRECTION_US

    def _rewind(self) -> None:
        database, after = self._database, None
        while page := database.call(schedules.page, ScheduleFilter(), after, CHUNK):
            now_us, after = database.clock.now_us(), page[-1].name
            if names := [one.name for one in page if one.rewind(now_us) is not one]:
                self._rewind_these(names)

    def _rewind_these(self, names: list[str]) -> None:
        database, now_us = self._database, self._database.clock.now_us
        database.transact(
            lambda connection: schedules.change(
                connection, database, names, lambda one: one.rewind(now_us()), now_us()
            )
        )
