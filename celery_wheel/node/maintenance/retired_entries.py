"""Deletes schedules that were retired long ago, and the rows of nodes that have left."""

from sqlalchemy import Connection

from celery_wheel.base.instants import DAY_US
from celery_wheel.cluster.sql import nodes
from celery_wheel.db.database import Database
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.sql import ScheduleFilter

RETIRED_KEPT_US = 30 * DAY_US
_EVERY_S = 600.0


class RetiredEntryPruner:
    """Gives an entry that has left the code a month in which to come back."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def run(self) -> float:
        self._database.transact(self._tidy)
        return _EVERY_S

    def _tidy(self, connection: Connection) -> None:
        database, now_us = self._database, self._database.clock.now_us()
        nodes.forget(connection, database, now_us - DAY_US)
        retired = schedules.page(connection, database, ScheduleFilter(state="retired"), None, 10_000)
        old = [one.name for one in retired if (one.retired_us or now_us) < now_us - RETIRED_KEPT_US]
        locked = schedules.lock(connection, database, old)
        schedules.remove(connection, database, [one.name for one in locked if one.retired_us])
