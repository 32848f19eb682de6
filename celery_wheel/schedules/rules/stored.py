"""A stored schedule, and what each change makes of it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.base.text import clip, describe_error
from celery_wheel.calendars.exclusions.periods import Period
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.policy import read_run_policy
from celery_wheel.schedules.rules.definition import Definition
from celery_wheel.schedules.rules.timetable import Progress, Timetable, read_timetable

ScheduleState = Literal["active", "paused", "flagged", "finished", "retired"]
SCHEDULE_STATES: tuple[ScheduleState, ...] = get_args(ScheduleState)
# In the note of a schedule that has paused itself, this comes before the error.
LAST_ERROR = "The last error: "


class Draft(NamedTuple):
    """A definition on its way into the store."""

    definition: Definition
    group: str | None = None
    # None leaves an operator's pause, or its absence, as it is.
    paused: bool | None = None
    # What another scheduler has done already.
    last_run_us: int | None = None
    run_count: int = 0

    @property
    def name(self) -> str:
        return self.definition.name

    def in_group(self, group: str | None) -> "Draft":
        return self._replace(group=group)


class StoredSchedule(NamedTuple):
    """A row of the schedules table. Each change returns a new one, or this very object if nothing changes."""

    definition: Definition
    progress: Progress
    group: str | None
    created_us: int
    changed_us: int
    note: str | None = None
    retired_us: int | None = None
    error: str | None = None
    failures: int = 0

    @classmethod
    def create(cls, draft: Draft, now_us: int) -> "StoredSchedule":
        timetable, progress = _timetable_of(draft.definition), Progress(fired=draft.run_count)
        if draft.last_run_us is None:
            progress = timetable.begin(progress, now_us)
        else:
            progress = timetable.follow(progress, min(draft.last_run_us, now_us))
        return cls(draft.definition, progress, draft.group, now_us, now_us, "" if draft.paused else None)

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def timetable(self) -> Timetable:
        return _timetable_of(self.definition)

    @property
    def is_paused(self) -> bool:
        return self.note is not None

    def corruption(self) -> str | None:
        """Say why its stored definition cannot be read, or return None if it can."""
        try:
            _timetable_of(self.definition)
            Call.from_text(self.definition.call)
        except CORRUPT_ROW_ERRORS as error:
            return clip(f"Its stored definition cannot be read, so define it again. {describe_error(error)}")
        return None

    def state_and_next_check(self, now_us: int) -> tuple[ScheduleState, int | None]:
        """Return its state, and when its owner must next look at it."""
        if self.retired_us is not None:
            return "retired", None
        if self.is_paused:
            return "paused", None
        try:
            timetable = self.timetable
        except CORRUPT_ROW_ERRORS:
            return "flagged", now_us
        state: ScheduleState = "finished" if timetable.is_over(self.progress, now_us) else "active"
        return "flagged" if self.error else state, timetable.next_check_us(
            self.definition.name, self.progress
        )

    def edit(self, draft: Draft, now_us: int) -> "StoredSchedule":
        """Give it a draft's definition and group, and pause or resume it if the draft says so."""
        edited = self
        if (self.definition, self.group, self.retired_us) != (draft.definition, draft.group, None):
            timetable = _timetable_of(draft.definition)
            try:
                progress = timetable.revise(self.timetable, self.progress, now_us)
            except CORRUPT_ROW_ERRORS:
                progress = timetable.begin(self.progress, now_us)
            edited = StoredSchedule(
                draft.definition, progress, draft.group, self.created_us, now_us, self.note
            )
        if draft.paused is None or draft.paused == self.is_paused:
            return edited
        return edited.pause("", now_us) if draft.paused else edited.resume(now_us)

    def with_blackouts(self, periods: Mapping[str, tuple[Period, ...]], now_us: int) -> "StoredSchedule":
        """Follow an edit of blackouts. Returns this very object if nothing changes."""
        if (definition := self.definition.with_blackouts(periods)) == self.definition:
            return self
        progress = _timetable_of(definition).revise(self.timetable, self.progress, now_us)
        return self._replace(definition=definition, progress=progress, error=None, changed_us=now_us)

    def follow(self, last_run_us: int, now_us: int) -> "StoredSchedule":
        """Take note of a run by another scheduler, unless this one has fired since."""
        last_run_us = min(last_run_us, now_us)
        if last_run_us <= (self.progress.last_us or 0):
            return self
        return self._replace(progress=self.timetable.follow(self.progress, last_run_us), changed_us=now_us)

    def pause(self, note: str, now_us: int) -> "StoredSchedule":
        keeps_its_note = self.is_paused and note in ("", self.note)
        return self if keeps_its_note else self._replace(note=note, changed_us=now_us)

    def resume(self, now_us: int) -> "StoredSchedule":
        if not self.is_paused:
            return self
        try:
            progress = self.timetable.resume(self.progress, now_us)
        except CORRUPT_ROW_ERRORS:
            progress = self.progress
        return self._replace(progress=progress, note=None, failures=0, changed_us=now_us)

    def count_success(self) -> "StoredSchedule":
        """Take note that a run has succeeded, which ends a row of failures."""
        return self._replace(failures=0) if self.failures else self

    def count_failure(self, error: str | None, now_us: int) -> "StoredSchedule":
        """Take note that a run has failed, and pause if that reaches `pause_after_failures`."""
        failed = self._replace(failures=self.failures + 1)
        try:
            limit = read_run_policy(self.definition.policy).pause_after_failures
        except CORRUPT_ROW_ERRORS:
            return failed
        if limit is None or failed.failures < limit or self.is_paused:
            return failed
        return failed.pause(clip(f"It failed {failed.failures} times in a row. {LAST_ERROR}{error}"), now_us)

    def rewind(self, now_us: int) -> "StoredSchedule":
        """Come back from a future to which a wrong clock has led."""
        try:
            progress = self.timetable.rewind(self.progress, now_us)
        except CORRUPT_ROW_ERRORS:
            return self
        return self if progress == self.progress else self._replace(progress=progress)

    def retire(self, now_us: int) -> "StoredSchedule":
        """Stop an entry that has left the code, and keep its state in case it comes back."""
        return self if self.retired_us is not None else self._replace(retired_us=now_us, changed_us=now_us)


def _timetable_of(definition: Definition) -> Timetable:
    return read_timetable(definition.calendar, definition.policy, None)
