"""The tables of a store's place, its partitions, its nodes and its workers."""

from sqlalchemy import (
    BigInteger,
    Column,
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

namespaces = define_table(
    "namespaces",
    required("store_id", ID),
    # This database's place in wheel_url, and the length of that list.
    required("position", SmallInteger),
    required("databases", SmallInteger),
    # A `placement.State`.
    required("state", word(10), "ready"),
    # The last move that it took part in, and the process that may carry that on.
    Column("move", word(32)),
    Column("mover", word(40)),
    Column("app", NAME),
    # Whose entries from code are the stored ones.
    Column("authority", NAME),
    # When something last happened that can lose a sent message, such as a worker's death.
    required("mishap_us", BigInteger, "0", key="possible_loss_us"),
)

partitions = define_table(
    "partitions",
    Column("partition", SmallInteger, primary_key=True, autoincrement=False),
    Column("owner", NAME),
    required("epoch", BigInteger, "0"),
    # Changes with the holds, and is null while there is none. A commit reads it as it passes the fence.
    Column("holds_version", BigInteger),
)

nodes = define_table(
    "nodes",
    Column("id", NAME, primary_key=True),
    required("started_us", BigInteger),
    # When its entries from code last changed: at its start, unless the app adds some later.
    required("defined_us", BigInteger),
    required("seen_us", BigInteger),
    # Without another heartbeat, it counts as dead from then on.
    required("expires_us", BigInteger),
    required("report", Text),
)

workers = define_table(
    "workers",
    Column("id", NAME, primary_key=True),
    required("started_us", BigInteger),
    required("seen_us", BigInteger),
    required("expires_us", BigInteger),
    required("report", LONG_TEXT),
)

samples = define_table(
    "samples",
    Column("at_us", BigInteger, primary_key=True, autoincrement=False),
    Column("node", NAME, primary_key=True),
    required("sent", Integer),
    required("missed", BigInteger),
    required("median_lateness_us", BigInteger),
    required("p99_lateness_us", BigInteger),
)
