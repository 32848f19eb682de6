"""Tests each connection, the clocks and the configuration. It creates and changes nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from sqlalchemy import select

from celery_wheel.base.errors import InvalidError, WheelError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.broker.checks import broker_problems, check_broker_settings
from celery_wheel.broker.connections import label_of_broker
from celery_wheel.broker.priority_problems import Use, priority_problems
from celery_wheel.broker.publisher import Publisher
from celery_wheel.broker.routing import check_claims
from celery_wheel.calendars import surprises
from celery_wheel.cluster.rules.nodes import StoredNode, split_address
from celery_wheel.cluster.sql import nodes
from celery_wheel.cluster.zookeeper import probe
from celery_wheel.compat import sentry
from celery_wheel.context import Context
from celery_wheel.db import placement
from celery_wheel.db.database import Database
from celery_wheel.db.drivers import driver_of
from celery_wheel.db.failures import read_only_error
from celery_wheel.db.functions import IsReadOnly
from celery_wheel.limits.rules.needs import limits_by_task
from celery_wheel.monitor import crons
from celery_wheel.monitor.alerts.poster import load_post
from celery_wheel.monitor.overview import Overview
from celery_wheel.monitor.rules.concerns import KINDS, concerns
from celery_wheel.runs.rules.call import Call
from celery_wheel.schedules.api import Schedules
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import Definition, read_calendar
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.store import migrations

Level = Literal["ok", "warning", "error"]
Results = Iterable[tuple[Level, str]]
# Returns each entry from code, or why it is refused.
ReadEntries = Callable[[], Sequence[Definition | WheelError]]

_MOST_SKEW_S = 1.0
_MOST_FLAGGED = 20


@dataclass(frozen=True)
class Finding:
    """One line of the report.

    With an error something cannot work. With a warning it works, but probably not as meant.
    """

    subject: str
    level: Level
    text: str


def check(context: Context, read_entries: ReadEntries) -> Iterator[Finding]:
    """Run every check, and yield each finding as soon as it is made."""
    return _Checker(context, read_entries).findings()


class _Checker:
    """Runs the checks in order. One is left out when what it needs has failed, so each cause is reported once."""

    def __init__(self, context: Context, read_entries: ReadEntries) -> None:
        self._context, self._app, self._read_entries = context, context.app, read_entries
        self._failed: set[str] = set()
        self._uses: list[Use] = []
        self._from_code: list[Definition] = []
        self._in_use: list[Database] = []
        self._live: Sequence[StoredNode] | None = None

    def findings(self) -> Iterator[Finding]:
        yield from self._of("settings", self._settings)
        if self._failed:
            return
        settings = self._context.settings
        yield from self._of("entries", self._entries)
        yield from self._of("broker", self._broker)
        if "broker" not in self._failed:
            yield from self._of("priorities", self._priorities)
        for database in self._context.store.databases if settings.url else ():
            yield from self._of("database", partial(self._database, database))
        if self._in_use and "database" not in self._failed:
            yield from self._of("database", self._whole_list)
        if settings.url and "database" not in self._failed and self._in_use == self._context.store.databases:
            yield from self._guarded("nodes", self._cluster)
        if sentry.has_crons():
            yield from self._of("sentry", self._crons)
        if settings.zookeeper:
            yield from self._of("zookeeper", self._zookeeper)

    def _of(self, subject: str, results: Callable[[], Results]) -> Iterator[Finding]:
        return self._guarded(subject, lambda: (Finding(subject, level, text) for level, text in results()))

    def _guarded(self, subject: str, findings: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
        try:
            yield from findings()
        except WheelError as error:
            self._failed.add(subject)
            yield Finding(subject, "error", str(error))

    def _settings(self) -> Results:
        settings = self._context.settings
        check_broker_settings(self._app)
        check_claims(self._app, settings)
        limited = limits_by_task(self._app.tasks, settings.limits)
        for name, limit in settings.limits.items():
            if not any(map(limit.matches, limited)):
                yield "warning", f"The limit {name!r} matches none of this app's tasks."
        if settings.alerts:
            load_post()
        if settings.node_address:
            split_address(settings.node_address)
        if settings.url:
            yield "ok", f"The store is {', '.join(one.label for one in self._context.store.databases)}."
        else:
            yield (
                "ok",
                "wheel_url is not set, so a node keeps a SQLite file of its own, which is not checked.",
            )

    def _entries(self) -> Results:
        entries, drafter = self._read_entries(), Drafter(self._context)
        for entry in entries:
            if isinstance(entry, WheelError):
                yield "error", str(entry)
                continue
            what, policy = f"Schedule {entry.name!r}", read_policy(entry.policy)
            call = Call.from_text(entry.call)
            self._from_code.append(entry)
            self._uses.append(Use(f"schedule {entry.name!r}", entry.task, call.options | policy.options))
            for surprise in surprises(read_calendar(entry.calendar)):
                yield "warning", f"{what}: {surprise}"
            try:
                # What is stored of the arguments of an entry that needs its code only describes them.
                if not (entry.needs_code and entry.task in self._app.tasks):
                    drafter.check_task(entry.task, call, policy.external)
            except InvalidError as error:
                yield "warning", f"{what}: {error}"
        if len(self._uses) == len(entries):
            yield "ok", f"All entries in code are valid ({len(entries)})."

    def _broker(self) -> Results:
        with closing(Publisher(self._app)) as publisher:
            publisher.ping()
        yield "ok", f"{label_of_broker(self._app.connection_for_write())} answers."
        for level, text in broker_problems(self._app, self._context.settings):
            if level == "error":
                self._failed.add("broker")
            yield level, text

    def _priorities(self) -> Results:
        return [("warning", one) for one in priority_problems(self._app, self._context.settings, self._uses)]

    def _database(self, database: Database) -> Results:
        label, path = database.label, Path(str(database.url.database))
        if database.url.get_backend_name() == "sqlite" and not path.exists():
            if path.parent.is_dir():
                yield "warning", f"{label} does not exist yet. Start a node, which creates it."
            else:
                yield "error", f"The folder {path.parent} does not exist. Create it, or change wheel_url."
            return
        with database.connect_as_it_is() as connection:
            driver_of(connection.dialect.name).refuse_if_unfit(connection, label)
            if connection.scalar(select(IsReadOnly())):
                raise read_only_error(label)
            version = migrations.stored_version(connection)
            skew_s = database.skew_us(connection) / SECOND_US
            is_too_new = migrations.is_too_new(connection)
            is_current = not is_too_new and (version or "") >= migrations.HEAD
            is_set_up = is_current and nodes.has_namespace(connection, database)
        if abs(skew_s) > _MOST_SKEW_S:
            yield "warning", (
                f"This host's clock is {abs(skew_s):.1f} s {'ahead of' if skew_s > 0 else 'behind'} that of "
                f"{label}. Runs are sent by the database's clock, but Celery judges eta and expires by each "
                "host's. Keep both in time with NTP."
            )  # fmt: skip
        if not is_set_up and not is_too_new:
            yield "warning", (
                f"{label} answers, but has no tables of version {migrations.HEAD} for the namespace "
                f"{database.namespace!r}. Start a node, or run `celery wheel migrate`."
            )  # fmt: skip
            return
        # This refuses newer tables, and a database of another store.
        with database.connect() as connection:
            nodes.check_app(connection, database, self._app.main)
            database.try_writing(connection)
        self._in_use.append(database)
        yield "ok", f"{label} answers, and its tables have version {version}."

    def _whole_list(self) -> Results:
        emptied = [database for database in self._context.store.databases if database not in self._in_use]
        return [("error", str(placement.emptied(database))) for database in emptied]

    def _cluster(self) -> Iterator[Finding]:
        """Report the overview's verdict, with the nodes and pools that are in order."""
        facts = Overview(self._context).facts()
        self._live = facts.nodes
        for node in facts.nodes:
            if not node.status.problem:
                yield Finding("nodes", "ok", f"{node.id} is ready, and owns {node.partitions} partitions.")
        for pool in facts.pools:
            if pool.workers:
                yield Finding("pools", "ok", f"Pool {pool.name!r} has a worker.")
        for concern in concerns(facts):
            subject = KINDS[concern.kind].subject
            texts = self._flagged() if concern.kind == "flagged_schedules" else [concern.text]
            yield from (Finding(subject, "warning", text) for text in texts)

    def _flagged(self) -> Iterator[str]:
        flagged = Schedules(self._context).list(state="flagged", limit=_MOST_FLAGGED)
        for schedule in flagged:
            yield f"Schedule {schedule.name!r} is flagged. {schedule.error}"
        if len(flagged) == _MOST_FLAGGED:
            yield "More may be flagged. Run `celery wheel schedules list --state flagged`."

    def _crons(self) -> Results:
        described = [row for one in self._in_use for row in one.call(crons.active_schedules)]
        described += ((one.name, one.calendar, one.policy) for one in self._from_code)
        found: Results = [("warning", text) for text in crons.problems(described)]
        return found or [("ok", "Sentry Crons can watch every schedule that it is meant to.")]

    def _zookeeper(self) -> Results:
        settings = self._context.settings
        found = probe(settings)
        if found.session_timeout_s != settings.session_timeout:
            yield "warning", (
                f"wheel_session_timeout is {settings.session_timeout:g} s, but ZooKeeper grants "
                f"{found.session_timeout_s:g} s. Ask for that, or change the server's limits on sessions."
            )  # fmt: skip
        stray = [one.id for one in self._live or () if one.id not in found.members and not one.status.problem]
        if stray:
            yield "warning", (
                f"{', '.join(stray)} uses this store but is not at {found.path} in ZooKeeper. "
                "Unless it has just started or died, give it the same wheel_zookeeper as the others."
            )  # fmt: skip
        store_id = None if self._live is None else self._context.store.id
        if found.store_id not in (None, store_id) and "database" not in self._failed:
            yield "error", (
                f"The nodes at {found.path} use another database. Give all nodes of an app the same "
                "wheel_url, and each app its own wheel_namespace or its own path in wheel_zookeeper."
            )  # fmt: skip
        else:
            yield "ok", f"{found.path} answers. Its leader is {found.leader or 'nobody'}."
