"""The fenced transaction that decides what is sent. Only what it has won is ever published."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from sqlalchemy import Connection

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.text import describe_error
from celery_wheel.db.queries import CHUNK
from celery_wheel.holds.checking import NO_HOLDS, HoldCheck
from celery_wheel.node.beat.entries import LACKING
from celery_wheel.node.firing import traces
from celery_wheel.node.firing.advancing import ScheduleUpdate, advance_schedules
from celery_wheel.node.firing.firing import Firing
from celery_wheel.node.firing.planning import CommitContext, insert_runs, plan_schedule
from celery_wheel.node.firing.recorder import Missed
from celery_wheel.runs.incidents import log
from celery_wheel.runs.rules import incidents
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import GRACE_US
from celery_wheel.runs.sql import firing
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules import turns
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.schedules.rules.timetable import Previous, Timetable
from celery_wheel.workflows.sql import lifecycle

_FLAGGED_RECHECK_US = 2 * SECOND_US
# A schedule whose code is so slow that its firings queue up is looked at again after this long, and then goes by
# its `missed` policy. Its triggers and backfills are put off only once many are queuing.
_SLOW_RECHECK_US = SECOND_US // 4
_MOST_HELD_UP, _SLOW_RUNS_RECHECK_US = 100, 60 * SECOND_US


@dataclass
class Commit:
    """One try at the transaction. Its results count only once that has committed."""

    connection: Connection
    context: CommitContext
    now_us: int
    horizon_us: int
    # For each entry whose code is slow, how many of its firings are waiting for that.
    held_up: Mapping[Hashable, int] = field(default_factory=dict)
    holds: HoldCheck = NO_HOLDS
    firings: list[Firing] = field(default_factory=list)
    # Firings that this node has in hand already, and now has more time to send.
    extended: list[Firing] = field(default_factory=list)
    missed: list[Missed] = field(default_factory=list)
    # Runs that have ended here, such as one that was replaced, or a step whose signal never came.
    ended: list[Ended] = field(default_factory=list)
    skipped: int = 0
    # How many of the candidates are no longer due.
    settled: int = 0

    @property
    def stale_us(self) -> int:
        return self.horizon_us + GRACE_US

    def take_schedules(self, names: Sequence[str]) -> None:
        """Move on those of these schedules that are due, and store their runs."""
        connection, database = self.connection, self.context.database
        updates, ready = self._lock_schedules(names)
        watching = [stored.name for stored, timetable in ready if timetable.watches_previous]
        previous, unfinished = turns.previous_runs(connection, database, watching, self.now_us)
        replaced, replacements = list[str](), list[RunRecord]()
        for stored, timetable in ready:
            # With shards, a few schedules can make a great many runs. The rest wait for the next transaction.
            if (before := len(self.firings)) >= 2 * CHUNK:
                self.settled += 1
                continue
            name = stored.name
            updates.append(self._fire(stored, timetable, previous.get(name, Previous())))
            if timetable.policy.overlap == "replace" and len(self.firings) > before:
                replaced += unfinished.get(name, ())
                replacements += (one.run for one in self.firings[before:])

        why = "A later occurrence replaced it."
        self.ended += lifecycle.end_runs(connection, database, replaced, "cancelled", self.now_us, why)
        if held := turns.hold_replacements(connection, database, replacements, self.now_us):
            self.firings = [one for one in self.firings if one.run.id not in held]
        advance_schedules(connection, database, updates)
        insert_runs(connection, self.context, self.firings, self.now_us, self.stale_us)
        missed = [
            incidents.of_missed(one.schedule, one.task, one.due_us, one.number, self.now_us)
            for one in self.missed
        ]
        log.add(connection, database, incidents.condensed(missed))
        self._launch_workflows()
        self.settled += sum(
            one.next_check_us is None or one.next_check_us > self.horizon_us for one in updates
        )

    def take_runs(self, ids: Sequence[str]) -> None:
        """Take delays and retries that have fallen due, and runs that were committed but never recorded as sent."""
        connection, database, recorder = self.connection, self.context.database, self.context.recorder
        expired, put_off, ready = [], [], []
        held = defaultdict[int, list[str]](list)
        due = firing.lock_due_runs(connection, database, ids, self.horizon_us)
        for run in sorted(due, key=attrgetter("next_check_us")):
            if (in_hand := recorder.find(run)) and run.state == "sending":
                self.extended.append(in_hand)
            elif in_hand:
                # Its refusal is recorded, but the recorder has yet to let go of it.
                continue
            elif self._is_past_deadline(run):
                expired.append(run)
            elif hold := self.holds.on_run(run, self.now_us):
                # A release sends a run at once or at `due_us`, so a retry first waits out its own time.
                if run.state == "sending" or (run.next_check_us or 0) <= max(self.now_us, run.due_us):
                    held[hold.mark_us].append(run.id)
            elif run.state == "waiting" and self.held_up.get(run.schedule, 0) >= _MOST_HELD_UP:
                put_off.append(run.id)
            else:
                ready.append(run)
        for run in turns.admit(connection, database, ready, self.now_us):
            self.firings.append(Firing(run, run.next_check_us or 0, self.stale_us, recorder))
        traces.add_schedules(connection, database, self.firings)
        taken = [one.run.id for one in (*self.firings, *self.extended)]
        firing.commit(connection, database, taken, self.stale_us)
        firing.put_off(connection, database, put_off, self.now_us + _SLOW_RUNS_RECHECK_US)
        for mark_us, its in held.items():
            firing.put_off(connection, database, its, mark_us)
        self._launch_workflows()
        why = "Its deadline passed before it could be sent."
        lifecycle.end_runs(connection, database, [run.id for run in expired], "missed", self.now_us, why)
        self.missed += [Missed(run.task, run.schedule or run.id, run.due_us, 1) for run in expired]
        self.settled = len(taken) + len(expired) + len(put_off) + sum(map(len, held.values()))

    def _lock_schedules(
        self, names: Sequence[str]
    ) -> tuple[list[ScheduleUpdate], list[tuple[StoredSchedule, Timetable]]]:
        """Return what to write for the due schedules that cannot fire now, and those that can."""
        waiting, ready = [], []
        for stored in schedules.lock_due(self.connection, self.context.database, names, self.horizon_us):
            try:
                timetable = self.context.timetable_of(stored)
            except CORRUPT_ROW_ERRORS:
                waiting.append(self._left_waiting(stored, stored.corruption()))
                continue
            if hold := self.holds.on_schedule(stored, self.now_us):
                waiting.append(self._left_waiting(stored, stored.error)._replace(next_check_us=hold.mark_us))
            elif self.context.lacks_code_of(stored):
                waiting.append(self._left_waiting(stored, LACKING))
            elif stored.name in self.held_up:
                waiting.append(self._left_waiting(stored, stored.error, _SLOW_RECHECK_US))
            else:
                ready.append((stored, timetable))
        return waiting, ready

    def _fire(self, stored: StoredSchedule, timetable: Timetable, previous: Previous) -> ScheduleUpdate:
        try:
            update, firings = plan_schedule(
                self.context, stored, timetable, previous, self.now_us, self.horizon_us, self.stale_us
            )
        except CORRUPT_ROW_ERRORS as error:
            return self._left_waiting(stored, f"Its row cannot be used. {describe_error(error)}")
        before, after = update.before, update.after
        self.firings += firings
        self.skipped += after.skipped - before.skipped
        if missed := after.missed - before.missed:
            self.missed.append(Missed(stored.definition.task, update.name, before.due_us or 0, missed))
        return update

    def _left_waiting(
        self, stored: StoredSchedule, error: str | None, wait_us: int = _FLAGGED_RECHECK_US
    ) -> ScheduleUpdate:
        name, progress, again_us = stored.name, stored.progress, self.horizon_us + wait_us
        return ScheduleUpdate(name, progress, progress, "flagged" if error else "active", again_us, error)

    def _launch_workflows(self) -> None:
        """Carry out the firings that start a workflow run or end one's wait, which leaves them nothing to send."""
        monitored = traces.trace_workflows(self.connection, self.firings)
        due = [(one.run, one.fire_us) for one in self.firings]
        launched = lifecycle.launch(self.connection, self.context.database, due, self.now_us)
        self.ended += launched.ended
        if launched.ids:
            done = launched.ids - monitored
            self.firings = [one for one in self.firings if one.run.id not in done]
            for one in self.firings:
                one.only_checks_in = one.run.id in launched.ids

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
