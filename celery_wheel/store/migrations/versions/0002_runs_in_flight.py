"""Columns for runs in flight and their turns, and tables for revocations and key locks.

It only adds what is nullable or has a default, so the code of revision 0001 goes on working beside it.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from celery_wheel.store.schema import LONG_TEXT, Name, word

revision = "0002"
down_revision = "0001"

_OPTIONS: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_row_format": "DYNAMIC",
}
# PostgreSQL indexes so many rows in a moment.
_FEW_ROWS = 10_000


def upgrade() -> None:
    _add_columns("schedules", sa.Column("turn_us", sa.BigInteger), sa.Column("has_held_runs", sa.Boolean))
    _add_columns(
        "runs",
        sa.Column("start_by_us", sa.BigInteger),
        sa.Column("expires_after_us", sa.BigInteger),
        sa.Column("exclusive", sa.Boolean),
        sa.Column("held_by", word(10)),
        sa.Column("own_retry_attempt", sa.Integer),
        sa.Column("resends", sa.Integer, nullable=False, server_default="0"),
        sa.Column("deaths", sa.Integer, nullable=False, server_default="0"),
        sa.Column("redelivered", sa.Boolean),
        sa.Column("stopping_until_us", sa.BigInteger),
    )
    _add_table(
        "revocations",
        sa.Column("namespace", word(64), nullable=False),
        sa.Column("id", word(36), primary_key=True),
        sa.Column("partition", sa.SmallInteger, nullable=False),
        sa.Column("run", word(36), nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("action", word(10), nullable=False),
        sa.Column("look_us", sa.BigInteger, nullable=False),
    )
    _add_table(
        "key_locks",
        sa.Column("namespace", word(64), primary_key=True),
        sa.Column("digest", word(32), primary_key=True),
        sa.Column("used_us", sa.BigInteger, nullable=False),
        sa.Column("run", word(36)),
    )
    _add_index("key_locks", "used", "used_us")
    _add_table(
        "blackouts",
        sa.Column("namespace", word(64), primary_key=True),
        sa.Column("name", Name(255), primary_key=True),
        sa.Column("periods", sa.Text, nullable=False),
        sa.Column("changed_us", sa.BigInteger, nullable=False),
    )
    _add_table(
        "blackout_uses",
        sa.Column("namespace", word(64), primary_key=True),
        sa.Column("schedule", Name(255), primary_key=True),
        sa.Column("blackout", Name(255), primary_key=True),
        sa.Column("partition", sa.SmallInteger, nullable=False),
    )
    _add_index("blackout_uses", "blackout", "blackout", "namespace")
    _add_monitoring()

    for table, time in (("runs", "due_us"), ("workflow_runs", "created_us")):
        _add_columns(table, sa.Column("group", Name(255)))
        _add_index(table, "group", "group", "namespace", time, unless_null="group")
    _add_columns("workflow_runs", sa.Column("parent", word(36)), sa.Column("trace", sa.Text))
    _add_columns(
        "runs",
        sa.Column("trace_id", word(32)),
        sa.Column("trace", sa.Text),
        sa.Column("attempt_log", sa.LargeBinary().with_variant(mysql.MEDIUMBLOB(), "mysql")),
    )
    _add_index("runs", "task", "task", "namespace", "due_us")
    _add_columns("partitions", sa.Column("holds_version", sa.BigInteger))
    _add_table(
        "holds",
        sa.Column("namespace", word(64), primary_key=True),
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("kind", word(10), nullable=False),
        sa.Column("name", Name(255)),
        sa.Column("note", sa.Text, nullable=False),
        sa.Column("until_us", sa.BigInteger),
    )

    _add_limits()

    # The first release reads this table as it starts, and would migrate if it were missing or empty.
    _add_table("version", sa.Column("version_num", sa.String(32), primary_key=True))
    version = sa.table("celery_wheel_version", sa.column("version_num"))
    if op.get_bind().scalar(sa.select(version)) is None:
        op.execute(version.insert().values(version_num="0001"))


def _add_monitoring() -> None:
    _add_table(
        "expectations",
        sa.Column("namespace", word(64), nullable=False),
        sa.Column("run", word(36), primary_key=True),
        sa.Column("keyword", word(16), primary_key=True),
        sa.Column("partition", sa.SmallInteger, nullable=False),
        sa.Column("by_us", sa.BigInteger, nullable=False),
        sa.Column("is_broken", sa.Boolean, nullable=False),
    )
    _add_index("expectations", "by", "namespace", "by_us")
    _add_table(
        "incidents",
        sa.Column("namespace", word(64), nullable=False),
        sa.Column("id", word(36), primary_key=True),
        sa.Column("partition", sa.SmallInteger, nullable=False),
        sa.Column("kind", word(10), nullable=False),
        sa.Column("at_us", sa.BigInteger, nullable=False),
        sa.Column("task", Name(255), nullable=False),
        sa.Column("due_us", sa.BigInteger, nullable=False),
        sa.Column("schedule", Name(255)),
        sa.Column("run", word(36)),
        sa.Column("cause", Name(255)),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("is_gathered", sa.Boolean, nullable=False),
    )
    _add_index("incidents", "kind", "kind", "namespace", "at_us")
    _add_index("incidents", "gathered", "is_gathered", "namespace", "at_us")
    _add_table(
        "alerts",
        sa.Column("namespace", word(64), primary_key=True),
        sa.Column("partition", sa.SmallInteger, primary_key=True, autoincrement=False),
        sa.Column("next_us", sa.BigInteger, nullable=False),
        sa.Column("message", word(36)),
        sa.Column("begun_us", sa.BigInteger),
        sa.Column("digest", LONG_TEXT),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
    )
    _add_table(
        "kept_runs",
        sa.Column("namespace", word(64), primary_key=True),
        sa.Column("schedule", Name(255), primary_key=True),
        sa.Column("partition", sa.SmallInteger, nullable=False),
        sa.Column("runs", sa.Text, nullable=False),
    )


def _add_limits() -> None:
    def in_partition_0() -> sa.Column[int]:
        return sa.Column("partition", sa.SmallInteger, nullable=False, server_default="0")

    _add_table(
        "limits",
        sa.Column("namespace", word(64), primary_key=True),
        sa.Column("name", word(64), primary_key=True),
        in_partition_0(),
        sa.Column("seen_us", sa.BigInteger, nullable=False),
    )
    _add_table(
        "limit_keys",
        sa.Column("namespace", word(64), nullable=False),
        sa.Column("digest", word(32), primary_key=True),
        in_partition_0(),
        sa.Column("limit_name", word(64), nullable=False),
        sa.Column("key", Name(255)),
        sa.Column("running", sa.Integer, nullable=False),
        sa.Column("reserved", sa.Integer, nullable=False),
        sa.Column("waiting", sa.BigInteger, nullable=False),
        sa.Column("next_start_us", sa.BigInteger, nullable=False),
        sa.Column("look_us", sa.BigInteger),
    )
    _add_index("limit_keys", "look", "look_us", unless_null="look_us")
    _add_table(
        "limit_places",
        sa.Column("namespace", word(64), nullable=False),
        sa.Column("ticket", word(48), primary_key=True),
        in_partition_0(),
        sa.Column("needs", sa.Text, nullable=False),
        sa.Column("rank", sa.SmallInteger, nullable=False),
        sa.Column("since_us", sa.BigInteger, nullable=False),
        sa.Column("state", word(10), nullable=False),
        sa.Column("shares", sa.SmallInteger, nullable=False),
        sa.Column("round", sa.BigInteger, nullable=False),
        sa.Column("worker", Name(255)),
        sa.Column("holder", word(48)),
        sa.Column("limit_name", word(64)),
        sa.Column("line", word(32)),
        sa.Column("lane", word(32)),
    )
    _add_index("limit_places", "holder", "holder", unless_null="holder")
    _add_index("limit_places", "oldest", "limit_name", "namespace", "since_us", unless_null="limit_name")
    _add_index("limit_places", "line", "line", "rank", "round", "since_us", "ticket", unless_null="line")
    _add_index("limit_places", "lane", "lane", "round", unless_null="lane")


# MySQL commits each statement, so after a crash some of these are already there.


def _add_columns(short_name: str, *columns: sa.Column[Any]) -> None:
    table = f"celery_wheel_{short_name}"
    present = {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}
    for column in columns:
        if column.name not in present:
            op.add_column(table, column)


def _add_table(short_name: str, *columns: sa.Column[Any]) -> None:
    table = f"celery_wheel_{short_name}"
    if not sa.inspect(op.get_bind()).has_table(table):
        op.create_table(table, *columns, **_OPTIONS)


def _add_index(short_name: str, purpose: str, *columns: str, unless_null: str | None = None) -> None:
    table = f"celery_wheel_{short_name}"
    if not sa.inspect(op.get_bind()).has_index(table, f"{table}_{purpose}") and not _would_block(table):
        where = None if unless_null is None else sa.column(unless_null).is_not(None)
        op.create_index(
            f"{table}_{purpose}", table, list(columns), postgresql_where=where, sqlite_where=where
        )


def _would_block(table: str) -> bool:
    """Whether indexing a table here would keep others out of it for long. `migrations.indexes` then does that."""
    connection = op.get_bind()
    beyond_few = sa.select(sa.literal(1)).select_from(sa.table(table)).offset(_FEW_ROWS).limit(1)
    return connection.dialect.name == "postgresql" and connection.scalar(beyond_few) is not None
