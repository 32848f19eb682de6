"""The Prometheus metrics, for Flower and for a node's own port. No label holds a schedule's, task's or key's name."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from celery_wheel.base.errors import WheelError
from celery_wheel.base.ids import PARTITIONS
from celery_wheel.base.process.runtime import REAL_RUNTIME
from celery_wheel.cluster.rules.nodes import LATENESS_BOUNDS_S, StoredNode
from celery_wheel.context import Context
from celery_wheel.holds.api import Holds
from celery_wheel.holds.rules import HOLD_KINDS
from celery_wheel.limits.api import Limits, LimitUse
from celery_wheel.monitor.overview import Overview
from celery_wheel.monitor.rules.concerns import KINDS, MOST_COUNTED, Concern, concerns
from celery_wheel.monitor.status import WATCHED_STATES
from celery_wheel.pools.status import PoolState

logger = logging.getLogger(__name__)

# Longer than the broker is waited for, and shorter than Prometheus's default timeout.
SCRAPE_PATIENCE_S = 7.0

_OF_NODE: list[tuple[str, str, Callable[[StoredNode], float]]] = [
    ("sent_total", "Runs sent to the broker.", lambda node: node.status.totals.sent),
    ("missed_total", "Occurrences that were too late to send.", lambda node: node.status.totals.missed),
    ("skipped_total", "Occurrences left out by a policy.", lambda node: node.status.totals.skipped),
    ("send_failures_total", "Runs that could not be built or sent.", lambda node: node.status.totals.failed),
    ("node_partitions", "Partitions that the node owns.", lambda node: node.partitions),
    ("node_leader", "Whether the node is the leader.", lambda node: node.role == "leader"),
    ("node_ready", "Whether the node can fire.", lambda node: node.status.problem is None),
]
_OF_POOL: list[tuple[str, str, Callable[[PoolState], float | None]]] = [
    ("pool_workers", "Workers that consume the pool's queue.", lambda pool: pool.workers),
    (
        "pool_overloaded_workers",
        "Workers that take no tasks for lack of resources.",
        lambda pool: pool.overloaded,
    ),
    ("pool_slots", "Tasks that the pool can run at once.", lambda pool: pool.slots),
    ("pool_busy_slots", "Tasks that the pool is running.", lambda pool: pool.busy),
    ("pool_queued", "Messages in the pool's queue.", lambda pool: pool.depth),
    ("pool_wait_seconds", "How long tasks have lately waited in the queue.", lambda pool: pool.wait_s),
]
_OF_LIMIT: list[tuple[str, str, Callable[[LimitUse], float]]] = [
    ("limit_running", "Tasks that count against the limit's concurrency.", lambda use: use.running),
    (
        "limit_reserved",
        "Tasks that the limit has let through, and have yet to start.",
        lambda use: use.reserved,
    ),
    ("limit_waiting", "Tasks that wait for the limit.", lambda use: use.waiting),
    ("limit_keys", "Keys of the limit that are in use.", lambda use: use.keys),
    ("limit_wait_seconds", "How long its oldest waiting task has waited.", lambda use: use.longest_wait_s),
]


class Reading(Future[list[Metric]], Collector):
    """One reading of the database, which shows it as down until it has answered."""

    def collect(self) -> Iterator[Metric]:
        stored = self.result() if self.done() else []
        yield GaugeMetricFamily("celery_wheel_store_up", "Whether the database answered.", bool(stored))
        yield from stored


class Metrics(Collector):
    """The collector of all our metrics. On a node, `own` gives that node from memory, and no other is shown.

    SQL is read on a thread of its own, so a scrape is answered even when the database is not.
    """

    def __init__(
        self,
        context: Context,
        own: Callable[[], StoredNode] | None = None,
        patience_s: float = SCRAPE_PATIENCE_S,
    ) -> None:
        self._context, self._own = context, own
        # How long a scrape waits for the database.
        self.patience_s = patience_s
        self._reading: Reading | None = None
        self._lock = threading.Lock()

    def describe(self) -> Iterable[Metric]:
        """Describe nothing. Without this method, registering the collector would read the database."""
        return ()

    def read(self) -> Reading:
        """Start a reading of the database, or return the one under way, which overlapping scrapes share."""
        with self._lock:
            if self._reading is None or self._reading.done():
                self._reading = Reading()
                self._reading.set_running_or_notify_cancel()
                REAL_RUNTIME.start_thread(partial(self._fill, self._reading), "metrics")
            return self._reading

    def collect(self) -> Iterator[Metric]:
        if self._own:
            yield from _of_nodes([self._own()])
        wait([reading := self.read()], self.patience_s)
        yield from reading.collect()

    def _fill(self, reading: Reading) -> None:
        found = []
        try:
            found = list(self._stored())
        except WheelError as error:
            logger.debug("Metrics cannot be read: %s", error)
        finally:
            reading.set_result(found)

    def _stored(self) -> Iterator[Metric]:
        overview = Overview(self._context)
        facts = overview.facts()
        nodes, backlog, workers = facts.nodes, facts.backlog, facts.workers
        yield _of_concerns(concerns(facts))
        if not self._own:
            yield from _of_nodes(nodes)
        unowned = PARTITIONS - sum(node.partitions for node in nodes)
        for name, meaning, value in [
            ("nodes", "Live nodes.", len(nodes)),
            ("workers", "Live workers.", len(workers)),
            ("unowned_partitions", "Partitions with no live owner.", unowned),
            ("backlog_age_seconds", "How late the oldest unsent schedule or run is.", backlog.oldest_s),
        ]:
            yield GaugeMetricFamily(f"celery_wheel_{name}", meaning, value)
        overdue = {"schedules": backlog.schedules, "runs": backlog.runs}
        yield _family("backlog", "Overdue and unsent, up to 10,000.", "kind", overdue)
        yield _family("schedules", "Stored schedules, up to 10,000.", "state", facts.schedule_counts)
        yield _family("runs", "Stored runs, up to 10,000.", "state", overview.run_counts(WATCHED_STATES))
        holds = Holds(self._context)
        kinds = [hold.kind for hold in holds.list()]
        yield _family("holds", "Holds in force.", "kind", {kind: kinds.count(kind) for kind in HOLD_KINDS})
        yield _family(
            "held", "Due and kept back by a hold, up to 10,000.", "kind", holds.count_held(MOST_COUNTED)
        )
        for name, meaning, read in _OF_POOL:
            yield _family(name, meaning, "pool", {pool.name: read(pool) for pool in facts.pools})
        uses = Limits(self._context).list()
        for name, meaning, read_use in _OF_LIMIT:
            yield _family(name, meaning, "limit", {use.name: read_use(use) for use in uses})


def _of_concerns(found: Sequence[Concern]) -> Metric:
    family = GaugeMetricFamily(
        "celery_wheel_concerns", "Things that need a person.", labels=["kind", "severity"]
    )
    for name, kind in KINDS.items():
        family.add_metric([name, kind.severity], sum(one.kind == name for one in found))
    return family


def _of_nodes(nodes: Sequence[StoredNode]) -> Iterator[Metric]:
    for name, meaning, read in _OF_NODE:
        yield _family(name, meaning, "node", {node.id: read(node) for node in nodes})
    lateness = HistogramMetricFamily(
        "celery_wheel_lateness_seconds", "From a run's due time until it was sent.", labels=["node"]
    )
    bounds = [*(str(float(bound_s)) for bound_s in LATENESS_BOUNDS_S), "+Inf"]
    for node in nodes:
        totals = node.status.totals
        buckets = list(zip(bounds, accumulate(totals.lateness_buckets), strict=True))
        lateness.add_metric([node.id], buckets, totals.lateness_sum_s)
    yield lateness


def _family(name: str, meaning: str, label: str, values: Mapping[str, float | None]) -> Metric:
    name = f"celery_wheel_{name}"
    family = Metric(name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "gauge")
    for key, value in values.items():
        if value is not None:
            family.add_sample(name, {label: key}, float(value))
    return family
