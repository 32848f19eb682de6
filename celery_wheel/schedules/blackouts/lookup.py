"""Looking up the blackouts that a calendar names."""

from collections.abc import Collection

from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.calendars import Calendar, Excluding
from celery_wheel.calendars.exclusions.periods import WEEKENDS, Period
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.schedules.blackouts import sql


def periods_of(
    connection: Connection, database: Database, names: Collection[str], share: bool = False
) -> dict[str, tuple[Period, ...]]:
    """Read the periods of those of these blackouts that exist."""
    return (
        {one.name: one.read_periods() for one in sql.load(connection, database, names, share)}
        if names
        else {}
    )


def unknown_blackout(connection: Connection, database: Database, name: str) -> str:
    """Say that there is no such blackout, and what may have been meant."""
    known = [WEEKENDS, *(one.name for one in sql.load(connection, database))]
    return f"there is no blackout {name!r}.{suggest(name, known) or ' Create it first, with blackouts.put.'}"


def with_stored_blackouts(context: Context, calendar: Calendar) -> Calendar:
    """Return a calendar with the periods of its blackouts, for a preview. One that has none needs no database."""
    if not isinstance(calendar, Excluding) or not calendar.unknown_blackouts:
        return calendar
    database, excluding = context.store.of_name(calendar.blackout_names[0]), calendar

    def look_up(connection: Connection) -> Calendar:
        found = excluding.with_blackouts(periods_of(connection, database, excluding.blackout_names))
        for name in found.unknown_blackouts:
            raise InvalidError(unknown_blackout(connection, database, name), "exclude")
        return found

    return database.execute(look_up)
