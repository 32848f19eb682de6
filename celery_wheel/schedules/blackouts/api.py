"""`wheel.blackouts`: named periods that schedules can exclude."""

import builtins
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial

from sqlalchemy import Connection
from typing_extensions import TypedDict

from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError
from celery_wheel.base.instants import to_datetime
from celery_wheel.base.text import check_name
from celery_wheel.calendars.exclusions.periods import Period, is_blackout, read_periods
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.blackouts import sql
from celery_wheel.schedules.blackouts.lookup import unknown_blackout
from celery_wheel.schedules.rules.stored import StoredSchedule

Bound = date | datetime | str


class BlackoutJson(TypedDict):
    """A blackout as plain JSON values. Each period is its start and its end, in ISO 8601."""

    name: str
    periods: list[list[str]]
    changed_at: str


@dataclass(frozen=True)
class Blackout:
    """A blackout as it stood when it was read. Each of its periods has a `start` and an `end`."""

    name: str
    periods: tuple[Period, ...]
    changed_at: datetime

    @classmethod
    def from_row(cls, row: sql.StoredBlackout) -> "Blackout":
        return cls(row.name, row.read_periods(), to_datetime(row.changed_us))

    def to_json(self) -> BlackoutJson:
        periods = [period.to_json() for period in self.periods]
        return {"name": self.name, "periods": periods, "changed_at": self.changed_at.isoformat()}


class Blackouts:
    """Named periods that schedules leave out with `exclude`."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def put(self, name: str, periods: Iterable[tuple[Bound, Bound] | Bound]) -> Blackout:
        """Create a blackout, or replace its periods, and move the schedules that exclude it.

        A period is a pair of aware datetimes, from the first up to the second; or a pair of dates, both included; or
        one date. Dates are whole days in each schedule's own zone.
        """
        if not is_blackout(name := check_name(name)) or "," in name or name != name.strip():
            raise InvalidError(
                f"A blackout cannot be named {name!r}, since exclude would read that as something else.",
                "name",
            )
        checked, store = read_periods(periods), self._context.store
        row = sql.StoredBlackout.of(name, checked, store.now_us())

        def save(connection: Connection, database: Database) -> None:
            sql.save(connection, database, row)
            for some in chunks(sql.users(connection, database, name)):
                now_us = database.clock.now_us()
                moved = partial(StoredSchedule.with_blackouts, periods={name: checked}, now_us=now_us)
                schedules.change(connection, database, some, moved, now_us)

        store.transact(store.databases, save)
        return Blackout.from_row(row)

    def get(self, name: str) -> Blackout:
        """Read one blackout. Raises `NotFoundError` if there is none of this name."""
        database = self._context.store.of_name(check_name(name))

        def read(connection: Connection) -> Blackout:
            for row in sql.load(connection, database, [name]):
                return Blackout.from_row(row)
            raise _not_found(connection, database, name)

        return database.execute(read)

    def list(self) -> builtins.list[Blackout]:
        """List all blackouts, in the order of their names."""
        database = self._context.store.databases[0]
        return [Blackout.from_row(row) for row in database.call(sql.load)]

    def delete(self, name: str) -> None:
        """Delete a blackout. Raises `ConflictError` while a schedule excludes it."""
        store, name = self._context.store, check_name(name)

        def delete(connection: Connection, database: Database) -> None:
            if not sql.remove(connection, database, name):
                raise _not_found(connection, database, name)
            for some in chunks(sql.users(connection, database, name)):
                for one in schedules.load(connection, database, some):
                    if one.retired_us is None:
                        raise ConflictError(
                            f"Blackout {name!r} is excluded by the schedule {one.name!r}. "
                            "Change that first, or give the blackout no periods."
                        )

        store.transact(store.databases, delete)


def _not_found(connection: Connection, database: Database, name: str) -> NotFoundError:
    message = unknown_blackout(connection, database, name)
    return NotFoundError(message[0].upper() + message[1:])
