"""One page of a burst's schedules, planned ahead of time."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.holds.checking import HoldCheck
from celery_wheel.node.firing.advancing import advance_schedules
from celery_wheel.node.firing.bursts import sql
from celery_wheel.node.firing.bursts.sql import Crowd
from celery_wheel.node.firing.firing import Firing
from celery_wheel.node.firing.planning import CommitContext, PlannedSchedule, insert_runs, plan_schedule
from celery_wheel.runs.rules.record import workflow_of
from celery_wheel.schedules import turns
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.schedules.rules.timetable import Previous

_MOST_SHARDS = 200


class Batch:
    """What a commit at the due time would make of some schedules, if nothing happens to them before then."""

    def __init__(
        self,
        context: CommitContext,
        crowd: Crowd,
        page: Sequence[StoredSchedule],
        checksum: int,
        stale_us: int,
        holds: HoldCheck,
    ) -> None:
        self._context, self._crowd, self._stale_us = context, crowd, stale_us
        self._checksum = checksum
        self._changed_us = {stored.name: stored.changed_us for stored in page}
        self._planned: dict[str, PlannedSchedule] = {}
        # Those that fire only if their last run has ended.
        self._exclusive: list[str] = []
        # The holds that are known to cover none of what is planned. The committer puts held schedules aside.
        self._cleared = holds.holds
        for stored in (one for one in page if not holds.on_schedule(one, crowd.at_us)):
            # The committer reports a corrupt row, when it finds that still due.
            with suppress(*CORRUPT_ROW_ERRORS):
                self._plan(stored)
        self.firings = self._firings()

    def insert(self, connection: Connection) -> None:
        """Insert the runs. They count only if `confirm` follows in the same transaction."""
        now_us = self._context.database.clock.now_us()
        insert_runs(connection, self._context, self.firings, now_us, self._stale_us, strict=True)

    def confirm(self, connection: Connection, holds: HoldCheck) -> list[Firing]:
        """Move on the schedules whose plan still holds, take back the runs of the others, and return what is won."""
        database = self._context.database
        outdated = sql.lock_unchanged(connection, database, self._crowd, self._changed_us, self._checksum)
        outdated |= self.newly_held(holds)
        if exclusive := [name for name in self._exclusive if name not in outdated]:
            own = {firing.run.id for firing in self.firings}
            previous, _ = turns.previous_runs(connection, database, exclusive, database.clock.now_us(), own)
            outdated.update(name for name, last in previous.items() if last.unfinished)
        if dropped := [self._planned.pop(name) for name in outdated if name in self._planned]:
            sql.remove_runs(connection, [firing.run.id for planned in dropped for firing in planned.firings])
            self.firings = self._firings()
        advance_schedules(connection, database, [planned.update for planned in self._planned.values()])
        return self.firings

    def newly_held(self, holds: HoldCheck) -> set[str]:
        """Name the planned schedules that are covered by a hold which this batch has not been shown before."""
        new, self._cleared = holds.without(self._cleared), holds.holds
        runs = (one.run for one in self.firings) if new else ()
        return {run.schedule or "" for run in runs if new.on_run(run, self._crowd.at_us)}

    def _plan(self, stored: StoredSchedule) -> None:
        context, at_us, definition = self._context, self._crowd.at_us, stored.definition
        timetable = context.timetable_of(stored)
        if (
            workflow_of(definition.task)
            or timetable.rest_us is not None
            or (timetable.policy.shards or 1) > _MOST_SHARDS
            or context.lacks_code_of(stored)
        ):
            return
        planned = plan_schedule(context, stored, timetable, Previous(), at_us, at_us, self._stale_us)
        before, after = planned.update.before, planned.update.after
        is_on_time = planned.firings and planned.firings[0].fire_us == at_us
        if is_on_time and (after.missed, after.skipped) == (before.missed, before.skipped):
            self._planned[definition.name] = planned
            if timetable.watches_previous:
                self._exclusive.append(definition.name)

    def _firings(self) -> list[Firing]:
        return [firing for planned in self._planned.values() for firing in planned.firings]
