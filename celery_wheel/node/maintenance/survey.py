"""Asks the store whether anything needs repair, and calls on whoever repairs it."""

from collections.abc import Callable
from contextlib import suppress

from celery_wheel.base.errors import BrokerError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.rules.workers import MISSES
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.interception import settle_revocations
from celery_wheel.node.maintenance.dead_workers import DeadWorkerReaper
from celery_wheel.node.maintenance.lost_messages import LostMessageFinder
from celery_wheel.node.maintenance.overdue_runs import Announce, OverdueReporter
from celery_wheel.runs.sql import sweeping

# How much later than planned a survey may come before the database counts as having been away.
_LEAST_SLACK_US = 2 * SECOND_US


class Surveyor:
    """Finds what needs repair with one statement, so that an idle node asks no more than that."""

    def __init__(
        self,
        context: Context,
        database: Database,
        interval_s: float,
        announce: Announce,
        is_blocked: Callable[[], bool],
    ) -> None:
        self._overdue, self._is_blocked = OverdueReporter(database, announce), is_blocked
        self._app, self._database = context.app, database
        self._interval_s, self._interval_us = interval_s, round(interval_s * SECOND_US)
        self._reaper = DeadWorkerReaper(context, database, self._interval_us)
        self._finder = LostMessageFinder(context, database, self._interval_us)
        self._steady_since_us = 0
        self._expected_by_us: int | None = None

    def run(self) -> float:
        database, clock, patience_us = self._database, self._database.clock, MISSES * self._interval_us
        expected_by_us, self._expected_by_us = self._expected_by_us, None
        survey = database.execute(lambda sql: sweeping.survey(sql, database, clock.now_us(), patience_us))
        # Silence means death only if the database was there to be told.
        if expected_by_us is None or clock.local_us() > expected_by_us:
            self._steady_since_us = clock.local_us()
        is_steady = clock.local_us() - self._steady_since_us >= patience_us
        has_more = survey.has_due_expectations and self._overdue.report()
        # The dispatcher tells of the broker's failures. During an alarm a roll call would only block too.
        with suppress(BrokerError):
            if (survey.has_silent_workers or survey.has_orphans) and is_steady and not self._is_blocked():
                self._reaper.reap()
            if not self._is_blocked():
                self._finder.search(survey)
        has_more |= survey.has_revocations and settle_revocations(Context.of(self._app), database)
        self._expected_by_us = clock.local_us() + self._interval_us + max(self._interval_us, _LEAST_SLACK_US)
        return 0 if has_more else self._interval_s
