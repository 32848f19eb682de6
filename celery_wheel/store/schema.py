"""The tables. Instants are microseconds since 1970, so no connection's time zone can bend them.

A column with a `key` goes by that name in Python, and keeps its stored name in SQL.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    String,
    Table,
    Text,
    column,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles

from celery_wheel.base.text import LONGEST_NAME


class Name(String):
    """Text that compares byte for byte: case, accents and trailing spaces all count."""


@compiles(Name, "mysql", "mariadb")
def _name_in_mysql(name: Name, compiler: Any, **_: object) -> str:
    dialect: Dialect = compiler.dialect
    collation = "utf8mb4_nopad_bin" if getattr(dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
    return f"VARCHAR({name.length}) CHARACTER SET utf8mb4 COLLATE {collation}"


@compiles(Name, "postgresql")
def _name_in_postgresql(name: Name, compiler: Any, **_: object) -> str:
    return f'VARCHAR({name.length}) COLLATE "C"'


def word(length: int) -> String:
    """ASCII that we choose or check ourselves, which MySQL indexes and compares more cheaply."""
    return Name(length).with_variant(mysql.VARCHAR(length, charset="ascii", collation="ascii_bin"), "mysql")


NAME = Name(LONGEST_NAME)
ID = word(36)
LONG_TEXT = Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
LONG_BYTES = LargeBinary().with_variant(mysql.MEDIUMBLOB(), "mysql")
OPTIONS: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_row_format": "DYNAMIC",
}

metadata = MetaData()


def _table(name: str, *parts: Any, keyed_by_namespace: bool = True) -> Table:
    namespace = Column("namespace", word(64), primary_key=keyed_by_namespace, nullable=False)
    return Table(f"celery_wheel_{name}", metadata, namespace, *parts, **OPTIONS)


def _sparse(name: str, nullable: str, *columns: str, unique: bool = False) -> Index:
    """Make an index without the rows in which a column is null. MySQL has no such thing, and lists them all."""
    where = column(nullable).is_not(None)
    return Index(name, *columns, unique=unique, postgresql_where=where, sqlite_where=where)


def _next_check_index(table: str, key: str) -> Index:
    """Rows that are due together come in the order of their keys, so a batch of them touches few pages."""
    return _sparse(
        f"celery_wheel_{table}_look", "look_us", "rank", "namespace", "next_check_us", key, "partition"
    )


def _required(name: str, kind: Any, default: str | None = None, key: str | None = None) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default=default, key=key)


namespaces = _table(
    "namespaces",
    _required("store_id", ID),
    # This database's place in wheel_url, and the length of that list.
    _required("position", SmallInteger),
    _required("databases", SmallInteger),
    # A `placement.State`.
    _required("state", word(10), "ready"),
    # The last move that it took part in, and the process that may carry that on.
    Column("move", word(32)),
    Column("mover", word(40)),
    Column("app", NAME),
    # Whose entries from code are the stored ones.
    Column("authority", NAME),
    # When something last happened that can lose a sent message, such as a worker's death.
    _required("mishap_us", BigInteger, "0", key="possible_loss_us"),
)

partitions = _table(
    "partitions",
    Column("partition", SmallInteger, primary_key=True, autoincrement=False),
    Column("owner", NAME),
    _required("epoch", BigInteger, "0"),
    # Changes with the holds, and is null while there is none. A commit reads it as it passes the fence.
    Column("holds_version", BigInteger),
)

nodes = _table(
    "nodes",
    Column("id", NAME, primary_key=True),
    _required("started_us", BigInteger),
    # When its entries from code last changed: at its start, unless the app adds some later.
    _required("defined_us", BigInteger),
    _required("seen_us", BigInteger),
    # Without another heartbeat, it counts as dead from then on.
    _required("expires_us", BigInteger),
    _required("report", Text),
)

workers = _table(
    "workers",
    Column("id", NAME, primary_key=True),
    _required("started_us", BigInteger),
    _required("seen_us", BigInteger),
    _required("expires_us", BigInteger),
    _required("report", LONG_TEXT),
)

samples = _table(
    "samples",
    Column("at_us", BigInteger, primary_key=True, autoincrement=False),
    Column("node", NAME, primary_key=True),
    _required("sent", Integer),
    _required("missed", BigInteger),
    _required("median_lateness_us", BigInteger),
    _required("p99_lateness_us", BigInteger),
)

schedules = _table(
    "schedules",
    Column("name", NAME, primary_key=True),
    _required("partition", SmallInteger),
    Column("group", NAME),
    _required("task", NAME),
    _required("calendar", Text),
    _required("policy", Text),
    _required("call", LONG_TEXT),
    _required("rank", SmallInteger),
    _required("live", Boolean, key="needs_code"),
    _required("created_us", BigInteger),
    _required("changed_us", BigInteger),
    # Why it is paused, which may be empty. Null while it is not.
    Column("note", Text),
    Column("retired_us", BigInteger),
    Column("error", Text),
    _required("failures", Integer, "0"),
    # Follows from the rest, and is stored so that lists can be filtered by an index.
    _required("state", word(10)),
    Column("due_us", BigInteger),
    Column("last_us", BigInteger),
    _required("fired", BigInteger),
    _required("missed", BigInteger),
    _required("skipped", BigInteger),
    # When its owner must look at it next. Null while it cannot fire.
    Column("look_us", BigInteger, key="next_check_us"),
    # With an `overlap` policy: the due time of the last run that had to ask for its turn, such as a replay.
    Column("turn_us", BigInteger),
    # True while some of its runs may be waiting for their turn.
    Column("has_held_runs", Boolean),
    _next_check_index("schedules", "name"),
    _sparse("celery_wheel_schedules_group", "group", "group", "namespace", "name"),
    Index("celery_wheel_schedules_state", "state", "namespace", "name"),
    Index("celery_wheel_schedules_task", "task", "namespace", "name"),
)

# A row only to be locked, so that two syncs of one group take turns. It holds no state.
groups = _table("groups", Column("name", NAME, primary_key=True))

# Every database has them all, so that a schedule and its blackouts change in one transaction.
blackouts = _table(
    "blackouts",
    Column("name", NAME, primary_key=True),
    _required("periods", Text),
    _required("changed_us", BigInteger),
)

blackout_uses = _table(
    "blackout_uses",
    Column("schedule", NAME, primary_key=True),
    Column("blackout", NAME, primary_key=True),
    _required("partition", SmallInteger),
    Index("celery_wheel_blackout_uses_blackout", "blackout", "namespace"),
)

# Every database has them all, so that a commit reads them where it is made.
holds = _table(
    "holds",
    # When it was made, moved on by a microsecond or two if another has that id.
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    # A `HoldKind`, and which group, task or queue.
    _required("kind", word(10)),
    Column("name", NAME),
    _required("note", Text),
    # 0 once it is released. The row stays until a node has woken all that it kept back.
    Column("until_us", BigInteger),
)

# What `celery wheel import` last took over, by which a repeat tells a change here from one at the source.
imports = _table(
    "imports",
    Column("name", NAME, primary_key=True),
    _required("partition", SmallInteger),
    _required("source", word(32)),
    _required("digest", word(32)),
    _required("paused", Boolean),
)

runs = _table(
    "runs",
    Column("id", ID, primary_key=True),
    _required("partition", SmallInteger),
    _required("rank", SmallInteger),
    _required("attempt", Integer),
    _required("due_us", BigInteger),
    Column("schedule", NAME),
    Column("shard", Integer),
    _required("task", NAME),
    _required("policy", Text),
    Column("call", LONG_TEXT),
    _required("live", Boolean, key="needs_code"),
    Column("message", LONG_BYTES),
    # What `Task.retry` built. It is sent in place of the run's own message, for that attempt only.
    Column("retry_message", LONG_BYTES),
    Column("retry_attempt", Integer),
    # The attempt that its last replay began. An earlier one that is still running is to be stopped.
    Column("replayed_attempt", Integer),
    # How many of its policy's retries it has used since it was made or replayed.
    _required("retried", Integer, "0"),
    Column("acks_late", Boolean),
    # A worker made the row, to claim a message that had none.
    Column("is_part", Boolean),
    # Null when it is the run's own id.
    Column("task_id", NAME),
    Column("key", NAME),
    # True while the run holds its key, and otherwise null, which a unique index lets repeat.
    Column("pending", Boolean),
    _required("state", word(10)),
    # When a waiting run is to be sent, or one in sending is to be sent again. Otherwise null.
    Column("look_us", BigInteger, key="next_check_us"),
    Column("queue", NAME),
    Column("worker", NAME),
    _required("created_us", BigInteger),
    Column("sent_us", BigInteger),
    Column("started_us", BigInteger),
    Column("finished_us", BigInteger),
    Column("error", Text),
    # For a step of a workflow. Its id derives from these two and its shard, so they need no index.
    Column("workflow_run", ID),
    Column("step", NAME),
    # The end under which its workflow run counts it. A run can come back from some ends by itself.
    Column("counted", word(10)),
    Column("result", LONG_TEXT),
    # Its schedule's `deadline`: unless it has started by then, it is missed.
    Column("start_by_us", BigInteger),
    # A delay's `expires`, if that was given in seconds. It counts again for each attempt.
    Column("expires_after_us", BigInteger),
    # True if its schedule lets no other occurrence run beside it, by `overlap` or `after_finish`.
    Column("exclusive", Boolean),
    # What keeps a waiting run back although its time has come: "overlap", or "limit" until it is claimed.
    Column("held_by", word(10)),
    # The last attempt that the task began itself, by `Task.retry`. An earlier one's success does not end the run.
    Column("own_retry_attempt", Integer),
    # How often a node has sent this attempt again because its message had vanished.
    _required("resends", Integer, "0"),
    # How many workers have died while they held it.
    _required("deaths", Integer, "0"),
    # A copy that the broker redelivered was dropped, so only the store can send it again.
    Column("redelivered", Boolean),
    # It was cancelled while it ran, and counts as running until then, or until its worker reports.
    Column("stopping_until_us", BigInteger),
    Column("group", NAME),
    # The trace of its present attempt's message.
    Column("trace_id", word(32)),
    # The trace in which a node or a worker is to build its message, as `broker.tracing` writes it.
    Column("trace", Text),
    # Its earlier attempts and its tracebacks, as `runs.rules.attempts` writes them.
    Column("attempt_log", LONG_BYTES),
    _next_check_index("runs", "id"),
    # With the schedule at its end, a search by state and schedule reads no row that it will not return.
    Index("celery_wheel_runs_state", "state", "namespace", "due_us", "id", "schedule"),
    _sparse("celery_wheel_runs_schedule", "schedule", "schedule", "namespace", "due_us"),
    # Nothing in these two changes as a run goes its way, and all the runs of a burst add to the same few pages.
    _sparse("celery_wheel_runs_group", "group", "group", "namespace", "due_us"),
    Index("celery_wheel_runs_task", "task", "namespace", "due_us"),
    _sparse("celery_wheel_runs_key", "key", "key", "namespace", "pending", unique=True),
    _sparse("celery_wheel_runs_task_id", "task_id", "task_id"),
    keyed_by_namespace=False,
)
# These may be large, and only sending needs them.
LARGE_RUN_COLUMNS = ("call", "message", "retry_message", "result", "attempt_log")
SMALL_RUN_COLUMNS = [one for one in runs.c if one.key not in LARGE_RUN_COLUMNS]
CAN_BE_SENT = runs.c.call.is_not(None) | runs.c.message.is_not(None)

# What is left to do for a cancelled run once the transaction that cancelled it has committed.
revocations = _table(
    "revocations",
    Column("id", ID, primary_key=True),
    _required("partition", SmallInteger),
    _required("run", ID),
    # The attempt that it is about. A later replay is left alone.
    _required("attempt", Integer),
    # A `revocations.Action`.
    _required("action", word(10)),
    # When it may be taken up. Whoever does so moves this on, and deletes the row afterwards.
    _required("look_us", BigInteger, key="next_check_us"),
    keyed_by_namespace=False,
)

# When a run with `start_within` or `finish_within` becomes overdue. A node judges it then, and deletes the row.
expectations = _table(
    "expectations",
    Column("run", ID, primary_key=True),
    Column("keyword", word(16), primary_key=True),
    _required("partition", SmallInteger),
    _required("by_us", BigInteger),
    Index("celery_wheel_expectations_by", "namespace", "by_us"),
    keyed_by_namespace=False,
)

# What has gone wrong in the last day. Each row is an `Incident`.
incidents = _table(
    "incidents",
    Column("id", ID, primary_key=True),
    _required("partition", SmallInteger),
    _required("kind", word(10)),
    _required("at_us", BigInteger),
    _required("task", NAME),
    _required("due_us", BigInteger),
    Column("schedule", NAME),
    Column("run", ID),
    Column("cause", NAME),
    _required("number", BigInteger),
    # Whether it has gone into an alert.
    _required("is_gathered", Boolean),
    Index("celery_wheel_incidents_kind", "kind", "namespace", "at_us"),
    Index("celery_wheel_incidents_gathered", "is_gathered", "namespace", "at_us"),
    keyed_by_namespace=False,
)

# The one alert that is being gathered or posted from this database.
alerts = _table(
    "alerts",
    # Until then nothing is posted: a try is under way or has failed, or a message has just gone.
    _required("next_us", BigInteger),
    # The message's id, when it was begun, and its `Digest`. They are null while there is none.
    Column("message", ID),
    Column("begun_us", BigInteger),
    Column("digest", LONG_TEXT),
    _required("tries", Integer),
    # Why the last try failed.
    Column("error", Text),
)

# The last few of a schedule's runs that have been pruned, in brief.
kept_runs = _table(
    "kept_runs",
    Column("schedule", NAME, primary_key=True),
    _required("partition", SmallInteger),
    _required("runs", Text),
)

# Only on MySQL: a row to lock for each key in use, since waiting on a unique index would lock its gaps too.
key_locks = _table(
    "key_locks",
    Column("digest", word(32), primary_key=True),
    _required("used_us", BigInteger),
    # The run that holds the key, if it does so without being `pending`.
    Column("run", ID),
    Index("celery_wheel_key_locks_used", "used_us"),
)

# Every database has them all, so that a run can start in any partition.
workflows = _table(
    "workflows",
    Column("name", NAME, primary_key=True),
    _required("version", Integer),
    _required("graph", LONG_TEXT),
    Column("group", NAME),
    _required("changed_us", BigInteger),
)

workflow_runs = _table(
    "workflow_runs",
    Column("id", ID, primary_key=True),
    _required("partition", SmallInteger),
    _required("workflow", NAME),
    _required("version", Integer),
    # Its own copy, which no later edit or deletion touches.
    _required("graph", LONG_TEXT),
    _required("input", LONG_TEXT),
    Column("key", NAME),
    Column("schedule", NAME),
    _required("created_us", BigInteger),
    _required("state", word(10)),
    # For each step that has begun, how many of its runs have ended in each way.
    _required("tallies", LONG_TEXT),
    Column("finished_us", BigInteger),
    Column("error", Text),
    Column("group", NAME),
    # The workflow run of which it is a step. That step's run has this one's id.
    Column("parent", ID),
    # Each of its steps gets a copy.
    Column("trace", Text),
    _sparse("celery_wheel_workflow_runs_group", "group", "group", "namespace", "created_us"),
    Index("celery_wheel_workflow_runs_workflow", "workflow", "namespace", "created_us"),
    Index("celery_wheel_workflow_runs_state", "state", "namespace", "created_us"),
    Index("celery_wheel_workflow_runs_key", "key", "namespace", "workflow", unique=True),
    keyed_by_namespace=False,
)

# The ids of pruned parts. A part with no row is taken for a new one, so its id must outlast its history.
pruned_parts = _table(
    "spent",
    Column("id", ID, primary_key=True),
    _required("partition", SmallInteger),
    _required("pruned_us", BigInteger),
    Index("celery_wheel_spent_pruned", "pruned_us"),
    keyed_by_namespace=False,
)

# The three tables of limits are in the first database, where a move takes whatever is in partition 0.

# When a worker last had each limit in its settings. The row with no name is locked for every change to a key or
# a place, and says when they were last swept.
limits = _table(
    "limits",
    Column("name", word(64), primary_key=True),
    _required("partition", SmallInteger, "0"),
    _required("seen_us", BigInteger),
)

# A `ledger.Usage` for each key of a limit that is in use.
limit_keys = _table(
    "limit_keys",
    Column("digest", word(32), primary_key=True),
    _required("partition", SmallInteger, "0"),
    _required("limit_name", word(64)),
    Column("key", NAME),
    _required("running", Integer),
    _required("reserved", Integer),
    _required("waiting", BigInteger),
    _required("next_start_us", BigInteger),
    Column("look_us", BigInteger, key="next_check_us"),
    _sparse("celery_wheel_limit_keys_look", "look_us", "next_check_us"),
    keyed_by_namespace=False,
)

# A `ledger.Place` for each attempt of a run that has a share of a limit, or waits for one.
limit_places = _table(
    "limit_places",
    Column("ticket", word(48), primary_key=True),
    _required("partition", SmallInteger, "0"),
    _required("needs", Text),
    _required("rank", SmallInteger),
    _required("since_us", BigInteger),
    _required("state", word(10)),
    _required("shares", SmallInteger),
    _required("round", BigInteger),
    Column("worker", NAME),
    # The rest follow from those, and are stored to be indexed. This is the ticket, if it has any share.
    Column("holder", word(48)),
    # While it waits: the limit, the digest of its key, and under `fair_by` one of its key, tenant and rank.
    Column("limit_name", word(64)),
    Column("line", word(32)),
    Column("lane", word(32)),
    _sparse("celery_wheel_limit_places_holder", "holder", "holder"),
    _sparse("celery_wheel_limit_places_oldest", "limit_name", "limit_name", "namespace", "since_us"),
    _sparse("celery_wheel_limit_places_line", "line", "line", "rank", "round", "since_us", "ticket"),
    _sparse("celery_wheel_limit_places_lane", "lane", "lane", "round"),
    keyed_by_namespace=False,
)
