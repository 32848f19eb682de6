"""`wheel.schedules`: schedules made and managed while everything runs."""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection

from celery_wheel.client.applying import Application, Progressed, refuse_if_in_code
from celery_wheel.client.context import Context
from celery_wheel.client.drafting import Drafter
from celery_wheel.client.page import Page, check_limit
from celery_wheel.client.run import Run
from celery_wheel.client.schedule import Changes, Schedule
from celery_wheel.core.definition import CODE_GROUP
from celery_wheel.core.errors import InvalidError, NotFoundError, suggest
from celery_wheel.core.identity import partition_of
from celery_wheel.core.instants import to_datetime, to_us
from celery_wheel.core.occurrences import backfill_runs, runs_by_hand
from celery_wheel.core.schedules import SCHEDULE_STATES, Draft, ScheduleState, StoredSchedule
from celery_wheel.core.text import check_name, clip
from celery_wheel.store import endings, firing, schedules
from celery_wheel.store.database import Database
from celery_wheel.store.schedules import ScheduleFilter

Fields = Mapping[str, Any]


class Schedules:
    """When a change has returned, what it withdrew is never sent, bar a run due within the next second."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def put(self, name: str, task: Any, schedule: Any, **keywords: Any) -> Schedule:
        """Create or replace a schedule. `task` is a name, a task or a signature. An identical put changes nothing."""
        changes = self.put_many([{"name": name, "task": task, "schedule": schedule, **keywords}])
        return (changes.created or changes.unchanged or changes.updated[0][1:])[0]

    def put_many(
        self, definitions: Iterable[Fields], *, dry_run: bool = False, progressed: Progressed | None = None
    ) -> Changes:
        """Each is a mapping of the arguments of `put`. If any is refused, nothing changes."""
        return self.apply(self._drafts(definitions), dry_run=dry_run, progressed=progressed)

    def sync(
        self,
        group: str,
        definitions: Iterable[Fields],
        *,
        dry_run: bool = False,
        progressed: Progressed | None = None,
    ) -> Changes:
        """Make a group equal to these definitions: its other schedules are deleted."""
        if check_name(group, "group") == CODE_GROUP:
            raise InvalidError(f"The group {CODE_GROUP!r} is kept for entries defined in code.", "group")
        drafts = self._drafts(definitions)
        if stray := next((draft for draft in drafts if draft.group not in (None, group)), None):
            raise InvalidError(
                f"Schedule {stray.definition.name!r} names the group {stray.group!r}, not {group!r}.", "group"
            )
        drafts = [draft._replace(group=group) for draft in drafts]
        return self.apply(drafts, prune=group, dry_run=dry_run, progressed=progressed)

    def apply(
        self,
        drafts: Sequence[Draft],
        *,
        prune: str | None = None,
        dry_run: bool = False,
        progressed: Progressed | None = None,
    ) -> Changes:
        """For callers that have used a `Drafter` themselves. `progressed` is told of each further number done."""
        store = self._context.store
        names = _distinct_names(drafts)
        shares = store.spread(drafts, lambda draft: partition_of(draft.definition.name))
        store.now_us()

        def share(connection: Connection, database: Database) -> Changes:
            application = Application(connection, database, dry_run)
            application.put(shares.get(database, ()), progressed)
            if prune is not None:
                application.prune(prune, names)
            return application.changes

        parts = store.transact(store.databases if prune is not None else shares, share)
        return Changes(*([one for part in parts for one in vars(part)[kind]] for kind in vars(Changes())))

    def get(self, name: str) -> Schedule:
        """Raises `NotFoundError`, as every method here does for a name that is not stored."""
        database = self._database_of(name)
        found = database.execute(lambda connection: schedules.load(connection, database, [name]))
        return self._one(name, found)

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
    ) -> Page[Schedule]:
        """In the order of their names. `contains` ignores case, and unlike the others has no index to use."""
        if state not in (None, *SCHEDULE_STATES):
            raise InvalidError(
                f"state is {state!r}, but must be one of {', '.join(SCHEDULE_STATES)}.", "state"
            )
        texts = {"group": group, "task": task, "prefix": prefix, "contains": contains, "after": after}
        for field, text in texts.items():
            if text and not str(text).isspace():
                check_name(text, field)
        where = ScheduleFilter(state, group, task, prefix, contains)
        most = 2**31 if limit is None else check_limit(limit)
        store = self._context.store
        found = store.gather(
            lambda connection, database: schedules.page(connection, database, where, after, most + 1)
        )
        found.sort(key=lambda one: one.definition.name)
        now_us = store.clock.now_us()
        return Page.of([Schedule(one, now_us) for one in found], most, lambda schedule: schedule.name)

    def pause(self, name: str, note: str = "") -> Schedule:
        """Also cancels what a backfill has not yet sent. The pause outlives edits and deploys."""
        if not isinstance(note, str):
            raise InvalidError(f"note must be text, not {note!r}.", "note")
        return self._change(
            name, lambda one, now_us: one.pause(clip(note), now_us), "Its schedule was paused."
        )

    def resume(self, name: str) -> Schedule:
        """What fell due during the pause is counted as skipped."""
        return self._change(name, StoredSchedule.resume)

    def note_last_run(self, name: str, at: datetime) -> Schedule:
        """Go on from a run that another scheduler made, unless this one has fired since."""
        at_us = to_us(at)
        return self._change(name, lambda one, now_us: one.follow(at_us, now_us))

    def delete(self, name: str) -> None:
        database = self._database_of(name)

        def delete(connection: Connection) -> builtins.list[StoredSchedule]:
            found = schedules.lock(connection, database, [name])
            for one in found:
                refuse_if_in_code(one)
            Application(connection, database).delete(found)
            return found

        self._one(name, database.transact(delete))

    def trigger(self, name: str) -> Run:
        """Run it now, paused or not, without moving its next occurrence. With shards, returns the first."""
        definition, database = self._readable(name).definition, self._database_of(name)
        now_us = database.now_us()
        new = runs_by_hand(definition, now_us, origin=str(uuid4()))
        database.transact(
            lambda connection: firing.add_waiting(connection, database, [(new, now_us)], now_us)
        )
        return Run(new[0].id, new[0].id, definition.task, "waiting", to_datetime(now_us), name)

    def backfill(self, name: str, start: datetime, end: datetime) -> int:
        """Send the past occurrences from `start` to `end` inclusive, oldest first and paced.

        One that is still in the history is not sent again. Returns the number of runs added.
        """
        stored, database = self._readable(name), self._database_of(name)
        now_us = database.now_us()
        paced = backfill_runs(
            stored, to_us(start, "start"), to_us(end, "end"), now_us, self._context.store.id
        )
        return database.transact(lambda connection: firing.add_waiting(connection, database, paced, now_us))

    def _drafts(self, definitions: Iterable[Fields]) -> builtins.list[Draft]:
        if isinstance(definitions, Mapping):
            # As in beat_schedule: from each name to the rest.
            definitions = [{"name": name, **fields} for name, fields in definitions.items()]
        self._context.store  # noqa: B018 - without one, that is the error to report
        return [*map(Drafter(self._context).draft, definitions)]

    def _change(
        self,
        name: str,
        changed: Callable[[StoredSchedule, int], StoredSchedule],
        withdrawal: str | None = None,
    ) -> Schedule:
        database = self._database_of(name)
        now_us = database.now_us()

        def change(connection: Connection) -> builtins.list[StoredSchedule]:
            if withdrawal:
                endings.withdraw(connection, database, [name], now_us, withdrawal)
            return schedules.change(connection, database, [name], lambda one: changed(one, now_us), now_us)

        return self._one(name, database.transact(change))

    def _readable(self, name: str) -> StoredSchedule:
        stored = self.get(name).stored
        if problem := stored.spoilage():
            raise InvalidError(f"Schedule {name!r}: {problem}", "name")
        return stored

    def _database_of(self, name: str) -> Database:
        return self._context.store.of_name(check_name(name))

    def _one(self, name: str, found: Sequence[StoredSchedule]) -> Schedule:
        if found:
            return Schedule(found[0], self._context.clock.now_us())
        neighbours = (
            schedule.name for schedule in self.list(after=name[: len(name) // 3] or None, limit=500)
        )
        raise NotFoundError(f"There is no schedule {name!r}.{suggest(name, neighbours)}")


def _distinct_names(drafts: Iterable[Draft]) -> set[str]:
    names = set()
    for draft in drafts:
        if (name := draft.definition.name) in names:
            raise InvalidError(f"Schedule {name!r} is defined twice. Rename or remove one.", "name")
        names.add(name)
    return names
