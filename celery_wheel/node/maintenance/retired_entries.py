"""Removes what has outlived its use, a little at a time."""

from sqlalchemy import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.cluster.sql import nodes
from celery_wheel.db.database import Database
from celery_wheel.node.membership.ownership import Ownership
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.sql import ScheduleFilter

DAY_US = 86_400 * SECOND_US
RETIRED_KEPT_US = 30 * DAY_US
_EVERY_S = 600.0


class RetiredEntryPruner(Service):
    def __init__(self, database: Database, ownership: Ownership) -> None:
        super().__init__()
        self._database, self._ownership = database, ownership

    def step(self) -> float:
        if not self._ownership.is_caretaker:
            return 30.0
        self._database.transact(self._tidy)
        return _EVERY_S

    def _tidy(self, connection: Connection) -> None:
        database, now_us = self._database, self._database.clock.now_us()
        nodes.forget(connection, database, now_us - DAY_US)
        retired = schedules.page(connection, database, ScheduleFilter(state="retired"), None, 10_000)
        old = [
            one.definition.name for one in retired if (one.retired_us or now_us) < now_us - RETIRED_KEPT_US
        ]
        locked = schedules.lock(connection, database, old)
        schedules.remove(connection, database, [one.definition.name for one in locked if one.retired_us])
