"""From another scheduler's entries to the store."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection

from celery_wheel.base.errors import ConfigError, InvalidError
from celery_wheel.base.ids import partition_of
from celery_wheel.base.text import describe_error
from celery_wheel.cluster.sql import nodes
from celery_wheel.context import Context
from celery_wheel.contrib.importers import receipts as imports
from celery_wheel.contrib.importers.adoption import Arrival, Past, Verdict, adopt
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.node.beat.chosen import scheduler_class_of
from celery_wheel.node.beat.entries import stored_name_of
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.applying import ScheduleSync
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import FOLLOWED_GROUP
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import Draft, StoredSchedule
from celery_wheel.schedules.schedule import Schedule
from celery_wheel.schedules.syncing import Progressed
from celery_wheel.settings.connections import HTTP_TASK
from celery_wheel.store import migrations

# What reading an entry that was spoiled by hand can raise.
UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class Foreign(NamedTuple):
    """An entry of another scheduler."""

    name: str
    task: str | None
    past: Past
    # Gives the keywords of `put` but for name and task, or raises one of `UNREADABLE`.
    keywords: Callable[[], dict[str, Any]]
    # Why it would never be sent again, if so.
    obsolete: str | None = None


@dataclass(frozen=True)
class Outcome:
    """What an import has done with one entry, as the command shows it."""

    name: str
    verdict: Verdict
    note: str
    schedule: Schedule | None


def unreadable(name: str, error: Exception) -> Foreign:
    def keywords() -> dict[str, Any]:
        raise error

    return Foreign(name, None, Past(), keywords)


def import_entries(
    app: Any,
    source: str,
    entries: Sequence[Foreign],
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    prune: bool = False,
    progressed: Progressed | None = None,
) -> list[Outcome]:
    """Store all that can be carried over, in one transaction. The outcomes are in the order of their names.

    With `prune`, what was imported before and is gone from the source is deleted.
    """
    store, arrivals = Context.of(app).store, arrivals_of(app, entries)
    if dry_run and not all(map(_is_set_up, store.databases)):
        # Reading the store would make its tables.
        return preview(arrivals, store.clock.now_us())
    shares = store.spread(arrivals, lambda one: partition_of(one.name))
    now_us = store.now_us()
    hold = schedules.load if dry_run else schedules.lock

    def share(connection: Connection, database: Database) -> list[Outcome]:
        receipts, outcomes = imports.receipts(connection, database, source), []
        for some in chunks(shares.get(database, ())):
            before = {one.name: one for one in hold(connection, database, [a.name for a in some])}
            created, changed, new_receipts = list[StoredSchedule](), list[StoredSchedule](), {}
            for arrival in some:
                name = arrival.name
                old, old_receipt = before.get(name), receipts.pop(name, None)
                verdict, note, new, receipt = adopt(arrival, old, old_receipt, now_us, overwrite)
                outcomes.append(Outcome(name, verdict, note, new and Schedule(new, now_us)))
                if new is not None and new is not old:
                    (changed if old else created).append(new)
                if receipt is not None and receipt != old_receipt:
                    new_receipts[name] = receipt
            if not dry_run:
                edits = [(before[one.name], one) for one in changed]
                schedules.save_definitions(connection, database, edits, created, now_us)
                imports.save(connection, database, source, new_receipts)
            if progressed:
                progressed(len(some))
        return outcomes + gone(connection, database, list(receipts), {one.name for one in outcomes})

    def gone(
        connection: Connection, database: Database, names: list[str], present: set[str]
    ) -> list[Outcome]:
        if source == FOLLOWED_GROUP:
            names = list({*names, *schedules.names_in(connection, database, FOLLOWED_GROUP)} - present)
        found = [Schedule(one, now_us) for one in hold(connection, database, names)]
        found = [one for one in found if not one.in_code]
        if not prune:
            # Or tidying up the old scheduler's data would take the schedules with it.
            note = f"It is no longer in {source}. Use --prune if it should not run."
            return [Outcome(one.name, "unchanged", note, one) for one in found]
        ScheduleSync(connection, database, dry_run).delete([one.stored for one in found])
        if not dry_run:
            imports.remove(connection, database, names)
        return [Outcome(one.name, "deleted", f"It is no longer in {source}.", None) for one in found]

    return sorted(
        (one for part in store.transact(store.databases, share) for one in part), key=lambda o: o.name
    )


def arrivals_of(app: Any, entries: Sequence[Foreign]) -> list[Arrival]:
    """Check entries against the app, in the order of their names. One that is also in its code stays there."""
    in_code, drafter = drafts_from_code(app), Drafter(Context.of(app))
    arrivals = (arrival_of(app, drafter, entry, in_code.get(stored_name_of(entry.name))) for entry in entries)
    return sorted(arrivals, key=lambda one: one.name)


def preview(arrivals: Sequence[Arrival], now_us: int) -> list[Outcome]:
    """Say what an import into an empty store would do."""
    adoptions = ((one.name, adopt(one, None, None, now_us, overwrite=False)) for one in arrivals)
    return [
        Outcome(name, one.verdict, one.note, one.stored and Schedule(one.stored, now_us))
        for name, one in adoptions
    ]


def _is_set_up(database: Database) -> bool:
    """Whether a database has our tables and this namespace. It creates neither."""
    if database.url.get_backend_name() == "sqlite" and not Path(str(database.url.database)).exists():
        return False
    with database.connect_as_it_is() as connection:
        if (version := migrations.stored_version(connection)) is None:
            return False
        if version < migrations.HEAD:
            raise ConfigError(
                f"A dry run cannot read the older tables in {database.label}. Run `celery wheel migrate`."
            )
        return nodes.has_namespace(connection, database)


def drafts_from_code(app: Any) -> dict[str, Draft]:
    """List what a node would store at its start."""
    app.loader.import_default_modules()
    app.finalize()
    scheduler = scheduler_class_of(app)(app, lazy=True)
    scheduler.setup_schedule()
    return {local.draft.name: local.draft for local in scheduler.schedule.locals()}


def arrival_of(app: Any, drafter: Drafter, entry: Foreign, draft: Draft | None = None) -> Arrival:
    """Check one entry. `draft` is the entry of its name in the app's code, if there is one."""
    arrival = Arrival(stored_name_of(entry.name), entry.task, entry.past)
    if draft:
        return arrival._replace(draft=draft, note=f"It stays an entry in code.{_left_behind(entry, draft)}")
    if entry.name == entry.task == "celery.backend_cleanup":
        return arrival._replace(note="It is Celery's own entry, and this app needs none.", is_obsolete=True)
    try:
        keywords = entry.keywords()
        if entry.task not in app.tasks and entry.task != HTTP_TASK:
            keywords["external"] = True
            arrival = arrival._replace(
                note=f"This app has no task {entry.task}, so it is marked as external."
            )
        draft = drafter.draft({**keywords, "name": arrival.name, "task": entry.task})
    except InvalidError as error:
        arrival = arrival._replace(note=str(error).removeprefix(f"Schedule {arrival.name!r}: "))
    except UNREADABLE as error:
        arrival = arrival._replace(note=f"It cannot be read. {describe_error(error)}")
    return arrival._replace(
        draft=draft, note=entry.obsolete or arrival.note, is_obsolete=bool(entry.obsolete)
    )


def _left_behind(entry: Foreign, in_code: Draft) -> str:
    """django-celery-beat's admin can limit the life of an entry from code, which here only the code can."""
    with suppress(*UNREADABLE):
        theirs, ours = entry.keywords(), read_policy(in_code.definition.policy)
        lost = [
            key for key in ("start_at", "end_at", "max_runs") if theirs.get(key) and not getattr(ours, key)
        ]
        if lost and not in_code.definition.needs_code:
            return f" To keep its limits, add {', '.join(f'{key}={theirs[key]}' for key in lost)} there."
    return ""
