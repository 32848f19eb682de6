"""`wheel.schedules`: schedules made and managed while everything runs."""

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar
from uuid import uuid4

from sqlalchemy import Connection
from typing_extensions import Unpack

from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError, suggest
from celery_wheel.base.ids import partition_of
from celery_wheel.base.instants import to_us
from celery_wheel.base.page import Page, check_limit
from celery_wheel.base.text import check_name, check_note
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import rows
from celery_wheel.schedules import history, outcomes
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.applying import PAUSED, ScheduleSync, refuse_if_read_only
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import DISABLED_NOTE
from celery_wheel.schedules.rules.history import ScheduleHistory
from celery_wheel.schedules.rules.keywords import ScheduleKeywords, UpdateKeywords, check_group
from celery_wheel.schedules.rules.occurrences import backfill_runs, runs_by_hand
from celery_wheel.schedules.rules.stored import SCHEDULE_STATES, Draft, ScheduleState, StoredSchedule
from celery_wheel.schedules.schedule import Changes, Schedule
from celery_wheel.schedules.sql import RacedError, ScheduleFilter
from celery_wheel.schedules.syncing import Progressed
from celery_wheel.schedules.updating import check_version, try_update

T = TypeVar("T")
Fields = Mapping[str, Any]
# A list of definitions or, as in beat_schedule, a mapping from each name to the rest.
Definitions = Iterable[Fields] | Mapping[str, Fields]

_RACE_TRIES = 10


class Schedules:
    """Defines and manages schedules.

    Once a change has returned, what it withdrew is never sent, bar a run due within the next second. Every method
    raises `NotFoundError` for a name that is not stored.
    """

    def __init__(self, context: Context) -> None:
        self._context = context

    def put(
        self, name: str, task: Any = None, schedule: Any = None, **keywords: Unpack[ScheduleKeywords]
    ) -> Schedule:
        """Create or replace a schedule. An identical put changes nothing.

        `task` is a name, a task or a signature. With `workflow=` instead, each occurrence starts that workflow.
        """
        definition = {"name": name, "task": task, "schedule": schedule, **keywords}
        return self.apply(self._drafts([definition])).stored[0]

    def create(
        self, name: str, task: Any = None, schedule: Any = None, **keywords: Unpack[ScheduleKeywords]
    ) -> Schedule:
        """Create a schedule as `put` does, but raise `ConflictError` if the name is taken."""
        (draft,) = self._drafts([{"name": name, "task": task, "schedule": schedule, **keywords}])
        database = self._database_of(name)
        new = StoredSchedule.create(draft, now_us := database.now_us())
        try:
            database.call_in_transaction(schedules.insert, [new], now_us)
        except RacedError:
            raise ConflictError(
                f"There is a schedule {name!r} already. Edit it, or choose another name."
            ) from None
        return Schedule(new, now_us)

    def update(
        self, name: str, *, if_version: str | None = None, **keywords: Unpack[UpdateKeywords]
    ) -> Schedule:
        """Change only the named keywords. None gives one its default.

        With `if_version`, raises `ConflictError` unless the schedule's `version` is still that.
        """
        while (updated := try_update(self._context, self.get(name), keywords, if_version)) is None:
            pass  # Another edit came first, so begin again from that one.
        return updated

    def put_many(
        self, definitions: Definitions, *, dry_run: bool = False, progressed: Progressed | None = None
    ) -> Changes:
        """Put many schedules, each a mapping of the arguments of `put`. If any is refused, nothing changes."""
        return self.apply(self._drafts(definitions), dry_run=dry_run, progressed=progressed)

    def sync(
        self,
        group: str,
        definitions: Definitions,
        *,
        adopt: bool = False,
        dry_run: bool = False,
        progressed: Progressed | None = None,
    ) -> Changes:
        """Make a group equal to these definitions: its other schedules are deleted.

        A name that another group holds is refused, unless `adopt` is set.
        """
        check_group(group)
        drafts = self._drafts(definitions)
        if stray := next((draft for draft in drafts if draft.group not in (None, group)), None):
            raise InvalidError(
                f"Schedule {stray.name!r} names the group {stray.group!r}, not {group!r}.", "group"
            )
        drafts = [draft._replace(group=group) for draft in drafts]
        return self.apply(drafts, prune=group, adopt=adopt, dry_run=dry_run, progressed=progressed)

    def apply(
        self,
        drafts: Sequence[Draft],
        *,
        prune: str | None = None,
        adopt: bool = False,
        dry_run: bool = False,
        progressed: Progressed | None = None,
        also: Callable[[Connection, Database], object] | None = None,
    ) -> Changes:
        """Store what a `Drafter` has checked already.

        `progressed` is told of each further number done. `also` is done last in each database's transaction.
        """
        store = self._context.store
        names = _distinct_names(drafts)
        shares = store.spread(drafts, lambda draft: partition_of(draft.name))
        store.now_us()

        def share(connection: Connection, database: Database) -> Changes:
            if prune is not None and not dry_run:
                schedules.lock_group(connection, database, prune)
            sync = ScheduleSync(connection, database, dry_run, adopt)
            sync.put(shares.get(database, ()), progressed)
            if prune is not None:
                sync.prune(prune, names)
            if also:
                also(connection, database)
            return sync.changes

        def attempt() -> Changes:
            parts = store.transact(store.databases if prune is not None or also else shares, share)
            return Changes(*([one for part in parts for one in vars(part)[kind]] for kind in vars(Changes())))

        for _ in range(_RACE_TRIES - 1):
            with suppress(RacedError):
                return attempt()
        return attempt()

    def get(self, name: str) -> Schedule:
        """Return a schedule as it stands now."""
        database = self._database_of(name)
        found = database.call(schedules.load, [name])
        return Schedule(self._one(name, found), database.clock.now_us())

    def history(self, name: str) -> ScheduleHistory:
        """Return when a schedule last succeeded, how long its runs take, and the latest, even once they are pruned."""
        database = self._database_of(self.get(name).name)
        return database.call(history.read, name)

    def list(
        self,
        *,
        state: ScheduleState | None = None,
        group: str | None = None,
        task: str | None = None,
        prefix: str | None = None,
        contains: str | None = None,
        after: str | None = None,
        limit: int | None = None,
        most_read: int | None = None,
    ) -> Page[Schedule]:
        """Return schedules in the order of their names.

        `contains` ignores case, and unlike the other filters has no index to use. With `most_read` it
        reads only so many names of each database. A page may then be short, yet have a `next`.
        """
        if state not in (None, *SCHEDULE_STATES):
            raise InvalidError(
                f"state is {state!r}, but must be one of {', '.join(SCHEDULE_STATES)}.", "state"
            )
        texts = {"group": group, "task": task, "prefix": prefix, "contains": contains, "after": after}
        for field, text in texts.items():
            if text and not str(text).isspace():
                check_name(text, field)
        most = 2**31 if limit is None else check_limit(limit)
        store, where = self._context.store, ScheduleFilter(state, group, task, prefix)
        until = None
        if contains and most_read is not None:
            count = check_limit(most_read, "most_read")
            ends = store.gather(schedules.nth_name, where=where, after=after, count=count)
            until = min(ends, default=None)
        where = replace(where, contains=contains, until=until)
        found = store.gather(schedules.page, where=where, after=after, limit=most + 1)
        found.sort(key=lambda one: one.name)
        now_us = store.clock.now_us()
        page = Page.of([Schedule(one, now_us) for one in found], most, lambda schedule: schedule.name)
        page.next = page.next or until
        return page

    def scan(self, /, **filters: Any) -> Iterator[Schedule]:
        """Iterate over what `list` would return, reading a page at a time."""
        page = self.list(limit=CHUNK, **filters)
        yield from page
        while page.next:
            yield from (page := self.list(limit=CHUNK, after=page.next, **filters))

    def pause(self, name: str, note: str = "") -> Schedule:
        """Stop a schedule, and cancel the runs that it has not sent. The pause outlives edits and deploys."""
        note = check_note(note)
        database = self._database_of(name)
        database.now_us()

        def pause(connection: Connection) -> builtins.list[Schedule]:
            now_us = database.clock.now_us()
            stored, has_unsent = schedules.lock_with_unsent(connection, database, name, now_us)
            if has_unsent:
                outcomes.withdraw(connection, database, [name], now_us, PAUSED)
            return [self._saved(connection, database, one, one.pause(note, now_us), now_us) for one in stored]

        return self._one(name, database.transact(pause))

    def resume(self, name: str) -> Schedule:
        """Let a paused schedule fire again. What fell due during the pause is counted as skipped."""

        def resume(
            connection: Connection, database: Database, stored: StoredSchedule, now_us: int
        ) -> Schedule:
            return self._saved(connection, database, stored, stored.resume(now_us), now_us)

        return self._holding(name, resume)

    def delete(self, name: str, *, if_version: str | None = None) -> None:
        """Delete a schedule, and cancel the runs that it has not sent. `if_version` is as in `update`."""

        def delete(connection: Connection, database: Database, stored: StoredSchedule, now_us: int) -> None:
            refuse_if_read_only(stored)
            check_version(Schedule(stored, now_us), if_version)
            ScheduleSync(connection, database).delete([stored])

        self._holding(name, delete)

    def trigger(self, name: str) -> Run:
        """Run a schedule now, paused or not, without moving its next occurrence.

        Returns the run, or with shards the first of them.
        """

        def add(connection: Connection, database: Database, stored: StoredSchedule, now_us: int) -> Run:
            new = runs_by_hand(_readable(stored), now_us, origin=str(uuid4()), send_us=now_us)
            rows.insert(connection, database, new, now_us)
            return Run.from_row(new[0], self._context)

        return self._holding(name, add)

    def backfill(self, name: str, start: datetime, end: datetime) -> int:
        """Send the past occurrences from `start` to `end` inclusive, oldest first and paced.

        One that is still in the history is not sent again. Returns the number of runs added.
        """
        start_us, end_us, store_id = to_us(start, "start"), to_us(end, "end"), self._context.store.id

        def add(connection: Connection, database: Database, stored: StoredSchedule, now_us: int) -> int:
            paced = backfill_runs(_readable(stored), start_us, end_us, now_us, store_id)
            kept = schedules.forget_withdrawn(connection, database, [run.id for run in paced])
            new = [run for run in paced if run.id not in kept]
            rows.insert(connection, database, new, now_us)
            return len(new)

        return self._holding(name, add)

    def _drafts(self, definitions: Definitions) -> builtins.list[Draft]:
        if isinstance(definitions, Mapping):
            definitions = [
                {**fields, "name": name} if isinstance(fields, Mapping) else fields
                for name, fields in definitions.items()
            ]
        self._context.store  # noqa: B018 - without one, that is the error to report
        return [*map(Drafter(self._context).draft, definitions)]

    def _saved(
        self,
        connection: Connection,
        database: Database,
        old: StoredSchedule,
        new: StoredSchedule,
        now_us: int,
    ) -> Schedule:
        """Store a pause or a resume, and return the schedule as it now is."""
        if new is not old:
            if old.note == DISABLED_NOTE and self._context.settings.follow:
                raise ConflictError(
                    f"Schedule {old.name!r} is disabled in django-celery-beat. Enable it there."
                )
            schedules.save(connection, database, [new], now_us)
        return Schedule(new, now_us)

    def _holding(self, name: str, work: Callable[[Connection, Database, StoredSchedule, int], T]) -> T:
        """Work on one schedule in a transaction, while nothing else can change or fire it."""
        database = self._database_of(name)
        database.now_us()

        def held(connection: Connection) -> builtins.list[T]:
            found = schedules.lock(connection, database, [name])
            return [work(connection, database, stored, database.clock.now_us()) for stored in found]

        return self._one(name, database.transact(held))

    def _database_of(self, name: str) -> Database:
        return self._context.store.of_name(check_name(name))

    def _one(self, name: str, found: Sequence[T]) -> T:
        if found:
            return found[0]
        near = self._context.store.gather(schedules.names_around, name=name)
        raise NotFoundError(f"There is no schedule {name!r}.{suggest(name, near)}")


def _readable(stored: StoredSchedule) -> StoredSchedule:
    if problem := stored.corruption():
        raise InvalidError(f"Schedule {stored.name!r}: {problem}", "name")
    return stored


def _distinct_names(drafts: Iterable[Draft]) -> set[str]:
    names = set()
    for draft in drafts:
        if (name := draft.name) in names:
            raise InvalidError(f"Schedule {name!r} is defined twice. Rename or remove one.", "name")
        names.add(name)
    return names
