"""The tables of what has gone wrong, and of the alert that tells of it."""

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
    ID,
    LONG_TEXT,
    NAME,
    define_table,
    required,
    word,
)

# What has gone wrong in the last day. Each row is an `Incident`.
incidents = define_table(
    "incidents",
    Column("id", ID, primary_key=True),
    required("partition", SmallInteger),
    required("kind", word(10)),
    required("at_us", BigInteger),
    required("task", NAME),
    required("due_us", BigInteger),
    Column("schedule", NAME),
    Column("run", ID),
    Column("cause", NAME),
    required("number", BigInteger),
    # Whether it has gone into an alert.
    required("is_gathered", Boolean),
    Index("celery_wheel_incidents_kind", "kind", "namespace", "at_us"),
    Index("celery_wheel_incidents_gathered", "is_gathered", "namespace", "at_us"),
    keyed_by_namespace=False,
)

# The alert that is being gathered or posted from this database. A move may bring those of others.
alerts = define_table(
    "alerts",
    # The first partition of the database that made the row.
    Column("partition", SmallInteger, primary_key=True, autoincrement=False),
    # Until then nothing is posted: a try is under way or has failed, or a message has just gone.
    required("next_us", BigInteger),
    # The message's id, when it was begun, and its `Digest`. They are null while there is none.
    Column("message", ID),
    Column("begun_us", BigInteger),
    Column("digest", LONG_TEXT),
    required("tries", Integer),
    # Why the last try failed.
    Column("error", Text),
)
