"""Writes a run's state. No other module does, so every change obeys the table in `runs.rules.moves`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, case, literal_column, select, text, update

from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.runs.rules.attempts import AttemptRecord, overwritten
from celery_wheel.runs.rules.moves import MOVES, Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import attempts
from celery_wheel.runs.sql.rows import IS_LISTED
from celery_wheel.store.schema import runs

_UNLOCKED = select(runs.c.id).where(IS_LISTED).with_for_update(skip_locked=True).correlate(None)
# MySQL cannot select from the table that it updates. It can join to it, and must be told to read this side first.
_UNLOCKED_FIRST = text(
    f"(SELECT id AS free_id FROM {runs.name} FORCE INDEX (PRIMARY) WHERE id IN :ids AND namespace = :space "
    "FOR UPDATE SKIP LOCKED) AS free STRAIGHT_JOIN"
).bindparams(bindparam("ids", expanding=True))


class MoveStatement:
    """One update that makes a move on many runs, and passes over those whose state does not allow it.

    Make it once, at import. `conditions` narrow it further, and `values` are set along with the state. With
    `skip_locked` it also passes over runs that another transaction has locked, in place of waiting for them.
    """

    def __init__(
        self, move: Move, *conditions: ColumnElement[bool], skip_locked: bool = False, **values: Any
    ) -> None:
        # As literals, which SQLAlchemy need not expand again at each call.
        is_allowed = runs.c.state.in_([literal_column(f"'{state}'") for state in move.sources])
        statement = using(update(runs), runs).where(is_allowed, *conditions)
        statement = statement.values(**values, state=literal_column(f"'{move.target}'"))
        self._statement = self._in_mysql = statement.where(IS_LISTED)
        if skip_locked:
            self._statement = statement.where(runs.c.id.in_(_UNLOCKED))
            self._in_mysql = statement.prefix_with(_UNLOCKED_FIRST).where(
                runs.c.id == literal_column("free_id")
            )

    def apply(
        self,
        connection: Connection,
        database: Database,
        ids: Iterable[str],
        trace_ids: Mapping[str, str] | None = None,
        /,
        **parameters: Any,
    ) -> int:
        """Move these runs, and return how many moved. A parameter that is named for a column sets it.

        `trace_ids` gives some of the runs, by their ids, each its own `trace_id`.
        """
        if "state" in parameters:
            raise ValueError("A run's state is set only by its move.")
        parameters["space"] = database.namespace
        statement = self._in_mysql if connection.dialect.name in ("mysql", "mariadb") else self._statement
        if trace_ids:
            statement = statement.values(trace_id=case(dict(trace_ids), value=runs.c.id))
        return sum(
            connection.execute(statement, {"ids": some, **parameters}).rowcount
            for some in chunks(sorted(ids))
        )


def save(
    connection: Connection,
    changes: Sequence[tuple[RunRecord, RunRecord]],
    reports: Sequence[tuple[str, AttemptRecord]] = (),
) -> None:
    """Write runs that each change in their own way, given as they were read and as they are to be.

    The caller must have locked them, so the table of moves is checked here and not by the database. An attempt
    that its row would forget is logged, and so are `reports`, each of which is given with the id of its run.
    """
    for before, after in changes:
        if after.state != before.state and after.state not in MOVES[before.state]:
            raise ValueError(f"Run {before.id} cannot move from {before.state} to {after.state}.")
    forgotten = [(before.id, one) for before, after in changes if (one := overwritten(before, after))]
    attempts.add(connection, [*forgotten, *reports])
    # A stored result is not read with its run, so it must not be written back along with another's.
    _write(connection, [(before, after) for before, after in changes if after.result is not None])
    _write(connection, [(before, after) for before, after in changes if after.result is None])


def _write(connection: Connection, changes: Sequence[tuple[RunRecord, RunRecord]]) -> None:
    """Write the columns that differ in any of the runs."""
    old = zip(*(before for before, _ in changes), strict=True)
    new = zip(*(after for _, after in changes), strict=True)
    columns = {name: now for name, was, now in zip(RunRecord._fields, old, new, strict=False) if was != now}
    if columns:
        columns["id"] = tuple(before.id for before, _ in changes)
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        update_rows(connection, runs, rows)
