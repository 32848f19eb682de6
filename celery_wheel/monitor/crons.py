"""Finds the schedules that Sentry Crons is meant to watch and cannot."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from sqlalchemy import Connection, select

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.compat import sentry
from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.schedules.rules.definition import read_calendar
from celery_wheel.schedules.rules.monitors import monitor_problem
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.store.schema import schedules

_MOST_READ, _MOST_NAMED = 10_000, 20

# A schedule's name, and its calendar and policy as they are stored.
Described = tuple[str, str, str]


def active_schedules(connection: Connection, database: Database) -> list[Described]:
    query = using(select(*schedules.c["name", "calendar", "policy"]), schedules, "state")
    query = query.where(database.rows_of(schedules), schedules.c.state == "active").limit(_MOST_READ)
    return [(name, calendar, policy) for name, calendar, policy in connection.execute(query)]


def problems(described: Iterable[Described]) -> Iterator[str]:
    """Yield a sentence for each of the first few. Of two with one name, the later counts."""
    found = _problems({name: (name, calendar, policy) for name, calendar, policy in described}.values())
    yield from islice(found, _MOST_NAMED)
    if more := sum(1 for _ in found):
        yield f"Sentry Crons cannot watch at least {more:,} more."


def _problems(described: Iterable[Described]) -> Iterator[str]:
    for name, calendar, policy in described:
        with suppress(*CORRUPT_ROW_ERRORS):
            if sentry.monitors(name) and (
                why := monitor_problem(read_calendar(calendar), read_policy(policy))
            ):
                yield f"Schedule {name!r}: {why}. Name it in exclude_beat_tasks, and rely on start_within."
