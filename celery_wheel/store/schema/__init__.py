"""The tables. Instants are microseconds since 1970, so no connection's time zone can bend them.

A column with a `key` goes by that name in Python, and keeps its stored name in SQL.
"""

from celery_wheel.store.schema.alert_tables import alerts, incidents
from celery_wheel.store.schema.cluster_tables import namespaces, nodes, partitions, samples, workers
from celery_wheel.store.schema.columns import LONG_TEXT, Name, metadata, word
from celery_wheel.store.schema.limit_tables import limit_keys, limit_places, limits
from celery_wheel.store.schema.run_tables import (
    CAN_BE_SENT,
    LARGE_RUN_COLUMNS,
    SMALL_RUN_COLUMNS,
    expectations,
    key_locks,
    pruned_parts,
    revocations,
    runs,
)
from celery_wheel.store.schema.schedule_tables import (
    blackout_uses,
    blackouts,
    groups,
    holds,
    imports,
    kept_runs,
    schedules,
)
from celery_wheel.store.schema.workflow_tables import workflow_runs, workflows

__all__ = [
    "CAN_BE_SENT",
    "LARGE_RUN_COLUMNS",
    "LONG_TEXT",
    "SMALL_RUN_COLUMNS",
    "Name",
    "alerts",
    "blackout_uses",
    "blackouts",
    "expectations",
    "groups",
    "holds",
    "imports",
    "incidents",
    "kept_runs",
    "key_locks",
    "limit_keys",
    "limit_places",
    "limits",
    "metadata",
    "namespaces",
    "nodes",
    "partitions",
    "pruned_parts",
    "revocations",
    "runs",
    "samples",
    "schedules",
    "word",
    "workers",
    "workflow_runs",
    "workflows",
]
