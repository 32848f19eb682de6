"""Finds the runs that have broken their `start_within` or `finish_within`. It changes nothing about them."""

import logging
from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection

from celery_wheel import signals
from celery_wheel.db.database import Database
from celery_wheel.runs.incidents import expectations, log
from celery_wheel.runs.rules.incidents import Within, is_overdue, of_run
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import rows

logger = logging.getLogger(__name__)

# Takes a task's name and what sends a signal about it, and calls that on another thread.
Announce = Callable[[str, Callable[[], object]], None]


def report_overdue_runs(database: Database, announce: Announce) -> bool:
    """Judge one batch of the expectations whose time has passed. Returns whether there may be more."""
    now_us = database.clock.now_us()

    def judge(connection: Connection) -> tuple[list[tuple[RunRecord, Within]], int]:
        due = expectations.take_due(connection, database, now_us)
        found = rows.read(connection, database, {one.run for one in due})
        overdue = [(run, one.keyword) for one in due if (run := found.get(one.run)) and is_overdue(run, one)]
        log.add(connection, database, [of_run(run, "overdue", now_us, keyword) for run, keyword in overdue])
        return overdue, len(due)

    overdue, judged = database.transact(judge)
    for run, keyword in overdue:
        announce(run.task, partial(_send, Run.from_row(run), keyword))
    return judged == expectations.AT_ONCE


def _send(run: Run, keyword: Within) -> None:
    logger.warning("Run %s of %s is overdue by its %s.", run.id, run.schedule or run.task, keyword)
    signals.run_overdue.send(sender=run.task, run=run, limit=keyword)
