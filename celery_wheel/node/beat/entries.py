"""The entries that this process defines in code."""

import threading
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, NamedTuple

from celery.beat import ScheduleEntry
from celery.utils.time import maybe_make_aware

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_us
from celery_wheel.base.text import LONGEST_NAME, UNPRINTABLE
from celery_wheel.calendars.adapter import CalendarSchedule
from celery_wheel.context import Context
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.keywords import (
    KEYWORDS,
    check_keywords,
    refuse_group_in_code,
    with_workflow_as_task,
)
from celery_wheel.schedules.rules.stored import Draft
from celery_wheel.workflows.drafting import drafts_from_code

LACKING = "It is waiting: it needs an object from code, and the node that owns it has no entry of this name."

_EDITABLE = ("task", "schedule", "args", "kwargs", "options")
_STATE = ("last_run_at", "total_run_count", "app")
_OURS = KEYWORDS - {"name", "relative", "group", *_EDITABLE}


class LocalEntry(NamedTuple):
    """An entry in this process's code, beside the definition that is stored for it."""

    entry: ScheduleEntry
    # The keywords that Celery's entry has no place for.
    keywords: dict[str, Any]
    draft: Draft


class Entries(MutableMapping[str, ScheduleEntry]):
    """The mapping `scheduler.schedule`. It refuses a bad entry, and a change reaches the store within a tick."""

    def __init__(self, context: Context, entry_class: type[ScheduleEntry]) -> None:
        self.revision = 0
        self._app, self._entry_class = context.app, entry_class
        self._drafter = Drafter(context)
        self.workflows = drafts_from_code(context)
        self._by_name: dict[str, LocalEntry] = {}
        # What the node's threads read. It is the same dict, except during `as_one_change`.
        self._settled = self._by_name
        self._handed_out: set[str] = set()
        self._lock = threading.RLock()

    def local(self, stored_name: str | None) -> LocalEntry | None:
        return self._settled.get(stored_name or "")

    def locals(self) -> list[LocalEntry]:
        return list(self._settled.values())

    @contextmanager
    def as_one_change(self) -> Iterator[None]:
        """Hide changes from the node until the block ends, and drop them if it raises."""
        with self._lock:
            if self._by_name is not self._settled:
                yield
                return
            self._by_name = dict(self._settled)
            try:
                yield
                is_changed = _drafts(self._by_name) != _drafts(self._settled)
                self._settled = self._by_name
                self.revision += is_changed
            finally:
                self._by_name = self._settled

    def define(self, name: str, fields: Mapping[str, Any] | ScheduleEntry) -> None:
        self.define_all({name: fields})

    def define_all(self, entries: Mapping[str, Any]) -> None:
        """Add or replace these entries: all of them, or if one is refused, none."""
        self._keep([self._read(name, fields) for name, fields in check_mapping(entries).items()])

    def merge(self, entries: Mapping[str, Any]) -> None:
        """Keep only these entries. As in beat, one that exists already takes its changes by `Entry.update`."""
        given = [self._read(name, fields) for name, fields in check_mapping(entries).items()]
        with self.as_one_change():
            merged = [self._updated(new) for new in given]
            self._by_name.clear()
            self._keep(merged)

    def _updated(self, new: LocalEntry) -> LocalEntry:
        known = self._by_name.get(new.draft.name)
        if known is None or known.entry is new.entry:
            return new
        known.entry.update(new.entry)
        return self._drafted(new.entry.name, known.entry, new.keywords, new.draft.last_run_us)

    def _read(self, name: str, fields: object) -> LocalEntry:
        if not isinstance(fields, Mapping | ScheduleEntry):
            raise InvalidError(f"Schedule {name!r} must be a dict with task and schedule, not {fields!r}.")
        if isinstance(fields, ScheduleEntry):
            fields.app = self._app
            known = self._by_name.get(stored_name_of(name))
            return self._drafted(name, fields, known.keywords if known and known.entry is fields else {})
        try:
            fields = with_workflow_as_task(fields)
        except InvalidError as error:
            raise InvalidError(f"Schedule {name!r}: {error}", error.field) from None
        theirs = {key: value for key, value in fields.items() if key not in _OURS} | {
            "name": name,
            "app": self._app,
        }
        try:
            if self._entry_class is ScheduleEntry:
                check_keywords({key: None for key in theirs if key not in _STATE})
                refuse_group_in_code(theirs)
            schedule = theirs.get("schedule")
            if not hasattr(schedule, "is_due"):
                calendar = self._drafter.calendar(schedule, fields)
                # The keyword stays beside the entry, and is applied when that is drafted.
                theirs["schedule"] = CalendarSchedule(calendar.base if fields.get("exclude") else calendar)
            entry = self._entry_class(**theirs)
        except (InvalidError, TypeError) as error:
            raise InvalidError(f"Schedule {name!r}: {error}", getattr(error, "field", None)) from None
        began = fields.get("last_run_at")
        last_run_us = began and to_us(maybe_make_aware(began, self._app.timezone, naive_as_utc=False))
        return self._drafted(
            name, entry, {key: fields[key] for key in _OURS.intersection(fields)}, last_run_us
        )

    def refresh(self) -> None:
        """Notice what was done to the entries that callers have had in their hands."""
        while self._handed_out:
            if local := self.local(self._handed_out.pop()):
                self._keep(
                    [self._drafted(local.entry.name, local.entry, local.keywords, local.draft.last_run_us)]
                )

    def __getitem__(self, name: str) -> ScheduleEntry:
        entry = self._by_name[stored_name_of(name)].entry
        self._handed_out.add(stored_name_of(name))
        return entry

    def __setitem__(self, name: str, entry: ScheduleEntry) -> None:
        self.define(name, entry)

    def __delitem__(self, name: str) -> None:
        with self._lock:
            del self._by_name[stored_name_of(name)]
            self.revision += self._by_name is self._settled

    def __contains__(self, name: object) -> bool:
        return stored_name_of(name) in self._by_name

    def __iter__(self) -> Iterator[str]:
        return (local.entry.name for local in list(self._by_name.values()))

    def __len__(self) -> int:
        return len(self._by_name)

    def _drafted(
        self, name: str, entry: ScheduleEntry, keywords: dict[str, Any], last_run_us: int | None = None
    ) -> LocalEntry:
        entry.name, stored_name = name, stored_name_of(name)
        fields = {field: getattr(entry, field) for field in _EDITABLE} | keywords | {"name": stored_name}
        draft = self._drafter.draft(fields, from_code=True)
        if last_run_us is not None:
            draft = draft._replace(last_run_us=last_run_us, run_count=entry.total_run_count)
        return LocalEntry(entry, keywords, draft)

    def _keep(self, some: list[LocalEntry]) -> None:
        new = {local.draft.name: local for local in some}
        with self._lock:
            old = self._by_name
            is_changed = any(name not in old or old[name].draft != local.draft for name, local in new.items())
            old.update(new)
            self.revision += is_changed and old is self._settled


def check_mapping(entries: object) -> Mapping[str, Any]:
    if not isinstance(entries, Mapping):
        raise InvalidError(
            f"beat_schedule must be a dict from names to entries, not {type(entries).__name__}."
        )
    return entries


def _drafts(entries: Mapping[str, LocalEntry]) -> dict[str, Draft]:
    return {name: local.draft for name, local in entries.items()}


def stored_name_of(name: object) -> str:
    """Return a name that fits its column. Beat takes any, and `add_periodic_task` puts the arguments in it."""
    text = str(name)
    if len(text) <= LONGEST_NAME and text.strip() and not UNPRINTABLE.search(text):
        return text
    digest = blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()
    return f"{UNPRINTABLE.sub(' ', text)[: LONGEST_NAME - 20]}… {digest}"
