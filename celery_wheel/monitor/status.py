"""Reports the state of the cluster as plain values, for a command, a page or a REST answer."""

from dataclasses import asdict
from typing import Any

from celery_wheel.base.ids import PARTITIONS
from celery_wheel.base.instants import to_datetime
from celery_wheel.cluster.rules.nodes import StoredNode
from celery_wheel.cluster.rules.workers import StoredWorker
from celery_wheel.context import Context
from celery_wheel.holds.api import Holds
from celery_wheel.monitor.overview import Overview
from celery_wheel.monitor.rules.concerns import concerns
from celery_wheel.pools.status import live_workers, pool_states
from celery_wheel.runs.rules.states import RunState

# The runs that are under way or need a person. The rest is history.
WATCHED_STATES: tuple[RunState, ...] = ("waiting", "sent", "running", "failed", "lost")


def read_status(context: Context, upcoming: int = 10) -> dict[str, Any]:
    """Return the summary that `celery wheel status` shows."""
    overview = Overview(context)
    facts = overview.facts()
    nodes = [_node(node) for node in facts.nodes]
    return {
        "concerns": [asdict(concern) for concern in concerns(facts)],
        "holds": [hold.to_json() for hold in Holds(context).list()],
        "leader": next((node["id"] for node in nodes if node["role"] == "leader"), None),
        "nodes": nodes,
        "partitions": {"total": PARTITIONS, "owned": sum(node["partitions"] for node in nodes)},
        "schedules": facts.schedule_counts,
        "runs": overview.run_counts(WATCHED_STATES),
        "backlog": asdict(facts.backlog),
        "pools": [asdict(pool) for pool in facts.pools],
        "workers": len(facts.workers),
        "next": [asdict(one) for one in overview.upcoming(upcoming)],
    }


def read_cluster(context: Context) -> dict[str, Any]:
    """Return every node, partition, pool and worker. A partition's `owner` is None unless that node is alive."""
    overview = Overview(context)
    nodes, owners, workers = overview.nodes(), overview.owners(), live_workers(context)
    loads = {node.id: node.status.loads for node in nodes}
    partitions = []
    for number in range(PARTITIONS):
        owner = owners.get(number, "")
        load = loads.get(owner, {}).get(number, 0.0)
        partitions.append(
            {"partition": number, "owner": owner if owner in loads else None, "firings_per_s": load}
        )
    return {
        "nodes": [_node(node) for node in nodes],
        "partitions": partitions,
        "pools": [asdict(pool) for pool in pool_states(context, workers)],
        "workers": [_worker(worker) for worker in workers],
    }


def _node(node: StoredNode) -> dict[str, Any]:
    status = node.status
    return {
        "id": node.id,
        "role": node.role,
        "partitions": node.partitions,
        "started_at": to_datetime(node.started_us),
        "firings_per_s": status.firings_per_s,
        "p99_lateness_s": status.p99_lateness_s,
        "cpu": status.resources.process_cpu,
        "rss_bytes": status.resources.rss_bytes,
        "problem": status.problem,
    }


def _worker(worker: StoredWorker) -> dict[str, Any]:
    status = worker.status
    shown = ("hostname", "state", "pool", "queues", "slots", "busy", "overloaded")
    return {
        "id": worker.id,
        **{name: getattr(status, name) for name in shown},
        "started_at": to_datetime(worker.started_us),
        "cpu": status.resources.cpu,
        "memory": status.resources.memory,
        "rss_bytes": status.resources.rss_bytes,
    }
