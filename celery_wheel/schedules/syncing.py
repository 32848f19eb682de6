"""Makes stored definitions agree with a set of drafts. Schedules and workflows share these rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Generic, Protocol, TypeVar

from sqlalchemy import Connection
from typing_extensions import Self

from celery_wheel.base.errors import ConflictError
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.schedules.rules.definition import CODE_GROUP

# Is told of each further number of drafts that are done.
Progressed = Callable[[int], object]


class Grouped(Protocol):
    """A definition that has a name and may belong to a group."""

    @property
    def name(self) -> str: ...
    @property
    def group(self) -> str | None: ...


class Regroupable(Grouped, Protocol):
    """A draft, which can be put into another group."""

    def in_group(self, group: str | None) -> Self: ...


D = TypeVar("D", bound=Regroupable)
S = TypeVar("S", bound=Grouped)


class Sync(ABC, Generic[D, S]):
    """One database's share of a change, inside a transaction. `D` is a draft, and `S` what is stored for one.

    With `dry_run` it only reads. With `adopt` a draft may take its name from another group.
    """

    # What is being defined, as an error message begins with it.
    noun: str

    def __init__(
        self, connection: Connection, database: Database, dry_run: bool = False, adopt: bool = False
    ) -> None:
        self.connection, self.database = connection, database
        self.dry_run, self._adopt = dry_run, adopt
        self.now_us = database.clock.now_us()
        self.created: list[S] = []
        # Each as it was, and as it is.
        self.updated: list[tuple[S, S]] = []
        self.unchanged: list[S] = []
        self.deleted: list[S] = []

    def put(self, drafts: Sequence[D], progressed: Progressed | None = None) -> None:
        """Create or edit a definition for each draft."""
        for some in chunks(sorted(drafts, key=lambda draft: draft.name)):
            self._put({draft.name: draft for draft in some})
            if progressed:
                progressed(len(some))

    def prune(self, group: str, kept: Collection[str]) -> None:
        """Delete the other definitions of a group."""
        names = [name for name in self._names_in(group) if name not in kept]
        self.delete([one for one in self._load(names, lock=not self.dry_run) if one.group == group])

    def delete(self, locked: Sequence[S]) -> None:
        self.deleted += locked
        if locked and not self.dry_run:
            self._remove([one.name for one in locked])

    def edited(self, stored: S, draft: D) -> S:
        """Return what a draft makes of a stored definition, which is the same object if nothing changes."""
        self._refuse_if_read_only(stored)
        if stored.group not in (None, CODE_GROUP, draft.group):
            if draft.group is None:
                draft = draft.in_group(stored.group)
            elif not self._adopt:
                raise ConflictError(
                    f"{self.noun} {stored.name!r} belongs to the group {stored.group!r}, not {draft.group!r}. "
                    "Choose another name, or move it here with the option adopt."
                )
        return self._edit(stored, draft)

    def _put(self, drafts: dict[str, D]) -> None:
        # Only what will change is locked, so that the rest stays in use through a long transaction.
        outdated = []
        for stored in self._load(list(drafts), lock=False):
            if self.edited(stored, drafts[stored.name]) is stored:
                self.unchanged.append(stored)
                del drafts[stored.name]
            else:
                outdated.append(stored.name)
        locked = self._load(outdated, lock=not self.dry_run)
        edits = [(old, self.edited(old, drafts.pop(old.name))) for old in locked]
        created = list(map(self._create, drafts.values()))
        self.updated += edits
        self.created += created
        if not self.dry_run:
            self._save(edits, created)

    @abstractmethod
    def _load(self, names: Sequence[str], lock: bool) -> list[S]: ...

    @abstractmethod
    def _names_in(self, group: str) -> list[str]: ...

    @abstractmethod
    def _refuse_if_read_only(self, stored: S) -> None: ...

    @abstractmethod
    def _create(self, draft: D) -> S: ...

    @abstractmethod
    def _edit(self, stored: S, draft: D) -> S: ...

    @abstractmethod
    def _save(self, edits: Sequence[tuple[S, S]], created: Sequence[S]) -> None: ...

    @abstractmethod
    def _remove(self, names: Sequence[str]) -> None: ...


def defined_in_code(noun: str, name: str, advice: str = "") -> ConflictError:
    """Return the error for a change at run time to a definition that the app's code owns."""
    return ConflictError(
        f"{noun} {name!r} is defined in code, so only a deploy can change or delete it.{advice}"
    )
