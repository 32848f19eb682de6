"""Flower's pages and lists among 1,000,000 schedules and 1,000,000 runs, and what an open one does to lateness."""

import sys
import time
from functools import partial

import redis

from benchmarks.firing import steady
from benchmarks.harness import percentile
from benchmarks.scheduling.contenders import Variant
from benchmarks.scheduling.stocked import StockedSite, took_ms, typical_ms
from celery_wheel.store.schema import samples
from tests.support import wait_for

PATHS = [
    "/wheel",
    "/wheel?span=24h",
    "/wheel/schedules",
    "/wheel/schedules?q=stored-00005",
    "/wheel/schedules?state=active&after=stored-0000500",
    "/wheel/schedules/stored-0000001",
    "/wheel/runs",
    "/wheel/runs?state=failed",
    "/wheel/runs?q=order-0000503",
    "/wheel/runs?q=no-such-task",
    "/wheel/workflows",
    "/wheel/cluster",
    "/api/wheel/status",
    "/api/wheel/schedules",
    "/api/wheel/runs",
    "/api/wheel/runs?state=waiting",
    "/metrics",
]
# An open page asks every 5 s, so this is five people watching.
_WATCH = """
import sys, time, httpx
with httpx.Client(trust_env=False) as client:
    while client.get(sys.argv[1]).raise_for_status():
        time.sleep(1)
"""


def run(bench):
    count = bench.size(1_000_000, quick=1000)
    site = StockedSite(bench, Variant())
    wheel, visitor = site.beat, site.visitor
    site.fill(schedules=count, delays=count // 4, runs=count * 3 // 4, workflow_runs=1000, failing_one_in=30)
    add_samples(site.database)

    def start_node():
        earlier = visitor.api("GET", "/status")["leader"]
        wheel.launch()

        def has_taken_over():
            nodes = visitor.api("GET", "/status")["nodes"]
            return any(node["partitions"] == 256 and node["id"] != earlier for node in nodes)

        wait_for(has_taken_over, 120)

    def lateness_ms():
        found = steady.measure(bench, wheel, duration_s=bench.size(8, quick=2))
        site.forget("steady")
        redis.Redis.from_url(wheel.broker_url).flushall()
        return found

    for path in PATHS:
        times_ms = [took_ms(partial(site.visit, path)) for _ in range(bench.size(8, quick=2))]
        note = f"median; the worst took {max(times_ms):.0f} ms"
        bench.record(f"{count:,} stored: `{path}`", typical_ms(times_ms), "ms", target="200 ms", note=note)

    closed = lateness_ms()
    start_node()
    watcher = wheel.project.spawn(sys.executable, "-c", _WATCH, str(visitor.base_url.join("/wheel")))
    opened = lateness_ms()
    assert watcher.running, watcher.tail()
    for name, share in (("median", 50), ("p99", 99)):
        work = f"{steady.rate(bench):,} a second, five dashboards open: {name} lateness"
        bench.record(work, percentile(opened, share), "ms", peers={"none open": percentile(closed, share)})


def add_samples(database):
    """A day's, from three nodes."""
    now_us = round(time.time() * 1e6)
    with database.connect() as connection:
        connection.exec_driver_sql(
            f"INSERT INTO {samples.name} ({', '.join(samples.c.keys())}) "
            f"SELECT 'default', {now_us} - seq * 10000000 DIV 3, seq MOD 3, 100, 0, 1000, 5000 FROM seq_1_to_25920"
        )
