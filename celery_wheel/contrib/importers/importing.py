"""From another scheduler's entries to the store."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.ids import partition_of
from celery_wheel.base.text import describe_error
from celery_wheel.context import Context
from celery_wheel.contrib.importers import receipts as imports
from celery_wheel.contrib.importers.adoption import Arrival, Past, Verdict, adopt
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.node.beat.chosen import scheduler_class_of
from celery_wheel.node.beat.entries import stored_name_of
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.applying import Progressed
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import Draft, StoredSchedule
from celery_wheel.schedules.schedule import Schedule
from celery_wheel.settings.connections import HTTP_TASK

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
    progressed: Progressed | None = None,
) -> list[Outcome]:
    """One transaction stores all that can be carried over. The outcomes are in the order of their names."""
    context = Context.of(app)
    store, in_code, drafter = context.store, _drafts_from_code(app), Drafter(context)
    arrivals = [_arrival(app, drafter, in_code, entry) for entry in entries]
    shares = store.spread(sorted(arrivals, key=lambda one: one.name), lambda one: partition_of(one.name))
    now_us = store.now_us()

    def share(connection: Connection, database: Database) -> list[Outcome]:
        receipts, outcomes = imports.receipts(connection, database, source), []
        hold = schedules.load if dry_run else schedules.lock
        for some in chunks(shares.get(database, ())):
            before = {one.definition.name: one for one in hold(connection, database, [a.name for a in some])}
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
                schedules.insert(connection, database, created, now_us)
                schedules.save(connection, database, changed, now_us)
                imports.save(connection, database, source, new_receipts)
            if progressed:
                progressed(len(some))
        # These are not deleted, or tidying up the old scheduler's data would take the schedules with it.
        gone = f"It is no longer in {source}. Delete it here if it should not run."
        return outcomes + [
            Outcome(one.definition.name, "unchanged", gone, shown)
            for one in schedules.load(connection, database, list(receipts))
            if not (shown := Schedule(one, now_us)).in_code
        ]

    return sorted(
        (one for part in store.transact(store.databases, share) for one in part), key=lambda o: o.name
    )


def _drafts_from_code(app: Any) -> dict[str, Draft]:
    """What a node would store at its start."""
    app.loader.import_default_modules()
    app.finalize()
    scheduler = scheduler_class_of(app)(app, lazy=True)
    scheduler.setup_schedule()
    return {local.draft.definition.name: local.draft for local in scheduler.schedule.locals()}


def _arrival(app: Any, drafter: Drafter, in_code: dict[str, Draft], entry: Foreign) -> Arrival:
    arrival = Arrival(stored_name_of(entry.name), entry.task, entry.past)
    if draft := in_code.get(arrival.name):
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
