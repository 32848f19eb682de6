"""What a followed row makes of the schedule of its name."""

from typing import NamedTuple

from celery_wheel.base.text import clip
from celery_wheel.contrib.importers.adoption import Arrival, progress_from
from celery_wheel.schedules.rules.definition import CODE_GROUP, DISABLED_NOTE, FOLLOWED_GROUP, Definition
from celery_wheel.schedules.rules.stored import Draft, StoredSchedule
from celery_wheel.schedules.rules.timetable import Progress

_BAD_ROW = "Its row in django-celery-beat cannot be used. "


class FollowedRow(NamedTuple):
    """A row as it was just read."""

    id: int
    arrival: Arrival
    is_enabled: bool
    is_one_off: bool


def is_name_taken(row: FollowedRow, stored: StoredSchedule | None) -> bool:
    """Whether the name belongs to a schedule that was made here. One with the same task was imported from the row."""
    if stored is None or stored.group in (FOLLOWED_GROUP, CODE_GROUP):
        return False
    return stored.definition.task != row.arrival.task


def follow(row: FollowedRow, stored: StoredSchedule | None, now_us: int) -> StoredSchedule | None:
    """Return the schedule as the row would have it: the very same object if nothing changes, or None for none."""
    arrival, past = row.arrival, row.arrival.past
    if stored and stored.group == CODE_GROUP and stored.retired_us is None:
        # The code defines it, and the admin can still disable it.
        return _switched(_caught_up(stored, row, now_us), row.is_enabled, now_us)
    if arrival.draft is None:
        return stored if arrival.is_obsolete and not stored else _flagged(arrival, stored, now_us)
    draft = Draft(arrival.draft.definition, FOLLOWED_GROUP)
    if stored and not (stored.error or "").startswith(_BAD_ROW):
        followed = _caught_up(stored.edit(draft, now_us), row, now_us)
    else:
        followed = StoredSchedule.create(draft, now_us)
        followed = followed._replace(
            progress=progress_from(followed, past, now_us), note=stored and stored.note
        )
    if row.is_one_off and row.is_enabled and followed.note == DISABLED_NOTE:
        # As in its own scheduler, a one-off that is enabled again runs again, and at once if its time has passed.
        progress = followed.timetable.begin(Progress(), now_us)
        if progress.due_us is not None:
            progress = progress._replace(due_us=max(progress.due_us, now_us))
        return followed._replace(progress=progress, note=None, changed_us=now_us)
    return _switched(followed, row.is_enabled, now_us)


def _caught_up(stored: StoredSchedule, row: FollowedRow, now_us: int) -> StoredSchedule:
    """Take note of runs that django-celery-beat's own scheduler made. A one-off's are only ever our own."""
    past = row.arrival.past
    if row.is_one_off or past.last_run_us is None or stored.corruption():
        return stored
    if (followed := stored.follow(past.last_run_us, now_us)) is stored:
        return stored
    return followed._replace(
        progress=followed.progress._replace(fired=max(stored.progress.fired, past.run_count))
    )


def _switched(stored: StoredSchedule, is_enabled: bool, now_us: int) -> StoredSchedule:
    """Enabling a row lifts only the pause that disabling it made."""
    if not is_enabled:
        return stored.pause(DISABLED_NOTE, now_us)
    return stored.resume(now_us) if stored.note == DISABLED_NOTE else stored


def _flagged(arrival: Arrival, stored: StoredSchedule | None, now_us: int) -> StoredSchedule:
    """Keep a bad row's schedule in sight, with the reason, and let it fire nothing."""
    error = clip(_BAD_ROW + arrival.note)
    if stored is None:
        unknown = Definition(
            arrival.name, "?", '{"custom":"a row that cannot be read"}', "{}", "[[],{},{}]", 0
        )
        stored = StoredSchedule(unknown, Progress(), FOLLOWED_GROUP, now_us, now_us)
    if stored.error == error:
        return stored
    progress = stored.progress._replace(due_us=None)
    return stored._replace(
        progress=progress, group=FOLLOWED_GROUP, retired_us=None, error=error, changed_us=now_us
    )
