"""The tables of schedules, and of the blackouts and holds that keep them from firing."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    SmallInteger,
    Text,
)

from celery_wheel.store.schema.columns import (
    LONG_TEXT,
    NAME,
    define_table,
    next_check_index,
    required,
    sparse_index,
    word,
)

schedules = define_table(
    "schedules",
    Column("name", NAME, primary_key=True),
    required("partition", SmallInteger),
    Column("group", NAME),
    required("task", NAME),
    required("calendar", Text),
    required("policy", Text),
    required("call", LONG_TEXT),
    required("rank", SmallInteger),
    required("live", Boolean, key="needs_code"),
    required("created_us", BigInteger),
    required("changed_us", BigInteger),
    # Why it is paused, which may be empty. Null while it is not.
    Column("note", Text),
    Column("retired_us", BigInteger),
    Column("error", Text),
    required("failures", Integer, "0"),
    # Follows from the rest, and is stored so that lists can be filtered by an index.
    required("state", word(10)),
    Column("due_us", BigInteger),
    Column("last_us", BigInteger),
    required("fired", BigInteger),
    required("missed", BigInteger),
    required("skipped", BigInteger),
    # When its owner must look at it next. Null while it cannot fire.
    Column("look_us", BigInteger, key="next_check_us"),
    # With an `overlap` policy: the due time of the last run that had to ask for its turn, such as a replay.
    # It is 0 in a new row, where it keeps room for `last_us`.
    Column("turn_us", BigInteger),
    # True while some of its runs may be waiting for their turn.
    Column("has_held_runs", Boolean),
    next_check_index("schedules", "name"),
    sparse_index("celery_wheel_schedules_group", "group", "group", "namespace", "name"),
    Index("celery_wheel_schedules_state", "state", "namespace", "name"),
    Index("celery_wheel_schedules_task", "task", "namespace", "name"),
)

# A row only to be locked, so that two syncs of one group take turns. It holds no state.
groups = define_table("groups", Column("name", NAME, primary_key=True))

# Every database has them all, so that a schedule and its blackouts change in one transaction.
blackouts = define_table(
    "blackouts",
    Column("name", NAME, primary_key=True),
    required("periods", Text),
    required("changed_us", BigInteger),
)

blackout_uses = define_table(
    "blackout_uses",
    Column("schedule", NAME, primary_key=True),
    Column("blackout", NAME, primary_key=True),
    required("partition", SmallInteger),
    Index("celery_wheel_blackout_uses_blackout", "blackout", "namespace"),
)

# Every database has them all, so that a commit reads them where it is made.
holds = define_table(
    "holds",
    # When it was made, moved on by a microsecond or two if another has that id.
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    # A `HoldKind`, and which group, task or queue.
    required("kind", word(10)),
    Column("name", NAME),
    required("note", Text),
    # 0 once it is released. The row stays until a node has woken all that it kept back.
    Column("until_us", BigInteger),
)

# What `celery wheel import` last took over, by which a repeat tells a change here from one at the source.
imports = define_table(
    "imports",
    Column("name", NAME, primary_key=True),
    required("partition", SmallInteger),
    required("source", word(32)),
    required("digest", word(32)),
    required("paused", Boolean),
)

# The last few of a schedule's runs that have been pruned, in brief.
kept_runs = define_table(
    "kept_runs",
    Column("schedule", NAME, primary_key=True),
    required("partition", SmallInteger),
    required("runs", Text),
)
