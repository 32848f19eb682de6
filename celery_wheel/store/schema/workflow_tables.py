"""The tables of workflows and their runs. A step's runs are in the table of runs."""

from sqlalchemy import (
    BigInteger,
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
    sparse_index,
    word,
)

# Every database has them all, so that a run can start in any partition.
workflows = define_table(
    "workflows",
    Column("name", NAME, primary_key=True),
    required("version", Integer),
    required("graph", LONG_TEXT),
    Column("group", NAME),
    required("changed_us", BigInteger),
)

workflow_runs = define_table(
    "workflow_runs",
    Column("id", ID, primary_key=True),
    required("partition", SmallInteger),
    required("workflow", NAME),
    required("version", Integer),
    # Its own copy, which no later edit or deletion touches.
    required("graph", LONG_TEXT),
    required("input", LONG_TEXT),
    Column("key", NAME),
    Column("schedule", NAME),
    required("created_us", BigInteger),
    required("state", word(10)),
    # For each step that has begun, how many of its runs have ended in each way.
    required("tallies", LONG_TEXT),
    Column("finished_us", BigInteger),
    Column("error", Text),
    Column("group", NAME),
    # The workflow run of which it is a step. That step's run has this one's id.
    Column("parent", ID),
    # Each of its steps gets a copy.
    Column("trace", Text),
    sparse_index("celery_wheel_workflow_runs_group", "group", "group", "namespace", "created_us"),
    Index("celery_wheel_workflow_runs_workflow", "workflow", "namespace", "created_us"),
    Index("celery_wheel_workflow_runs_state", "state", "namespace", "created_us"),
    Index("celery_wheel_workflow_runs_key", "key", "namespace", "workflow", unique=True),
    keyed_by_namespace=False,
)
