"""When a schedule fires: its calendar, narrowed by its policies."""

from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from celery_wheel.base.instants import SECOND_US, optional_us
from celery_wheel.calendars import Calendar, Crontab, Custom, Every, Once
from celery_wheel.calendars.base import MOST_COUNTED
from celery_wheel.schedules.rules.definition import read_calendar
from celery_wheel.schedules.rules.policy import Policy, read_policy

# With missed="all", a schedule catches up this many occurrences at a time, with this pause between.
CATCH_UP_RUNS = 20
CATCH_UP_PAUSE_US = 100_000
# A held occurrence is looked at this often, in case the worker's word that its run has ended goes astray.
HELD_RECHECK_US = SECOND_US


class Progress(NamedTuple):
    """How far a schedule has come. Every occurrence before `due_us` is fired, missed or skipped."""

    due_us: int | None = None
    last_us: int | None = None
    fired: int = 0
    missed: int = 0
    skipped: int = 0


class Previous(NamedTuple):
    """The runs of the last occurrence."""

    unfinished: bool = False
    finished_us: int | None = None


class Occurrence(NamedTuple):
    """One time at which a schedule is due."""

    due_us: int
    fire_us: int  # The due time plus jitter.


class Plan(NamedTuple):
    """The occurrences that fire now, and how the schedule stands after them."""

    occurrences: list[Occurrence]
    progress: Progress
    next_check_us: int | None


@dataclass(frozen=True, slots=True)
class Timetable:
    """A schedule's calendar together with its policy. It decides when the schedule fires."""

    calendar: Calendar
    policy: Policy
    start_us: int | None
    end_us: int | None
    deadline_us: int | None
    # The wait between one run's end and the next one's start, for every(..., after_finish=True).
    rest_us: int | None

    @property
    def watches_previous(self) -> bool:
        return self.policy.overlap != "allow" or self.rest_us is not None

    def begin(self, progress: Progress, now_us: int) -> Progress:
        """Start from now, without repeating an occurrence that was committed already."""
        floor_us = max(progress.last_us or 0, (self.start_us or 0) - 1)
        if isinstance(self.calendar.base, Once):
            # One whose time has just passed is late, not void.
            return self._at(progress, self.calendar.next_after(floor_us, 0))
        anchor_us = now_us
        if isinstance(self.calendar.base, Every) and self.start_us is not None:
            anchor_us = self.start_us
        return self._at(progress, self.calendar.next_after(max(now_us, floor_us), anchor_us))

    def revise(self, old: "Timetable", progress: Progress, now_us: int) -> Progress:
        """Go on after an edit."""
        due_us = progress.due_us
        spent = due_us is None and (progress.missed or progress.skipped)
        if spent and isinstance(self.calendar.base, Once) and old.calendar.base == self.calendar.base:
            return progress
        if due_us is None or old.start_us != self.start_us:
            return self.begin(progress, now_us)
        if old.calendar == self.calendar:
            return self._at(progress, due_us)
        if old.calendar.base == self.calendar.base:
            return self._at(
                progress, self._with_new_exclusions(old.calendar, due_us, progress.last_us, now_us)
            )
        if (
            isinstance(old.calendar.base, Every)
            and isinstance(self.calendar.base, Every)
            and self.start_us is None
        ):
            # The time already waited counts, or a period that differs in each process would never pass.
            began_us = due_us - old.calendar.base.period_us
            return self._at(progress, max(now_us, self.calendar.next_after(began_us, began_us) or 0))
        return self.begin(progress, now_us)

    def follow(self, progress: Progress, last_run_us: int) -> Progress:
        """Go on from a run that another scheduler made."""
        return self.begin(progress._replace(last_us=last_run_us), last_run_us)

    def resume(self, progress: Progress, now_us: int) -> Progress:
        """Go on after a pause. What fell due during it is skipped, and an interval keeps its phase."""
        if progress.due_us is None or progress.due_us > now_us:
            return progress
        last_us, count = self._last_until(progress.due_us, now_us)
        return self._at(progress._replace(skipped=progress.skipped + count), self._after(last_us))

    def rewind(self, progress: Progress, now_us: int) -> Progress:
        """Come back from a future to which a wrong clock has led. Any other progress stays as it is."""
        if isinstance(self.calendar.base, Once):
            return progress
        # An occurrence is committed at most a second ahead.
        if (progress.last_us or 0) > now_us + SECOND_US:
            progress = progress._replace(last_us=now_us)
        fresh = self.begin(progress, now_us)
        if fresh.due_us is None:
            return progress
        return fresh if progress.due_us is None or progress.due_us > fresh.due_us + SECOND_US else progress

    def fire_us(self, name: str, due_us: int) -> int:
        if not self.policy.jitter:
            return due_us
        digest = blake2b(f"{name}\n{due_us}".encode(), digest_size=8).digest()
        return due_us + int.from_bytes(digest, "big") % max(self._spread_us(due_us), 1)

    def next_check_us(self, name: str, progress: Progress) -> int | None:
        return None if progress.due_us is None else self.fire_us(name, progress.due_us)

    def upcoming(self, name: str, progress: Progress, now_us: int, count: int) -> list[int]:
        """List the instants at which it will fire if a node is there to fire it from now on."""
        progress, found = self._catch_up(progress, Previous(), now_us), list[int]()
        while progress.due_us is not None and len(found) < count:
            found.append(self.fire_us(name, progress.due_us))
            progress = self._at(progress._replace(fired=progress.fired + 1), self._after(progress.due_us))
        return found

    def is_over(self, progress: Progress, now_us: int) -> bool:
        if isinstance(self.calendar, Custom):
            # Its next occurrence is unknown until it is asked.
            return progress.due_us is None and not self._allows(now_us, progress.fired)
        return progress.due_us is None

    def plan(self, name: str, progress: Progress, previous: Previous, now_us: int, horizon_us: int) -> Plan:
        """Decide which occurrences fire, up to the horizon, and when to look at the schedule again."""
        if self.rest_us is not None and progress.due_us is not None:
            # A run that has not ended yet cannot end before now.
            ended_us = now_us if previous.unfinished else previous.finished_us or 0
            progress = self._at(progress, max(progress.due_us, ended_us + self.rest_us))
            if previous.unfinished:
                return Plan([], progress, progress.due_us)
        if previous.unfinished and self.policy.overlap in ("skip", "queue"):
            return self._hold(name, progress, now_us, horizon_us)

        due_us, last_us, fired, missed, skipped = self._catch_up(progress, previous, now_us)
        occurrences: list[Occurrence] = []
        next_check_us = None
        while due_us is not None:
            next_check_us = self.fire_us(name, due_us)
            if next_check_us > horizon_us or (occurrences and self.watches_previous):
                break
            if len(occurrences) >= CATCH_UP_RUNS and next_check_us <= now_us:
                next_check_us = horizon_us + CATCH_UP_PAUSE_US
                break
            occurrences.append(Occurrence(due_us, next_check_us))
            last_us, fired, next_check_us = due_us, fired + 1, None
            due_us = self._after(due_us)
            if due_us is not None and not self._allows(due_us, fired):
                due_us = None
        return Plan(occurrences, Progress(due_us, last_us, fired, missed, skipped), next_check_us)

    def _hold(self, name: str, progress: Progress, now_us: int, horizon_us: int) -> Plan:
        next_check_us = self.next_check_us(name, progress)
        if next_check_us is not None and next_check_us <= now_us:
            if self.policy.overlap == "queue":
                return Plan([], progress, horizon_us + HELD_RECHECK_US)
            progress = self.resume(progress, now_us)
            return Plan([], progress, self.next_check_us(name, progress))
        # The previous run may yet end in time. Until then, stand behind the others that are due at that instant.
        return Plan([], progress, None if next_check_us is None else next_check_us + 1)

    def _catch_up(self, progress: Progress, previous: Previous, now_us: int) -> Progress:
        """Count off the overdue occurrences that will not be sent."""
        first_us = due_us = progress.due_us
        if first_us is None or first_us > now_us:
            return progress
        overdue_us = now_us - self._spread_us(first_us)
        dropped = 0
        if self.deadline_us is not None and first_us < overdue_us - self.deadline_us:
            last_us, dropped = self._last_until(first_us, overdue_us - self.deadline_us - 1)
            due_us = self._at(progress, self._after(last_us)).due_us
        if self.policy.missed == "once" and due_us is not None and due_us < overdue_us:
            due_us, count = self._last_until(due_us, overdue_us)
            dropped += count - 1
        if self.policy.overlap == "queue" and (previous.finished_us or 0) > first_us:
            return progress._replace(due_us=due_us, skipped=progress.skipped + dropped)
        return progress._replace(due_us=due_us, missed=progress.missed + dropped)

    def _with_new_exclusions(
        self, old: Calendar, due_us: int, last_us: int | None, now_us: int
    ) -> int | None:
        """Find the next occurrence after only the exclusions have changed.

        Each occurrence fires once: one that has had its turn is not moved ahead to fire again, and one that was
        waiting for a free day keeps that day if its own has passed.
        """
        new, anchor_us = self.calendar, due_us
        floor_us = max(min(now_us, due_us - 1), last_us or 0, (self.start_us or 0) - 1)
        if isinstance(new.base, Every):
            anchor_us += (floor_us - due_us) // new.base.period_us * new.base.period_us

        def has_passed(calendar: Calendar, origin_us: int) -> bool:
            return (calendar.destination(origin_us) or floor_us + 1) <= floor_us

        found_us = new.next_after(floor_us, anchor_us)
        for _ in range(MOST_COUNTED):
            origins = new.origins(found_us) if found_us is not None else []
            if (
                found_us is None
                or not origins
                or not all(has_passed(old, origin_us) for origin_us in origins)
            ):
                break
            found_us = self._after(found_us)
        if new.destination(due_us) == due_us and any(has_passed(new, one) for one in old.origins(due_us)):
            return min(due_us, found_us or due_us)
        return found_us

    def _spread_us(self, due_us: int) -> int:
        """Return the widest jitter of an occurrence. It never reaches the next, so occurrences keep their order."""
        jitter_us = round(self.policy.jitter * SECOND_US)
        next_us = self._after(due_us) if jitter_us else None
        return jitter_us if next_us is None else min(jitter_us, next_us - due_us)

    def _after(self, due_us: int) -> int | None:
        return self.calendar.next_after(due_us, due_us)

    def _last_until(self, first_us: int, until_us: int) -> tuple[int, int]:
        return self.calendar.last_until(first_us, max(first_us, min(until_us, self.end_us or until_us)))

    def _allows(self, due_us: int, fired: int) -> bool:
        limit = self.policy.max_runs
        return (limit is None or fired < limit) and (self.end_us is None or due_us <= self.end_us)

    def _at(self, progress: Progress, due_us: int | None) -> Progress:
        allowed = due_us is not None and self._allows(due_us, progress.fired)
        return Progress(due_us if allowed else None, *progress[1:])


@lru_cache(maxsize=16_384)
def read_timetable(calendar_text: str, policy_text: str, crontab_deadline_s: float | None) -> Timetable:
    calendar, policy = read_calendar(calendar_text), read_policy(policy_text)
    deadline_s = policy.deadline or (crontab_deadline_s if isinstance(calendar.base, Crontab) else None)
    return Timetable(
        calendar,
        policy,
        optional_us(policy.start_at),
        optional_us(policy.end_at),
        round(deadline_s * SECOND_US) if deadline_s else None,
        calendar.period_us if isinstance(calendar, Every) and calendar.after_finish else None,
    )
