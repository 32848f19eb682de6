"""A schedule as users see it."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from typing_extensions import TypedDict

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.base.instants import optional_datetime, to_datetime
from celery_wheel.base.records import load_for_browsers
from celery_wheel.calendars import Calendar
from celery_wheel.runs.rules.call import Call
from celery_wheel.schedules.rules.definition import CODE_GROUP, FOLLOWED_GROUP
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.schedules.rules.stored import ScheduleState, StoredSchedule


class ScheduleJson(TypedDict):
    """A schedule as plain JSON values. Times are ISO 8601, and `definition` is null if its row is corrupt."""

    name: str
    task: str
    group: str | None
    in_code: bool
    when: str
    state: ScheduleState
    note: str | None
    error: str | None
    next_run_at: str | None
    upcoming: list[str]
    last_run_at: str | None
    fired: int
    missed: int
    skipped: int
    created_at: str
    changed_at: str
    version: str
    definition: dict[str, Any] | None


@dataclass(frozen=True, repr=False)
class Schedule:
    """A schedule as it stood when it was read.

    If its row is corrupt, `calendar`, `policy`, `args`, `kwargs` and `options` may raise `ValueError`.
    """

    stored: StoredSchedule
    read_us: int = field(compare=False)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def task(self) -> str:
        return self.stored.definition.task

    @property
    def group(self) -> str | None:
        return self.stored.group

    @property
    def in_code(self) -> bool:
        """Whether it is defined in code. It can then be paused, but only a deploy can edit or delete it."""
        return self.group == CODE_GROUP and self.stored.retired_us is None

    @property
    def is_followed(self) -> bool:
        """Whether it follows a row of django-celery-beat. It can then be paused, but only edited or deleted there."""
        return self.group == FOLLOWED_GROUP

    @property
    def calendar(self) -> Calendar:
        return self.stored.timetable.calendar

    @property
    def policy(self) -> Policy:
        return self.stored.timetable.policy

    @property
    def args(self) -> list[Any]:
        return Call.from_text(self.stored.definition.call).args

    @property
    def kwargs(self) -> dict[str, Any]:
        return Call.from_text(self.stored.definition.call).kwargs

    @property
    def options(self) -> dict[str, Any]:
        return Call.from_text(self.stored.definition.call).options

    @property
    def state(self) -> ScheduleState:
        """One of `active`, `paused`, `finished` (no occurrence is left), `retired` and `flagged`."""
        return self.stored.state_and_next_check(self.read_us)[0]

    @property
    def paused(self) -> bool:
        return self.stored.is_paused

    @property
    def note(self) -> str | None:
        """The note that says why it was paused."""
        return self.stored.note or None

    @property
    def error(self) -> str | None:
        """The reason why it is flagged."""
        return self.stored.error

    @property
    def next_run_at(self) -> datetime | None:
        """When it will fire next, jitter included, or None if it will not."""
        return next(iter(self.upcoming(1)), None)

    @property
    def last_run_at(self) -> datetime | None:
        return optional_datetime(self.stored.progress.last_us)

    @property
    def fired(self) -> int:
        """The number of occurrences that were sent."""
        return self.stored.progress.fired

    @property
    def missed(self) -> int:
        """The number of occurrences that were left out for being late."""
        return self.stored.progress.missed

    @property
    def skipped(self) -> int:
        """The number of occurrences that were left out by a pause or by `overlap`."""
        return self.stored.progress.skipped

    @property
    def created_at(self) -> datetime:
        return to_datetime(self.stored.created_us)

    @property
    def changed_at(self) -> datetime:
        return to_datetime(self.stored.changed_us)

    @property
    def version(self) -> str:
        """A token for `if_version`. An edit changes it, as does deleting and creating. Firing and pausing do not."""
        stored, definition = self.stored, self.stored.definition
        parts = (definition.task, definition.calendar, definition.policy, definition.call, stored.group)
        return blake2b(json.dumps([*parts, stored.created_us]).encode(), digest_size=8).hexdigest()

    def upcoming(self, count: int = 5) -> list[datetime]:
        """List when it will fire, by all of its policies. The first may be overdue."""
        if self.paused or self.stored.retired_us is not None:
            return []
        try:
            timetable = self.stored.timetable
        except CORRUPT_ROW_ERRORS:
            return []
        return [
            to_datetime(at_us)
            for at_us in timetable.upcoming(self.name, self.stored.progress, self.read_us, count)
        ]

    def describe(self) -> str:
        """Put its calendar in plain words."""
        try:
            return _in_words(self.calendar)
        except CORRUPT_ROW_ERRORS:
            return "Unreadable"

    def to_dict(self, markers: bool = False) -> dict[str, Any]:
        """Return the keywords with which `put` would define it, leaving out defaults.

        With `markers`, datetimes and the like in its arguments stay in kombu's JSON form, which `put` also takes.
        """
        text = self.stored.definition.call
        call = Call(*json.loads(text)) if markers else Call.from_text(text)
        optional = {**call._asdict(), "group": self.group, "paused": self.paused}
        return {
            "name": self.name,
            **({"workflow": name} if (name := self.stored.definition.workflow) else {"task": self.task}),
            "schedule": self.calendar.to_spec(),
            **{keyword: value for keyword, value in optional.items() if value},
            **json.loads(self.stored.definition.policy),
        }

    def to_json(self, upcoming: int = 5) -> ScheduleJson:
        """Return all that is known of it, as plain JSON values."""
        definition = None
        if not self.stored.corruption():
            definition = load_for_browsers(json.dumps(self.to_dict(markers=True)))
        firings = [at.isoformat() for at in self.upcoming(max(upcoming, 1))]
        return {
            "name": self.name,
            "task": self.task,
            "group": self.group,
            "in_code": self.in_code,
            "when": self.describe(),
            "state": self.state,
            "note": self.note,
            "error": self.error,
            "next_run_at": next(iter(firings), None),
            "upcoming": firings[:upcoming],
            "last_run_at": self.last_run_at.isoformat() if self.last_run_at else None,
            "fired": self.fired,
            "missed": self.missed,
            "skipped": self.skipped,
            "created_at": self.created_at.isoformat(),
            "changed_at": self.changed_at.isoformat(),
            "version": self.version,
            "definition": definition,
        }

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}: {self.task}, {self.describe()}, {self.state}>"


@lru_cache(maxsize=4096)
def _in_words(calendar: Calendar) -> str:
    return calendar.describe_with_zone()


@dataclass(frozen=True)
class Changes:
    """What `put_many` or `sync` did, or in a dry run would do."""

    created: list[Schedule] = field(default_factory=list)
    updated: list[tuple[Schedule, Schedule]] = field(default_factory=list)
    """Each schedule that changed, as it was and as it is."""
    unchanged: list[Schedule] = field(default_factory=list)
    deleted: list[Schedule] = field(default_factory=list)

    @property
    def stored(self) -> list[Schedule]:
        """The schedules that were given, as they now are."""
        return [*self.created, *(new for _, new in self.updated), *self.unchanged]

    def names(self) -> dict[str, list[str]]:
        """Return the names of the schedules in each of the lists."""
        kinds = vars(self) | {"updated": [new for _, new in self.updated]}
        return {kind: [one.name for one in some] for kind, some in kinds.items()}

    def __repr__(self) -> str:
        return f"<Changes: {', '.join(f'{len(some)} {kind}' for kind, some in vars(self).items())}>"
