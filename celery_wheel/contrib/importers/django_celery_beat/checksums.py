"""Finding the rows of a table that have changed, by checksums that the database works out.

Rows are summed in blocks of neighbouring ids. A look at an unchanged table brings back one line for each block, and
only the blocks whose sums differ are then listed.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Engine, Table, Text, cast, event, func, or_, select
from sqlalchemy.sql import ColumnElement

from celery_wheel.db.queries import chunks

_BLOCK_ROWS = 128


class Checksums(NamedTuple):
    """The checksums of a row or a block: of the columns that any save changes, and of all that matter."""

    quick: int
    full: int


class ChangeFinder:
    """Finds changed rows by remembering one table's checksums. To its first look, every row has changed."""

    def __init__(self, table: Table, quick: Sequence[str] = (), ignored: Sequence[str] = ()) -> None:
        self._id = table.c.id
        self._full = [column for column in table.c if column.name not in ignored]
        self._quick = [table.c[name] for name in quick] or self._full
        self._blocks: dict[int, dict[int, Checksums]] = {}
        self._sums: dict[int, Checksums] = {}

    def changed_ids(self, connection: Connection, thorough: bool) -> list[int]:
        """List the rows that were added, changed or deleted since the last look. Only a thorough one sees all."""
        block = (self._id - self._id % _BLOCK_ROWS).label("block")
        total = func.sum(_checksum(connection, self._full if thorough else self._quick))
        sums = dict(connection.execute(select(block, total).group_by("block")).tuples().all())
        known = {first: one.full if thorough else one.quick for first, one in self._sums.items()}
        differing = [first for first in sums.keys() | known.keys() if sums.get(first) != known.get(first)]
        # All is read before anything is remembered, so that a failure loses no change.
        blocks, changed = self._list(connection, sorted(differing)), []
        for first in differing:
            old, new = self._blocks.pop(first, {}), blocks.get(first, {})
            self._sums.pop(first, None)
            changed += [id for id in old.keys() | new.keys() if old.get(id) != new.get(id)]
            if new:
                self._blocks[first] = new
                self._sums[first] = Checksums(*map(sum, zip(*new.values(), strict=True)))
        return changed

    def is_as_seen(self, connection: Connection, id: int) -> ColumnElement[bool]:
        """Make the condition that a row has not changed since the last look."""
        seen = self._blocks.get(id - id % _BLOCK_ROWS, {}).get(id)
        return (self._id == id) & (_checksum(connection, self._full) == (seen.full if seen else None))

    def _list(self, connection: Connection, firsts: Sequence[int]) -> dict[int, dict[int, Checksums]]:
        query = select(self._id, _checksum(connection, self._quick), _checksum(connection, self._full))
        blocks: dict[int, dict[int, Checksums]] = defaultdict(dict)
        for some in chunks(firsts, 50):
            within = or_(*(self._id.between(first, first + _BLOCK_ROWS - 1) for first in some))
            for id, quick, full in connection.execute(query.where(within)):
                blocks[id - id % _BLOCK_ROWS][id] = Checksums(quick, full)
        return blocks


def prepare_checksums(engine: Engine) -> None:
    """Give SQLite the checksum that it lacks."""
    if engine.dialect.name == "sqlite":

        @event.listens_for(engine, "connect")
        def add_function(raw: Any, _: object) -> None:
            raw.create_function("row_checksum", -1, lambda *values: zlib.crc32(repr(values).encode()))


def _checksum(connection: Connection, columns: Sequence[ColumnElement[Any]]) -> ColumnElement[int]:
    match connection.dialect.name:
        case "mysql":
            return func.crc32(func.json_array(*columns))
        case "postgresql":
            return func.hashtext(cast(func.row(*columns), Text))
    return func.row_checksum(*columns)
