"""The tables of limits. They are in the first database, where a move takes whatever is in partition 0."""

from sqlalchemy import (
    BigInteger,
    Column,
    Integer,
    SmallInteger,
    Text,
)

from celery_wheel.store.schema.columns import (
    NAME,
    define_table,
    required,
    sparse_index,
    word,
)

# When a worker last had each limit in its settings. The row with no name is locked for every change to a key or
# a place, and says when they were last swept.
limits = define_table(
    "limits",
    Column("name", word(64), primary_key=True),
    required("partition", SmallInteger, "0"),
    required("seen_us", BigInteger),
)

# A `ledger.Usage` for each key of a limit that is in use.
limit_keys = define_table(
    "limit_keys",
    Column("digest", word(32), primary_key=True),
    required("partition", SmallInteger, "0"),
    required("limit_name", word(64)),
    Column("key", NAME),
    required("running", Integer),
    required("reserved", Integer),
    required("waiting", BigInteger),
    required("next_start_us", BigInteger),
    Column("look_us", BigInteger, key="next_check_us"),
    sparse_index("celery_wheel_limit_keys_look", "look_us", "next_check_us"),
    keyed_by_namespace=False,
)

# A `ledger.Place` for each attempt of a run that has a share of a limit, or waits for one.
limit_places = define_table(
    "limit_places",
    Column("ticket", word(48), primary_key=True),
    required("partition", SmallInteger, "0"),
    required("needs", Text),
    required("rank", SmallInteger),
    required("since_us", BigInteger),
    required("state", word(10)),
    required("shares", SmallInteger),
    required("round", BigInteger),
    Column("worker", NAME),
    # The rest follow from those, and are stored to be indexed. This is the ticket, if it has any share.
    Column("holder", word(48)),
    # While it waits: the limit, the digest of its key, and under `fair_by` one of its key, tenant and rank.
    Column("limit_name", word(64)),
    Column("line", word(32)),
    Column("lane", word(32)),
    sparse_index("celery_wheel_limit_places_holder", "holder", "holder"),
    sparse_index("celery_wheel_limit_places_oldest", "limit_name", "limit_name", "namespace", "since_us"),
    sparse_index("celery_wheel_limit_places_line", "line", "line", "rank", "round", "since_us", "ticket"),
    sparse_index("celery_wheel_limit_places_lane", "lane", "lane", "round"),
    keyed_by_namespace=False,
)
