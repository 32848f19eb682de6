"""Finds the runs that have broken their `start_within` or `finish_within`. It changes nothing about them."""

import logging
from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection

from celery_wheel import signals
from celery_wheel.base.errors import StoreError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.database import Database
from celery_wheel.runs.incidents import expectations, log
from celery_wheel.runs.rules.incidents import Expectation, Within, is_overdue, of_run
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import rows

logger = logging.getLogger(__name__)

# Takes a task's name and what sends a signal about it, and calls that on another thread.
Announce = Callable[[str, Callable[[], object]], None]

# A signal that has not been sent this long after it was last taken up is sent by whichever node looks next.
_SIGNAL_WITHIN_US = 30 * SECOND_US


class OverdueReporter:
    """Records each overdue run once, and keeps its expectation in the store until the signal has been sent."""

    def __init__(self, database: Database, announce: Announce) -> None:
        self._database, self._announce = database, announce
        # The signals that wait on another thread, perhaps behind a slow receiver.
        self._unsent: set[tuple[str, Within]] = set()

    def report(self) -> bool:
        """Judge one batch of the expectations whose time has passed. Returns whether there may be more."""
        unsent = set(self._unsent)
        overdue, judged = self._database.transact(self._judge)
        for expected, run in overdue.items():
            if (key := (run.id, expected.keyword)) not in unsent:
                self._unsent.add(key)
                self._announce(run.task, partial(self._send, Run.from_row(run), expected))
        return judged == expectations.AT_ONCE

    def _judge(self, connection: Connection) -> tuple[dict[Expectation, RunRecord], int]:
        database, now_us = self._database, self._database.clock.now_us()
        due = expectations.lock_due(connection, database, now_us)
        found = rows.read(connection, database, {one.run for one in due})
        overdue = {
            one: run for one in due if (run := found.get(one.run)) and (one.is_broken or is_overdue(run, one))
        }
        new = [
            of_run(run, "overdue", now_us, one.keyword) for one, run in overdue.items() if not one.is_broken
        ]
        log.add(connection, database, new)
        expectations.keep_as_broken(connection, database, list(overdue), now_us + _SIGNAL_WITHIN_US)
        expectations.remove(connection, database, [one for one in due if one not in overdue])
        return overdue, len(due)

    def _send(self, run: Run, expected: Expectation) -> None:
        keyword = expected.keyword
        try:
            logger.warning("Run %s of %s is overdue by its %s.", run.id, run.schedule or run.task, keyword)
            signals.run_overdue.send(sender=run.task, run=run, limit=keyword)
            self._database.call(expectations.remove, [expected._replace(is_broken=True)])
        except StoreError as error:
            logger.warning("The signal that run %s is overdue may be sent again. %s", run.id, error)
        finally:
            self._unsent.discard((run.id, keyword))
