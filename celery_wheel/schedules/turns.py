"""The SQL by which a schedule with an `overlap` policy runs one occurrence at a time, however each was made.

Every decision is made while the schedule's row is locked. What may be in flight is found without reading the
schedule's history: it is due at or after the last firing, or at the schedule's `turn_us`, which a trigger, replay,
retry or backfill sets as it takes its turn. A run whose turn has not come stays waiting, and is called held.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, func, select, update

from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, together, using
from celery_wheel.runs.rules.record import RunKind, RunRecord
from celery_wheel.runs.rules.states import GRACE_US, UNFINISHED
from celery_wheel.runs.sql import rows
from celery_wheel.schedules.rules.timetable import HELD_RECHECK_US, Previous
from celery_wheel.schedules.rules.turns import is_in_flight, takes_turns, whose_turn
from celery_wheel.schedules.sql import IS_NAMED
from celery_wheel.store.schema import runs, schedules

# Only the first in line is looked at every second. The others are woken when they become the first.
_BEHIND_RECHECK_US = 600 * SECOND_US
_RECHECK_PER_SHARD_US = 1000

_POLICIES = using(select(*schedules.c["name", "calendar", "policy"]), schedules).where(IS_NAMED)
_LOCK = using(select(schedules.c.name, schedules.c.has_held_runs), schedules).where(IS_NAMED)
_OF_SCHEDULE = (runs.c.schedule == schedules.c.name) & (runs.c.namespace == schedules.c.namespace)
_LAST_US = func.coalesce(schedules.c.last_us, 0)
_STANDING = ("id", "schedule", "due_us", "shard", "state", "sent_us", "finished_us", "stopping_until_us")
_RECENT = together(
    using(using(select(*runs.c[_STANDING]), schedules), runs, "schedule")
    .join_from(schedules, runs, _OF_SCHEDULE & is_recent)
    .where(IS_NAMED)
    for is_recent in (
        runs.c.due_us >= _LAST_US,
        (runs.c.due_us == schedules.c.turn_us) & (schedules.c.turn_us < _LAST_US),
    )
)
_UPDATE_RUNS = using(update(runs), runs).where(rows.IS_LISTED)


def previous_runs(
    connection: Connection,
    database: Database,
    names: Sequence[str],
    now_us: int,
    except_ids: Collection[str] = (),
) -> tuple[dict[str, Previous], dict[str, list[str]]]:
    """Return how the latest runs of each locked schedule stand, and the ids of the unfinished ones."""
    previous, unfinished = {}, {}
    for name, recent in _recent(connection, database, names).items():
        its = [run for run in recent if run.id not in except_ids]
        unfinished[name] = [run.id for run in its if run.state in UNFINISHED]
        is_busy = bool(unfinished[name]) or any(is_in_flight(run, now_us) for run in its)
        previous[name] = Previous(is_busy, max((run.finished_us or 0 for run in its), default=0) or None)
    return previous, unfinished


def admit(
    connection: Connection, database: Database, due: Sequence[RunRecord], now_us: int
) -> list[RunRecord]:
    """Return those of some locked, due runs that may be sent now, and hold the others.

    A run whose schedule another transaction is changing is neither, and so is still due afterwards.
    """
    asking = defaultdict(list)
    for run in due:
        if run.schedule is not None and run.kind is not RunKind.PART and not is_in_flight(run, now_us):
            asking[run.schedule].append(run)
    if not (names := _exclusive(connection, database, list(asking))):
        return list(due)
    has_held = dict(_by_name(connection, database, _LOCK.with_for_update(skip_locked=True), names))
    in_flight = _in_flight(connection, database, list(has_held), now_us)
    turns = {name: whose_turn(in_flight.get(name, ()), asking[name]) for name in has_held}
    going = {run.id for its in turns.values() for run in its}
    held = [run for name in has_held for run in asking[name] if run.id not in going]

    _give_turns(connection, database, {name: its[0].due_us for name, its in turns.items() if its})
    _update_runs(connection, database, going, held_by=None, exclusive=True)
    behind_us = now_us + _BEHIND_RECHECK_US
    _update_runs(connection, database, [run.id for run in held], held_by="overlap", next_check_us=behind_us)
    lined_up = {run.schedule for run in held}
    _note_held(connection, database, [name for name in has_held if name in lined_up], True)
    for name in has_held:
        if has_held[name] or name in lined_up:
            wake_next(connection, database, name, now_us, HELD_RECHECK_US)
    staying = {run.id for name in names for run in asking[name]} - going
    return [run for run in due if run.id not in staying]


def hold_replacements(
    connection: Connection, database: Database, new: Sequence[RunRecord], now_us: int
) -> set[str]:
    """Store as held those new runs whose schedule still has a replaced task executing, and return their ids.

    Call it after the replaced runs are cancelled, and before the locked schedules are moved on.
    """
    stopping = _in_flight(connection, database, list({run.schedule or "" for run in new}), now_us)
    held = [run for run in new if run.schedule in stopping]
    _give_turns(connection, database, {name: its[0].due_us for name, its in stopping.items()})
    _note_held(connection, database, list(stopping), True)
    again_us = now_us + HELD_RECHECK_US
    rows.insert(connection, database, held, now_us, held_by="overlap", next_check_us=again_us)
    return {run.id for run in held}


def take_turn(connection: Connection, database: Database, run: RunRecord, now_us: int) -> bool:
    """Let a finished occurrence run again without being sent, if no other is in flight. Returns whether it may."""
    if run.schedule is None or not _exclusive(connection, database, [run.schedule]):
        return True
    _by_name(connection, database, _LOCK.with_for_update(), [run.schedule])
    in_flight = _in_flight(connection, database, [run.schedule], now_us).get(run.schedule, ())
    if is_free := bool(whose_turn([other for other in in_flight if other.id != run.id], [run])):
        _give_turns(connection, database, {run.schedule: run.due_us})
    return is_free


def wake_next(connection: Connection, database: Database, name: str, now_us: int, after_us: int = 0) -> None:
    """Have the oldest held occurrence of a locked schedule ask for its turn again, now or after a wait."""
    is_held = (runs.c.state == "waiting", runs.c.schedule == name, runs.c.held_by == "overlap")
    # Held runs were due already, so this passes over the many delays that are not.
    oldest = using(select(runs.c.due_us), runs, "state").where(runs.c.due_us < now_us + GRACE_US)
    oldest = oldest.where(database.rows_of(runs), *is_held).order_by(runs.c.due_us).limit(1)
    if (due_us := connection.scalar(oldest)) is None:
        _note_held(connection, database, [name], None)
        return
    shards = using(select(runs.c.id), runs, "schedule").where(database.rows_of(runs), runs.c.due_us == due_us)
    ids = list(connection.scalars(shards.where(*is_held).with_for_update(skip_locked=True)))
    at_us = now_us + (after_us and after_us + (len(ids) - 1) * _RECHECK_PER_SHARD_US)
    _update_runs(connection, database, ids, runs.c.next_check_us > at_us, next_check_us=at_us)


def _exclusive(connection: Connection, database: Database, names: Sequence[str]) -> list[str]:
    """Return the schedules that forbid an overlap. It is their policy now that counts, not an old run's copy."""
    found = _by_name(connection, database, _POLICIES, names)
    return [name for name, calendar, policy in found if takes_turns(calendar, policy)]


def _recent(connection: Connection, database: Database, names: Sequence[str]) -> dict[str, list[RunRecord]]:
    found = defaultdict(list)
    for some in chunks(names):
        for run in rows.records(connection.execute(_RECENT, {"names": some, "space": database.namespace})):
            found[run.schedule or ""].append(run)
    return found


def _in_flight(
    connection: Connection, database: Database, names: Sequence[str], now_us: int
) -> dict[str, list[RunRecord]]:
    return {
        name: its
        for name, recent in _recent(connection, database, names).items()
        if (its := [run for run in recent if is_in_flight(run, now_us)])
    }


def _give_turns(connection: Connection, database: Database, due_times: Mapping[str, int]) -> None:
    turns = [{"name": name, "turn_us": due_us} for name, due_us in due_times.items()]
    update_rows(connection, schedules, turns, namespace=database.namespace)


def _note_held(connection: Connection, database: Database, names: Sequence[str], flag: bool | None) -> None:
    named = [{"name": name} for name in names]
    update_rows(connection, schedules, named, namespace=database.namespace, has_held_runs=flag)


def _update_runs(
    connection: Connection, database: Database, ids: Collection[str], *conditions: Any, **values: Any
) -> None:
    for some in chunks(sorted(ids)):
        statement = _UPDATE_RUNS.where(*conditions).values(**values)
        connection.execute(statement, {"ids": some, "space": database.namespace})


def _by_name(connection: Connection, database: Database, query: Any, names: Sequence[str]) -> list[Any]:
    return [
        tuple(row)
        for some in chunks(sorted(names))
        for row in connection.execute(query, {"names": some, "space": database.namespace})
    ]
