"""Making the store agree with a set of drafts."""

from collections.abc import Callable, Collection, Sequence

from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError, InvalidError
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.schedules import outcomes
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.blackouts import sql as blackouts
from celery_wheel.schedules.blackouts.lookup import periods_of, unknown_blackout
from celery_wheel.schedules.rules.definition import CODE_GROUP, FOLLOWED_GROUP
from celery_wheel.schedules.rules.stored import Draft, StoredSchedule
from celery_wheel.schedules.schedule import Changes, Schedule

Progressed = Callable[[int], object]

PAUSED = "Its schedule was paused."


class Application:
    """One database's share of the work, inside a transaction. With `dry_run` it only reads."""

    def __init__(
        self, connection: Connection, database: Database, dry_run: bool = False, adopt: bool = False
    ) -> None:
        self.changes = Changes()
        self.connection = connection
        self.database = database
        self._dry_run, self._adopt = dry_run, adopt
        self._alike: dict[object, StoredSchedule] = {}
        self.now_us = database.clock.now_us()

    def put(self, drafts: Sequence[Draft], progressed: Progressed | None = None) -> None:
        for some in chunks(sorted(drafts, key=lambda draft: draft.definition.name)):
            self._put({draft.definition.name: draft for draft in some})
            if progressed:
                progressed(len(some))

    def prune(self, group: str, kept: Collection[str]) -> None:
        names = [
            name for name in schedules.names_in(self.connection, self.database, group) if name not in kept
        ]
        self.delete([one for one in self._hold(names) if one.group == group])

    def delete(self, locked: Sequence[StoredSchedule]) -> None:
        self.changes.deleted.extend(map(self._shown, locked))
        if not self._dry_run:
            names = [one.definition.name for one in locked]
            schedules.remove(self.connection, self.database, names)
            outcomes.withdraw(self.connection, self.database, names, self.now_us, "Its schedule was deleted.")

    def _put(self, drafts: dict[str, Draft]) -> None:
        drafts |= self._with_blackouts(drafts)
        # Only what will change is locked, so that the rest goes on firing through a long transaction.
        outdated = []
        for stored in schedules.load_sorted(self.connection, self.database, list(drafts)):
            name = stored.definition.name
            if self.edited(stored, drafts[name]) is stored:
                self.changes.unchanged.append(self._shown(stored))
                del drafts[name]
            else:
                outdated.append(name)
        edits = [(old, self.edited(old, drafts.pop(old.definition.name))) for old in self._hold(outdated)]
        created = list(map(self._created, drafts.values()))
        self.changes.updated.extend((self._shown(old), self._shown(new)) for old, new in edits)
        self.changes.created.extend(map(self._shown, created))
        if not self._dry_run:
            schedules.save(self.connection, self.database, [new for _, new in edits], self.now_us)
            schedules.insert(self.connection, self.database, created, self.now_us)
            self._note_blackouts([old for old, _ in edits], [*(new for _, new in edits), *created])
            paused = [new.definition.name for old, new in edits if old.note is None and new.note is not None]
            outcomes.withdraw(self.connection, self.database, paused, self.now_us, PAUSED)

    def _with_blackouts(self, drafts: dict[str, Draft]) -> dict[str, Draft]:
        """Give those drafts that exclude blackouts a copy of their periods."""
        users = {name: used for name, draft in drafts.items() if (used := draft.definition.blackout_names)}
        periods = periods_of(self.connection, self.database, set().union(*users.values()), not self._dry_run)
        for name, used in users.items():
            for blackout in (blackout for blackout in used if blackout not in periods):
                self.lacks_blackout(name, unknown_blackout(self.connection, self.database, blackout))
        return {
            name: drafts[name]._replace(definition=drafts[name].definition.with_blackouts(periods))
            for name in users
        }

    def lacks_blackout(self, name: str, problem: str) -> None:
        raise InvalidError(f"Schedule {name!r}: {problem}", "exclude")

    def _note_blackouts(self, old: Sequence[StoredSchedule], new: Sequence[StoredSchedule]) -> None:
        former = [one.definition.name for one in old if one.definition.blackout_names]
        blackouts.remove_uses(self.connection, self.database, former)
        used = {one.definition.name: names for one in new if (names := one.definition.blackout_names)}
        blackouts.add_uses(self.connection, self.database, used)

    def _created(self, draft: Draft) -> StoredSchedule:
        """Schedules with one rule begin alike, and searching a calendar is the dear part."""
        definition = draft.definition
        key = (definition.calendar, definition.policy, draft[1:])
        if (alike := self._alike.get(key)) is None:
            alike = self._alike[key] = StoredSchedule.create(draft, self.now_us)
        return StoredSchedule(definition, *alike[1:])

    def edited(self, stored: StoredSchedule, draft: Draft) -> StoredSchedule:
        refuse_if_read_only(stored)
        if stored.group not in (None, CODE_GROUP, draft.group):
            if draft.group is None:
                draft = draft._replace(group=stored.group)
            elif not self._adopt:
                raise ConflictError(
                    f"Schedule {stored.definition.name!r} belongs to the group {stored.group!r}, "
                    f"not {draft.group!r}. Choose another name, or move it here with the option adopt."
                )
        edited = stored.edit(draft, self.now_us)
        return edited if draft.last_run_us is None else edited.follow(draft.last_run_us, self.now_us)

    def _hold(self, names: Sequence[str]) -> list[StoredSchedule]:
        return (schedules.load if self._dry_run else schedules.lock)(self.connection, self.database, names)

    def _shown(self, stored: StoredSchedule) -> Schedule:
        return Schedule(stored, self.now_us)


def refuse_if_read_only(stored: StoredSchedule) -> None:
    if stored.group == FOLLOWED_GROUP:
        raise ConflictError(
            f"Schedule {stored.definition.name!r} follows its row in django-celery-beat, so change or delete it there. "
            "It can be paused."
        )
    if stored.group == CODE_GROUP and stored.retired_us is None:
        raise ConflictError(
            f"Schedule {stored.definition.name!r} is defined in code, so only a deploy can change or delete it. "
            "It can be paused."
        )
