"""What a commit adds to its firings for a tracer. With none switched on, it does nothing."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.broker import tracing
from celery_wheel.broker.tracing import Trace
from celery_wheel.compat import sentry
from celery_wheel.db.database import Database
from celery_wheel.node.firing.firing import Firing
from celery_wheel.runs.rules.record import RunKind
from celery_wheel.runs.sql import moves
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.rules.definition import read_calendar
from celery_wheel.schedules.rules.monitors import monitor_config


def add_schedules(connection: Connection, database: Database, firings: Sequence[Firing]) -> None:
    """Give retries, triggers and other stored runs their schedules, without which they could not check in."""
    if sentry.has_crons():
        names = sorted({one.run.schedule for one in firings if one.run.schedule})
        found = {one.name: one for one in schedules.load(connection, database, names)}
        for firing in firings:
            firing.schedule = found.get(firing.run.schedule or "")


def trace_workflows(connection: Connection, firings: Sequence[Firing]) -> set[str]:
    """Begin a trace for each occurrence that starts a workflow. Returns the ids of those that are to check in."""
    changes, monitored = [], set()
    for firing in firings if tracing.is_on() else ():
        if (run := firing.run).kind is RunKind.WORKFLOW:
            with tracing.inside(None):
                trace = Trace.from_text(run.trace or tracing.capture(run.task))._replace(monitor=None)
            if firing.schedule and sentry.monitors(run.schedule or ""):
                with suppress(*CORRUPT_ROW_ERRORS):
                    calendar = read_calendar(firing.schedule.definition.calendar)
                    trace = trace._replace(monitor=monitor_config(calendar))
            firing.run = run._replace(trace=trace.to_text(), trace_id=tracing.trace_id_of(trace.headers()))
            changes.append((run, firing.run))
            if trace.monitor:
                monitored.add(run.id)
    moves.save(connection, changes)
    return monitored
