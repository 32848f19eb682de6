"""Deletes finished runs once they are old, a batch at a time."""

from functools import partial

from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import keys, sweeping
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
            if old := database.execute(
                partial(sweeping.old_runs, database=database, states=states, before_us=before_us)
            ):
                database.transact(partial(sweeping.prune, database=database, ids=old, before_us=before_us))
                has_more |= len(old) == sweeping.PRUNED_AT_ONCE
            if self._has_workflows and (ends := [state for state in states if state in WORKFLOW_STATES]):
                has_more |= database.transact(
                    partial(workflow_runs.prune, database=database, states=ends, before_us=before_us)
                )
        has_more |= database.execute(
            lambda connection: sweeping.forget_pruned_parts(
                connection, database, now_us - _SAFE_S * SECOND_US
            )
        )
        has_more |= database.transact(lambda connection: keys.prune(connection, database, now_us))
        # Resting as long as it worked leaves the database to firing.
        return (database.clock.local_us() - began_us) / SECOND_US if has_more else self._every_s
