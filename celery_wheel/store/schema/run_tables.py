"""The table of runs, and those that keep what is left to do or to remember about a run."""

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
    LONG_BYTES,
    LONG_TEXT,
    NAME,
    define_table,
    next_check_index,
    required,
    sparse_index,
    word,
)

runs = define_table(
    "runs",
    Column("id", ID, primary_key=True),
    required("partition", SmallInteger),
    required("rank", SmallInteger),
    required("attempt", Integer),
    required("due_us", BigInteger),
    Column("schedule", NAME),
    Column("shard", Integer),
    required("task", NAME),
    required("policy", Text),
    Column("call", LONG_TEXT),
    required("live", Boolean, key="needs_code"),
    Column("message", LONG_BYTES),
    # What `Task.retry` built. It is sent in place of the run's own message, for that attempt only.
    Column("retry_message", LONG_BYTES),
    Column("retry_attempt", Integer),
    # The attempt that its last replay began. An earlier one that is still running is to be stopped.
    Column("replayed_attempt", Integer),
    # How many of its policy's retries it has used since it was made or replayed.
    required("retried", Integer, "0"),
    Column("acks_late", Boolean),
    # A worker made the row, to claim a message that had none.
    Column("is_part", Boolean),
    # Null when it is the run's own id.
    Column("task_id", NAME),
    Column("key", NAME),
    # True while the run holds its key, and otherwise null, which a unique index lets repeat.
    Column("pending", Boolean),
    required("state", word(10)),
    # When a waiting run is to be sent, or one in sending is to be sent again. Otherwise null.
    Column("look_us", BigInteger, key="next_check_us"),
    Column("queue", NAME),
    Column("worker", NAME),
    required("created_us", BigInteger),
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
    required("resends", Integer, "0"),
    # How many workers have died while they held it.
    required("deaths", Integer, "0"),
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
    next_check_index("runs", "id"),
    # With the schedule at its end, a search by state and schedule reads no row that it will not return.
    Index("celery_wheel_runs_state", "state", "namespace", "due_us", "id", "schedule"),
    sparse_index("celery_wheel_runs_schedule", "schedule", "schedule", "namespace", "due_us"),
    # Nothing in these two changes as a run goes its way, and all the runs of a burst add to the same few pages.
    sparse_index("celery_wheel_runs_group", "group", "group", "namespace", "due_us"),
    Index("celery_wheel_runs_task", "task", "namespace", "due_us"),
    sparse_index("celery_wheel_runs_key", "key", "key", "namespace", "pending", unique=True),
    sparse_index("celery_wheel_runs_task_id", "task_id", "task_id"),
    keyed_by_namespace=False,
)
# These may be large, and only sending needs them.
LARGE_RUN_COLUMNS = ("call", "message", "retry_message", "result", "attempt_log")
SMALL_RUN_COLUMNS = [one for one in runs.c if one.key not in LARGE_RUN_COLUMNS]
CAN_BE_SENT = runs.c.call.is_not(None) | runs.c.message.is_not(None)

# What is left to do for a cancelled run once the transaction that cancelled it has committed.
revocations = define_table(
    "revocations",
    Column("id", ID, primary_key=True),
    required("partition", SmallInteger),
    required("run", ID),
    # The attempt that it is about. A later replay is left alone.
    required("attempt", Integer),
    # A `revocations.Action`.
    required("action", word(10)),
    # When it may be taken up. Whoever does so moves this on, and deletes the row afterwards.
    required("look_us", BigInteger, key="next_check_us"),
    keyed_by_namespace=False,
)

# When a run with `start_within` or `finish_within` becomes overdue. A node judges it then, and deletes the row.
expectations = define_table(
    "expectations",
    Column("run", ID, primary_key=True),
    Column("keyword", word(16), primary_key=True),
    required("partition", SmallInteger),
    required("by_us", BigInteger),
    # The run was overdue, and the row stays until the signal is sent. `by_us` is then when to send that again.
    required("is_broken", Boolean),
    Index("celery_wheel_expectations_by", "namespace", "by_us"),
    keyed_by_namespace=False,
)

# Only on MySQL: a row to lock for each key in use, since waiting on a unique index would lock its gaps too.
key_locks = define_table(
    "key_locks",
    Column("digest", word(32), primary_key=True),
    required("used_us", BigInteger),
    # The run that holds the key, if it does so without being `pending`.
    Column("run", ID),
    Index("celery_wheel_key_locks_used", "used_us"),
)

# The ids of pruned parts. A part with no row is taken for a new one, so its id must outlast its history.
pruned_parts = define_table(
    "spent",
    Column("id", ID, primary_key=True),
    required("partition", SmallInteger),
    required("pruned_us", BigInteger),
    Index("celery_wheel_spent_pruned", "pruned_us"),
    keyed_by_namespace=False,
)
