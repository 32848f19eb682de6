"""The tables of django-celery-beat, used by plain SQL so that neither it nor Django need be installed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    DateTime,
    MetaData,
    Numeric,
    Table,
    Text,
    cast,
    func,
    select,
    update,
)
from sqlalchemy.exc import NoSuchTableError, SQLAlchemyError

from celery_wheel.base.errors import ConfigError, StoreError
from celery_wheel.contrib.importers.django_celery_beat.checksums import prepare_checksums
from celery_wheel.contrib.importers.django_celery_beat.rows import KINDS, Conventions, Row, read_entry
from celery_wheel.contrib.importers.importing import Foreign
from celery_wheel.db.engine import label_of, open_engine, parse_url
from celery_wheel.db.queries import chunks
from celery_wheel.settings import django_database
from celery_wheel.store.transactions import ANSWER_TIMEOUT_S

_PREFIX = "django_celery_beat_"
# Its scheduler looks for a change every 5 s, and saves its last runs when it finds one.
_SAVES_WITHIN_S = 6.5


class TaskRow(NamedTuple):
    """A row of `PeriodicTask`, with the kind and the row of its schedule if it has one."""

    task: Row
    kind: str | None
    rule: Row | None


class Tables:
    """The tables in one database. Nothing is opened until it is used."""

    def __init__(self, url: str, connect_args: Mapping[str, Any], conventions: Conventions) -> None:
        try:
            self._url = parse_url(url)
            self._engine = open_engine(
                self._url, {"connect_args": connect_args}, time.time_ns, ANSWER_TIMEOUT_S
            )
        except ConfigError as error:
            raise ConfigError(str(error).replace("wheel_url", "--url")) from None
        prepare_checksums(self._engine)
        self.conventions, self._metadata = conventions, MetaData()

    @classmethod
    def of_django(cls, alias: str | None = None) -> "Tables":
        """Find the tables in one of Django's databases: by default, the one to which Django routes them."""
        from django.apps import apps
        from django.db import router

        if alias is None and apps.is_installed("django_celery_beat"):
            alias = router.db_for_write(apps.get_model("django_celery_beat", "PeriodicTask"))
        return cls(
            *django_database(alias or "default", "--database"), Conventions.of_django(alias or "default")
        )

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Lend a connection on which each statement commits by itself."""
        label = label_of(self._url)
        if self._url.get_backend_name() == "sqlite" and not Path(str(self._url.database)).is_file():
            raise ConfigError(f"There is no file {self._url.database}.")
        try:
            with self._engine.connect() as connection:
                yield connection
        except NoSuchTableError as error:
            raise ConfigError(
                f"{label} has no table {error}. Migrate it, or name the right database."
            ) from None
        except (SQLAlchemyError, ValueError) as error:
            raise StoreError(
                f"The database {label} cannot be used: {getattr(error, 'orig', error)}"
            ) from None

    @cached_property
    def tasks(self) -> Table:
        return self._reflect("periodictask")

    @cached_property
    def rules(self) -> dict[str, Table]:
        """The table of each kind of schedule."""
        return {kind: self._reflect(f"{kind}schedule") for kind in KINDS}

    def last_change(self) -> object:
        """Read the mark that the models move at each save and delete."""
        with self.connect() as connection:
            return connection.scalar(select(_unparsed(func.max(self._changes.c.last_update))))

    def rows(self, ids: Sequence[int] | None = None) -> list[TaskRow]:
        """Read these tasks, or all, with their schedules."""
        found = self._read(self.tasks, ids)
        kinds = {
            id: next((k for k in KINDS if task[f"{k}_id"] is not None), None) for id, task in found.items()
        }
        rules = {
            kind: self._read(table, list({found[id][f"{kind}_id"] for id in found if kinds[id] == kind}))
            for kind, table in self.rules.items()
        }
        return [
            TaskRow(found[id], kind, rules[kind].get(found[id][f"{kind}_id"]) if kind else None)
            for id, kind in kinds.items()
        ]

    def entries(self, now_us: int) -> list[Foreign]:
        return [read_entry(*row, self.conventions, now_us) for row in self.rows()]

    def users_of(self, kind: str, ids: Sequence[int]) -> list[int]:
        """List the tasks that have these schedules."""
        with self.connect() as connection:
            query = select(self.tasks.c.id)
            column = self.tasks.c[f"{kind}_id"]
            return [id for some in chunks(ids) for id in connection.scalars(query.where(column.in_(some)))]

    def present(self, names: Sequence[str]) -> set[str]:
        """Pick the names that have a row."""
        with self.connect() as connection:
            return set(connection.scalars(select(self.tasks.c.name).where(self.tasks.c.name.in_(names))))

    def scheduler_is_running(self) -> bool:
        """Whether its scheduler can be seen to save a run. It takes some seconds to answer no.

        The scheduler saves only every few minutes, or when a row has changed, so this moves the mark as a save would.
        """
        runs = select(func.sum(self.tasks.c.total_run_count), _unparsed(func.max(self.tasks.c.last_run_at)))
        now = self.conventions.stored(datetime.now(timezone.utc), self._changes.c.last_update)
        with self.connect() as connection:
            before, until_s = connection.execute(runs).one(), time.monotonic() + _SAVES_WITHIN_S
            try:
                connection.execute(update(self._changes).values(last_update=now))
            except SQLAlchemyError:
                # A user who may only read can still watch.
                connection.rollback()
            while time.monotonic() < until_s:
                time.sleep(0.5)
                if connection.execute(runs).one() != before:
                    return True
        return False

    @cached_property
    def _changes(self) -> Table:
        return self._reflect("periodictasks")

    def _reflect(self, name: str) -> Table:
        with self.connect() as connection:
            return Table(_PREFIX + name, self._metadata, autoload_with=connection, resolve_fks=False)

    def _read(self, table: Table, ids: Sequence[int] | None) -> dict[int, Row]:
        every = select(*(_unparsed(column).label(column.name) for column in table.c))
        queries = [every] if ids is None else [every.where(table.c.id.in_(some)) for some in chunks(ids)]
        with self.connect() as connection:
            return {row["id"]: dict(row) for query in queries for row in connection.execute(query).mappings()}


def _unparsed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Select a time or a decimal as text. A driver that could not parse one would fail all the rows of the query."""
    return cast(column, Text) if isinstance(column.type, DateTime | Numeric) else column
