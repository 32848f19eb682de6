"""SQL expressions that each kind of database spells in its own way."""

from typing import Any

from sqlalchemy import BigInteger, Boolean
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

# MariaDB 12 gives read_only as a word. Aurora's readers set only innodb_read_only.
MYSQL_IS_READ_ONLY = "(CAST(@@global.read_only AS CHAR) NOT IN ('0', 'OFF') OR @@global.innodb_read_only)"


class DatabaseNow(FunctionElement[int]):
    """The time by the database's clock, in microseconds since 1970."""

    type = BigInteger()
    inherit_cache = True


@compiles(DatabaseNow)
def _now(_: DatabaseNow, compiler: Any, **__: object) -> str:
    return {
        "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
        "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)",
        "sqlite": "wheel_now_us()",
    }[compiler.dialect.name]


class Checksum(FunctionElement[int]):
    """A 32-bit checksum of some text. SQLite has none, and gives NULL."""

    type = BigInteger()
    inherit_cache = True


@compiles(Checksum)
def _checksum(element: Checksum, compiler: Any, **options: object) -> str:
    form = {"mysql": "CRC32({})", "postgresql": "hashtext({})", "sqlite": "NULL"}[compiler.dialect.name]
    return form.format(compiler.process(element.clauses, **options))


class IsReadOnly(FunctionElement[bool]):
    """Whether the server refuses writes, as a replica or a former primary does."""

    type = Boolean()
    inherit_cache = True


@compiles(IsReadOnly)
def _is_read_only(_: IsReadOnly, compiler: Any, **__: object) -> str:
    return {
        "mysql": MYSQL_IS_READ_ONLY,
        "postgresql": "(current_setting('transaction_read_only') = 'on')",
        "sqlite": "0",
    }[compiler.dialect.name]
