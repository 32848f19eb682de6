"""Releases runs that the store has down to this worker, although the worker knows nothing of them.

A claim can be committed after its connection has broken, or be won just before a lock hides that. If its message then
leaves the worker, every other worker would refuse the run for as long as this one lives.
"""

import time

from celery_wheel.base.process.service import Service
from celery_wheel.db.database import Database
from celery_wheel.runs.sql import claims
from celery_wheel.worker.tracking.tracker import Tracker

_SHORTEST_INTERVAL_S = 1.0
_LONGEST_INTERVAL_S = 60.0


class ClaimChecker(Service):
    """Compares the store's claims with the worker's, soon after one has gone unanswered and then ever more seldom."""

    def __init__(self, tracker: Tracker, database: Database) -> None:
        super().__init__("check of claims")
        self._tracker, self._database = tracker, database
        self._checked_s = time.monotonic()

    def step(self) -> float:
        tracker, database, now_s = self._tracker, self._database, time.monotonic()
        if now_s - self._checked_s >= min(self._checked_s - tracker.unanswered_s, _LONGEST_INTERVAL_S):
            tracker.release_unknown(database.call(claims.held_by, tracker.id))
            self._checked_s = now_s
        return _SHORTEST_INTERVAL_S
