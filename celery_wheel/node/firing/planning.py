"""Turns a due schedule into firings and rows, in the same way for an ordinary commit and for a burst."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.calendars import Crontab
from celery_wheel.db.database import Database
from celery_wheel.node.beat.entries import Entries
from celery_wheel.node.firing.advancing import ScheduleUpdate
from celery_wheel.node.firing.firing import Firing
from celery_wheel.node.firing.recorder import SendRecorder
from celery_wheel.runs.sql import rows
from celery_wheel.schedules.rules.occurrences import runs_of
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import ScheduleState, StoredSchedule
from celery_wheel.schedules.rules.timetable import Previous, Timetable, read_timetable

# A commit takes all that is due this soon after the first, so that a steady stream is committed in batches.
BATCH_US = 50_000
# How long before its time a run is committed, and can no longer be withdrawn. With the batch, never over a second.
LEAST_LEAD_US, MOST_LEAD_US = 100_000, SECOND_US - BATCH_US


@dataclass(frozen=True)
class CommitContext:
    """What every commit on one database works with."""

    database: Database
    recorder: SendRecorder
    entries: Entries
    store_id: str
    crontab_deadline_s: float | None

    def timetable_of(self, stored: StoredSchedule) -> Timetable:
        return read_timetable(stored.definition.calendar, stored.definition.policy, self.crontab_deadline_s)

    def lacks_code_of(self, stored: StoredSchedule) -> bool:
        return stored.definition.needs_code and self.entries.local(stored.name) is None


class PlannedSchedule(NamedTuple):
    """How a schedule moves on, and what it fires on the way."""

    update: ScheduleUpdate
    firings: list[Firing]


def plan_schedule(
    context: CommitContext,
    stored: StoredSchedule,
    timetable: Timetable,
    previous: Previous,
    now_us: int,
    horizon_us: int,
    stale_us: int,
) -> PlannedSchedule:
    """Plan the occurrences up to the horizon. Nothing is written."""
    definition, before, firings = stored.definition, stored.progress, []
    occurrences, after, next_check_us = timetable.plan(definition.name, before, previous, now_us, horizon_us)
    for number, (due_us, fire_us) in enumerate(occurrences):
        if number:
            # An override of `apply_entry` sees each occurrence of a catch-up follow the one before.
            last_us, fired = occurrences[number - 1].due_us, before.fired + number
            stored = stored._replace(progress=before._replace(last_us=last_us, fired=fired))
        for run in runs_of(stored, due_us, context.store_id):
            firings.append(Firing(run, fire_us, stale_us, context.recorder, stored))
    state: ScheduleState = "finished" if timetable.is_over(after, now_us) else "active"
    return PlannedSchedule(ScheduleUpdate(definition.name, before, after, state, next_check_us), firings)


def insert_runs(
    connection: Connection,
    context: CommitContext,
    firings: Sequence[Firing],
    now_us: int,
    stale_us: int,
    strict: bool = False,
) -> None:
    """Store the runs of new firings as sending."""
    new, deadline_s = [one.run for one in firings], context.crontab_deadline_s
    # A run that has to be sent again is judged by its own policy, so a crontab's deadline is put there.
    for index, one in enumerate(firings if deadline_s else ()):
        if one.schedule and isinstance(one.schedule.timetable.calendar.base, Crontab):
            new[index] = one.run._replace(policy=_with_deadline(one.run.policy, deadline_s))
    rows.insert(
        connection,
        context.database,
        sorted(new),
        now_us,
        strict=strict,
        state="sending",
        next_check_us=stale_us,
    )


@lru_cache(maxsize=1024)
def _with_deadline(text: str, default_s: float) -> str:
    policy = read_policy(text)
    return text if policy.deadline else policy.model_copy(update={"deadline": default_s}).to_text()
