"""Makes the stored schedules agree with a set of drafts."""

from collections.abc import Sequence
from functools import cached_property, partial

from celery_wheel.base.errors import ConflictError, InvalidError
from celery_wheel.schedules import outcomes
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.blackouts.lookup import periods_of, unknown_blackout
from celery_wheel.schedules.rules.definition import CODE_GROUP, FOLLOWED_GROUP
from celery_wheel.schedules.rules.stored import Draft, StoredSchedule
from celery_wheel.schedules.schedule import Changes, Schedule
from celery_wheel.schedules.syncing import Sync, defined_in_code

PAUSED = "Its schedule was paused."


class ScheduleSync(Sync[Draft, StoredSchedule]):
    """One database's share of a change to schedules."""

    noun = "Schedule"

    @property
    def changes(self) -> Changes:
        """What has been done so far, as users see it."""
        shown = partial(Schedule, read_us=self.now_us)
        return Changes(
            created=list(map(shown, self.created)),
            updated=[(shown(old), shown(new)) for old, new in self.updated],
            unchanged=list(map(shown, self.unchanged)),
            deleted=list(map(shown, self.deleted)),
        )

    def _put(self, drafts: dict[str, Draft]) -> None:
        super()._put(drafts | self._with_blackouts(drafts))

    def _load(self, names: Sequence[str], lock: bool) -> list[StoredSchedule]:
        read = schedules.lock if lock else schedules.load_sorted
        return read(self.connection, self.database, sorted(names))

    def _names_in(self, group: str) -> list[str]:
        return schedules.names_in(self.connection, self.database, group)

    def _refuse_if_read_only(self, stored: StoredSchedule) -> None:
        refuse_if_read_only(stored)

    def _create(self, draft: Draft) -> StoredSchedule:
        # Schedules with one rule begin alike, and searching a calendar is the slow part.
        definition = draft.definition
        key = (
            definition.calendar,
            definition.policy,
            draft.group,
            draft.paused,
            draft.last_run_us,
            draft.run_count,
        )
        if (alike := self._alike.get(key)) is None:
            alike = self._alike[key] = StoredSchedule.create(draft, self.now_us)
        return StoredSchedule(definition, alike.progress, alike.group, self.now_us, self.now_us, alike.note)

    @cached_property
    def _alike(self) -> dict[object, StoredSchedule]:
        return {}

    def _edit(self, stored: StoredSchedule, draft: Draft) -> StoredSchedule:
        edited = stored.edit(draft, self.now_us)
        return edited if draft.last_run_us is None else edited.follow(draft.last_run_us, self.now_us)

    def _save(
        self, edits: Sequence[tuple[StoredSchedule, StoredSchedule]], created: Sequence[StoredSchedule]
    ) -> None:
        schedules.save_definitions(self.connection, self.database, edits, created, self.now_us)
        paused = [new.name for old, new in edits if new.is_paused and not old.is_paused]
        outcomes.withdraw(self.connection, self.database, paused, self.now_us, PAUSED)

    def _remove(self, names: Sequence[str]) -> None:
        schedules.remove(self.connection, self.database, names)
        outcomes.withdraw(self.connection, self.database, names, self.now_us, "Its schedule was deleted.")

    def _with_blackouts(self, drafts: dict[str, Draft]) -> dict[str, Draft]:
        """Give those drafts that exclude blackouts a copy of their periods."""
        users = {name: used for name, draft in drafts.items() if (used := draft.definition.blackout_names)}
        periods = periods_of(self.connection, self.database, set().union(*users.values()), not self.dry_run)
        for name, used in users.items():
            for blackout in (blackout for blackout in used if blackout not in periods):
                self.lacks_blackout(name, unknown_blackout(self.connection, self.database, blackout))
        return {
            name: drafts[name]._replace(definition=drafts[name].definition.with_blackouts(periods))
            for name in users
        }

    def lacks_blackout(self, name: str, problem: str) -> None:
        """Refuse a draft that excludes a blackout which does not exist."""
        raise InvalidError(f"Schedule {name!r}: {problem}", "exclude")


def refuse_if_read_only(stored: StoredSchedule) -> None:
    """Raise `ConflictError` for a schedule that the app's code or django-celery-beat defines."""
    if stored.group == FOLLOWED_GROUP:
        raise ConflictError(
            f"Schedule {stored.name!r} follows its row in django-celery-beat, so change or delete it there. "
            "It can be paused."
        )
    if stored.group == CODE_GROUP and stored.retired_us is None:
        raise defined_in_code(ScheduleSync.noun, stored.name, " It can be paused.")
