"""Deletes finished runs once they are old, a batch at a time."""

from functools import partial

from sqlalchemy import Connection, select

from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.database import Database
from celery_wheel.runs.incidents import log
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import keys, sweeping
from celery_wheel.schedules import history
from celery_wheel.settings import Settings
from celery_wheel.workflows.rules.progress import WORKFLOW_STATES
from celery_wheel.workflows.sql import workflow_runs

_EVERY_S = 120.0
# The least time for which a part's id, and a run that a late copy could still claim, are kept.
_SAFE_S = 30 * 86_400


class HistoryPruner:
    """Keeps each finished run for as long as the settings say for its state."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._has_workflows = bool(settings.url)
        self._every_s = min(_EVERY_S, max(settings.history, 1))
        self._kept_s: dict[tuple[RunState, ...], float] = {
            ("succeeded",): settings.history,
            ("cancelled",): settings.history,
            ("failed", "lost", "missed"): settings.failure_history,
            # Without wheel_url nothing is claimed, and this is how every run ends.
            ("untracked",): max(settings.history, _SAFE_S if settings.url else 0),
        }

    def run(self) -> float:
        database, began_us = self._database, self._database.clock.local_us()
        now_us = database.clock.now_us()
        has_more = False
        for states, kept_s in self._kept_s.items():
            before_us = now_us - round(kept_s * SECOND_US)
            if old := database.call(sweeping.old_runs, states=states, before_us=before_us):
                database.transact(partial(self._prune, ids=old, before_us=before_us))
                has_more |= len(old) == sweeping.PRUNED_AT_ONCE
            if self._has_workflows and (ends := [state for state in states if state in WORKFLOW_STATES]):
                has_more |= database.call_in_transaction(
                    workflow_runs.prune, states=ends, before_us=before_us
                )
        has_more |= database.execute(partial(self._prune_remnants, now_us=now_us))
        has_more |= database.call_in_transaction(keys.prune, now_us)
        # Resting as long as it worked leaves the database to firing.
        return (database.clock.local_us() - began_us) / SECOND_US if has_more else self._every_s

    def _prune(self, connection: Connection, ids: list[str], before_us: int) -> None:
        history.keep(connection, self._database, ids)
        sweeping.prune(connection, self._database, ids, before_us)

    def _prune_remnants(self, connection: Connection, now_us: int) -> bool:
        """Prune a batch of incidents and of the ids of pruned parts. One statement shows that there are none."""
        database, parts_us = self._database, now_us - _SAFE_S * SECOND_US
        old = (sweeping.old_pruned_parts(database, parts_us), log.old(database, now_us))
        has_parts, has_incidents = connection.execute(select(*(query.exists() for query in old))).one()
        has_more = bool(has_parts) and sweeping.forget_pruned_parts(connection, database, parts_us)
        return (bool(has_incidents) and log.prune(connection, database, now_us)) or has_more
