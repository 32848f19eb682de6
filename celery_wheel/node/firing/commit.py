"""The fenced transaction that decides what is sent. Only what it has won is ever published."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter

from sqlalchemy import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.text import describe_error
from celery_wheel.calendars import Crontab
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK
from celery_wheel.node.beat.entries import LACKING, Entries
from celery_wheel.node.firing.firing import Firing
from celery_wheel.node.firing.recorder import Missed, SendRecorder
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import GRACE_US
from celery_wheel.runs.sql import firing, rows
from celery_wheel.runs.sql.firing import Advance
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules import turns
from celery_wheel.schedules.rules.occurrences import runs_of
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import CORRUPT_ROW_ERRORS, ScheduleState, StoredSchedule
from celery_wheel.schedules.rules.timetable import Previous, Timetable, read_timetable
from celery_wheel.workflows.sql import lifecycle

_FLAGGED_RECHECK_US = 2 * SECOND_US


@dataclass(frozen=True)
class Terms:
    """What every commit on one database works with."""

    database: Database
    ledger: SendRecorder
    entries: Entries
    store_id: str
    crontab_deadline_s: float | None


@dataclass
class Commit:
    """One try at the transaction. Its results count only once that has committed."""

    connection: Connection
    terms: Terms
    now_us: int
    horizon_us: int
    firings: list[Firing] = field(default_factory=list)
    # Firings that this node has in hand already, and now has more time to send.
    extended: list[Firing] = field(default_factory=list)
    missed: list[Missed] = field(default_factory=list)
    skipped: int = 0
    # How many of the candidates are no longer due.
    settled: int = 0

    @property
    def stale_us(self) -> int:
        return self.horizon_us + GRACE_US

    def take_schedules(self, names: Sequence[str]) -> None:
        connection, database = self.connection, self.terms.database
        advances, readable = [], []
        for stored in schedules.lock_due(connection, database, names, self.horizon_us):
            definition = stored.definition
            try:
                timetable = read_timetable(
                    definition.calendar, definition.policy, self.terms.crontab_deadline_s
                )
            except CORRUPT_ROW_ERRORS:
                advances.append(self._flagged(stored, stored.spoilage()))
                continue
            if definition.needs_code and self.terms.entries.local(definition.name) is None:
                advances.append(self._flagged(stored, LACKING))
            else:
                readable.append((stored, timetable))

        watching = [stored.definition.name for stored, timetable in readable if timetable.watches_previous]
        previous, unfinished = turns.previous_runs(connection, database, watching, self.now_us)
        replaced, replacements = list[str](), list[RunRecord]()
        for stored, timetable in readable:
            # With shards, a few schedules can make a great many runs. The rest wait for the next transaction.
            if (before := len(self.firings)) >= 2 * CHUNK:
                self.settled += 1
                continue
            name = stored.definition.name
            try:
                advances.append(self._advance(stored, timetable, previous.get(name, Previous())))
            except CORRUPT_ROW_ERRORS as error:
                advances.append(self._flagged(stored, f"Its row cannot be used. {describe_error(error)}"))
            if timetable.policy.overlap == "replace" and len(self.firings) > before:
                replaced += unfinished.get(name, ())
                replacements += (one.run for one in self.firings[before:])

        why = "A later occurrence replaced it."
        lifecycle.end_runs(connection, database, replaced, "cancelled", self.now_us, why)
        if held := turns.hold_replacements(connection, database, replacements, self.now_us):
            self.firings = [one for one in self.firings if one.run.id not in held]
        firing.advance(connection, database, advances)
        new = sorted(self._runs_to_store())
        rows.insert(connection, database, new, self.now_us, state="sending", next_check_us=self.stale_us)
        self._launch_workflows()
        self.settled += sum(
            one.next_check_us is None or one.next_check_us > self.horizon_us for one in advances
        )

    def take_runs(self, ids: Sequence[str]) -> None:
        """Delays and retries that have fallen due, and runs that were committed but never recorded as sent."""
        connection, database, ledger = self.connection, self.terms.database, self.terms.ledger
        expired, ready = [], []
        due = firing.lock_due_runs(connection, database, ids, self.horizon_us)
        for run in sorted(due, key=attrgetter("next_check_us")):
            if (in_hand := ledger.find(run)) and run.state == "sending":
                self.extended.append(in_hand)
            elif in_hand:
                # Its refusal is recorded, but the ledger has yet to let go of it.
                continue
            elif self._is_past_deadline(run):
                expired.append(run)
            else:
                ready.append(run)
        for run in turns.admit(connection, database, ready, self.now_us):
            self.firings.append(Firing(run, run.next_check_us or 0, self.stale_us, ledger))
        taken = [one.run.id for one in (*self.firings, *self.extended)]
        firing.commit(connection, database, taken, self.stale_us)
        self._launch_workflows()
        why = "Its deadline passed before it could be sent."
        lifecycle.end_runs(
            self.connection, self.terms.database, [run.id for run in expired], "missed", self.now_us, why
        )
        self.missed += [Missed(run.task, run.schedule or run.id, run.due_us, 1) for run in expired]
        self.settled = len(taken) + len(expired)

    def _launch_workflows(self) -> None:
        """Start the workflow runs of the firings that stand for one, which leaves them nothing to send."""
        due = [(one.run, one.fire_us) for one in self.firings]
        if started := lifecycle.launch(self.connection, self.terms.database, due, self.now_us):
            self.firings = [one for one in self.firings if one.run.id not in started]

    def _advance(self, stored: StoredSchedule, timetable: Timetable, previous: Previous) -> Advance:
        definition, before = stored.definition, stored.progress
        occurrences, after, next_check_us = timetable.plan(
            definition.name, before, previous, self.now_us, self.horizon_us
        )
        for number, (due_us, fire_us) in enumerate(occurrences):
            if number:
                # An override of `apply_entry` sees each occurrence of a catch-up follow the one before.
                last_us, fired = occurrences[number - 1].due_us, before.fired + number
                stored = stored._replace(progress=before._replace(last_us=last_us, fired=fired))
            for run in runs_of(definition, due_us, self.terms.store_id):
                self.firings.append(Firing(run, fire_us, self.stale_us, self.terms.ledger, stored))
        if after.missed > before.missed:
            self.missed.append(
                Missed(definition.task, definition.name, before.due_us or 0, after.missed - before.missed)
            )
        self.skipped += after.skipped - before.skipped
        state: ScheduleState = "finished" if timetable.is_over(after, self.now_us) else "active"
        return Advance(definition.name, before, after, state, next_check_us)

    def _runs_to_store(self) -> list[RunRecord]:
        """A run that has to be sent again is judged by its own policy, so a crontab's deadline is put there."""
        new, deadline_s = [one.run for one in self.firings], self.terms.crontab_deadline_s
        for index, one in enumerate(self.firings if deadline_s else ()):
            if one.schedule and isinstance(one.schedule.timetable.calendar.base, Crontab):
                new[index] = one.run._replace(policy=_with_deadline(one.run.policy, deadline_s))
        return new

    def _flagged(self, stored: StoredSchedule, error: str | None) -> Advance:
        return Advance(
            stored.definition.name,
            stored.progress,
            stored.progress,
            "flagged",
            self.horizon_us + _FLAGGED_RECHECK_US,
            error,
        )

    def _is_past_deadline(self, run: RunRecord) -> bool:
        if run.schedule is None or run.attempt > 0:
            return False
        try:
            policy = read_policy(run.policy)
        except CORRUPT_ROW_ERRORS:
            return False  # Building it will say what is wrong.
        return (
            policy.deadline is not None
            and self.now_us - run.due_us > (policy.deadline + policy.jitter) * SECOND_US
        )


@lru_cache(maxsize=1024)
def _with_deadline(text: str, default_s: float) -> str:
    policy = read_policy(text)
    return text if policy.deadline else policy.model_copy(update={"deadline": default_s}).to_text()
