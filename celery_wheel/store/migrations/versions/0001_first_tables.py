"""The first tables. This file never changes: a change to the schema is a new revision."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from celery_wheel.store.schema import Name, word

revision = "0001"
down_revision = None

NAME, ID, TEXT, BOOL = Name(255), word(36), sa.Text(), sa.Boolean()
SMALL, INT, BIG = sa.SmallInteger(), sa.Integer(), sa.BigInteger()
LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
LONG_BYTES = sa.LargeBinary().with_variant(mysql.MEDIUMBLOB(), "mysql")


def upgrade() -> None:
    # fmt: off
    _table(
        "namespaces", "namespace",
        _required("store_id", ID), _required("position", SMALL), _required("databases", SMALL),
        _required("state", word(10), "ready"), _optional("move", word(32)), _optional("mover", word(40)),
        _optional("app", NAME), _optional("authority", NAME), _required("mishap_us", BIG, "0"),
    )

    _table(
        "partitions", "namespace partition",
        _required("partition", SMALL), _optional("owner", NAME), _required("epoch", BIG, "0"),
    )

    _table(
        "nodes", "namespace id",
        _required("id", NAME), _required("started_us", BIG), _required("defined_us", BIG),
        _required("seen_us", BIG), _required("expires_us", BIG), _required("report", TEXT),
    )

    _table(
        "workers", "namespace id",
        _required("id", NAME), _required("started_us", BIG), _required("seen_us", BIG),
        _required("expires_us", BIG), _required("report", LONG_TEXT),
    )

    _table(
        "samples", "namespace at_us node",
        _required("at_us", BIG), _required("node", NAME), _required("sent", INT), _required("missed", BIG),
        _required("median_lateness_us", BIG), _required("p99_lateness_us", BIG),
    )

    _table(
        "schedules", "namespace name",
        _required("name", NAME), _required("partition", SMALL), _optional("group", NAME),
        _required("task", NAME), _required("calendar", TEXT), _required("policy", TEXT),
        _required("call", LONG_TEXT), _required("rank", SMALL), _required("live", BOOL),
        _required("created_us", BIG), _required("changed_us", BIG), _optional("note", TEXT),
        _optional("retired_us", BIG), _optional("error", TEXT), _required("failures", INT, "0"),
        _required("state", word(10)), _optional("due_us", BIG), _optional("last_us", BIG),
        _required("fired", BIG), _required("missed", BIG), _required("skipped", BIG),
        _optional("look_us", BIG),
    )
    _index("schedules", "group", "group namespace name", without_null="group")
    _index("schedules", "look", "rank namespace look_us name partition", without_null="look_us")
    _index("schedules", "state", "state namespace name")
    _index("schedules", "task", "task namespace name")

    _table(
        "groups", "namespace name",
        _required("name", NAME),
    )

    _table(
        "imports", "namespace name",
        _required("name", NAME), _required("partition", SMALL), _required("source", word(32)),
        _required("digest", word(32)), _required("paused", BOOL),
    )

    _table(
        "runs", "id",
        _required("id", ID), _required("partition", SMALL), _required("rank", SMALL),
        _required("attempt", INT), _required("due_us", BIG), _optional("schedule", NAME),
        _optional("shard", INT), _required("task", NAME), _required("policy", TEXT),
        _optional("call", LONG_TEXT), _required("live", BOOL), _optional("message", LONG_BYTES),
        _optional("retry_message", LONG_BYTES), _optional("retry_attempt", INT),
        _optional("replayed_attempt", INT),
        _required("retried", INT, "0"), _optional("acks_late", BOOL), _optional("is_part", BOOL),
        _optional("task_id", NAME), _optional("key", NAME), _optional("pending", BOOL),
        _required("state", word(10)), _optional("look_us", BIG), _optional("queue", NAME),
        _optional("worker", NAME), _required("created_us", BIG), _optional("sent_us", BIG),
        _optional("started_us", BIG), _optional("finished_us", BIG), _optional("error", TEXT),
        _optional("workflow_run", ID), _optional("step", NAME), _optional("counted", word(10)),
        _optional("result", LONG_TEXT),
    )
    _index("runs", "key", "key namespace pending", unique=True, without_null="key")
    _index("runs", "look", "rank namespace look_us id partition", without_null="look_us")
    _index("runs", "schedule", "schedule namespace due_us", without_null="schedule")
    _index("runs", "state", "state namespace due_us id schedule")
    _index("runs", "task_id", "task_id", without_null="task_id")

    _table(
        "workflows", "namespace name",
        _required("name", NAME), _required("version", INT), _required("graph", LONG_TEXT),
        _optional("group", NAME), _required("changed_us", BIG),
    )

    _table(
        "workflow_runs", "id",
        _required("id", ID), _required("partition", SMALL), _required("workflow", NAME),
        _required("version", INT), _required("graph", LONG_TEXT), _required("input", LONG_TEXT),
        _optional("key", NAME), _optional("schedule", NAME), _required("created_us", BIG),
        _required("state", word(10)), _required("tallies", LONG_TEXT), _optional("finished_us", BIG),
        _optional("error", TEXT),
    )
    _index("workflow_runs", "key", "key namespace workflow", unique=True)
    _index("workflow_runs", "state", "state namespace created_us")
    _index("workflow_runs", "workflow", "workflow namespace created_us")

    _table(
        "spent", "id",
        _required("id", ID), _required("partition", SMALL), _required("pruned_us", BIG),
    )
    _index("spent", "pruned", "pruned_us")
    # fmt: on


# MySQL commits each statement, so after a crash some tables and indexes are already there.


def _table(short_name: str, key: str, *columns: sa.Column[Any]) -> None:
    name = f"celery_wheel_{short_name}"
    if not sa.inspect(op.get_bind()).has_table(name):
        parts = (_required("namespace", word(64)), *columns, sa.PrimaryKeyConstraint(*key.split()))
        op.create_table(
            name, *parts, mysql_engine="InnoDB", mysql_charset="utf8mb4", mysql_row_format="DYNAMIC"
        )


def _index(short_name: str, purpose: str, columns: str, unique: bool = False, without_null: str = "") -> None:
    table = f"celery_wheel_{short_name}"
    if not sa.inspect(op.get_bind()).has_index(table, f"{table}_{purpose}"):
        where = sa.column(without_null).is_not(None) if without_null else None
        op.create_index(
            f"{table}_{purpose}",
            table,
            columns.split(),
            unique=unique,
            postgresql_where=where,
            sqlite_where=where,
        )


def _required(name: str, kind: Any, default: str | None = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default, autoincrement=False)


def _optional(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind)
