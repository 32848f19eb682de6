"""Flower's pages and lists among 1,000,000 schedules and 1,000,000 runs, and what an open one does to lateness."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import redis
from sqlalchemy import create_engine

from benchmarks import steady
from benchmarks.harness import percentile
from benchmarks.scheduling.contenders import Variant, Wheel
from benchmarks.scheduling.workloads import TASK
from celery_wheel.store.schema import runs, samples, schedules
from tests.support import wait_for
from tests.support.flower import Visitor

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
    wheel = Wheel(bench, Variant())
    engine = create_engine(wheel.settings["wheel_url"], isolation_level="AUTOCOMMIT")
    url = wheel.project.flower(env={"FLOWER_UNAUTHENTICATED_API": "true"}).url
    visitor = bench.enter(Visitor(url))
    visitor.api("PUT", "/schedules/model", {"task": TASK, "every": "1d"})
    visitor.api("POST", "/schedules/model/trigger")
    fill(engine, count)

    def start_node():
        earlier = visitor.api("GET", "/status")["leader"]
        wheel.launch()

        def has_taken_over():
            nodes = visitor.api("GET", "/status")["nodes"]
            return any(node["partitions"] == 256 and node["id"] != earlier for node in nodes)

        wait_for(has_taken_over, 120)

    def lateness_ms():
        found = steady.measure(bench, wheel, duration_s=bench.size(8, quick=2))
        with engine.connect() as connection:
            for name in (schedules.c.name, runs.c.schedule):
                steady_rows = name.table.c.namespace == "default", name.between("steady", "steadz")
                connection.execute(name.table.delete().where(*steady_rows))
        redis.Redis.from_url(wheel.broker_url).flushall()
        return found

    start_node()
    for path in PATHS:
        times_ms = [answer_ms(visitor, path) for _ in range(bench.size(7, quick=2))]
        note = f"median; the worst took {max(times_ms):.0f} ms"
        bench.record(
            f"{count:,} stored: `{path}`", statistics.median(times_ms), "ms", target="200 ms", note=note
        )

    closed = lateness_ms()
    start_node()
    watcher = wheel.project.spawn(sys.executable, "-c", _WATCH, f"{url}/wheel")
    opened = lateness_ms()
    assert watcher.running, watcher.tail()
    for name, share in (("median", 50), ("p99", 99)):
        work = f"{steady.rate(bench):,} a second, five dashboards open: {name} lateness"
        bench.record(work, percentile(opened, share), "ms", peers={"none open": percentile(closed, share)})


def answer_ms(visitor, path):
    began_s = time.perf_counter()
    visitor.get(path).raise_for_status()
    return (time.perf_counter() - began_s) * 1000


def fill(engine, count):
    """Copies of the one schedule and the one run. Of the runs a quarter wait, and the rest ended in the last day."""
    now_us = round(time.time() * 1e6)
    waits, number = "seq MOD 4 = 3", "LPAD(seq, 7, '0')"
    due_us = f"{now_us} + seq * 50000 + IF({waits}, 1800000000, -{count * 50_000})"
    changes = {
        schedules: {
            "name": f"CONCAT('stored-', {number})",
            "partition": "CRC32(seq) MOD 256",
            "look_us": f"{now_us} + 1800000000 + seq * 50000",
        },
        runs: {
            "id": "LOWER(CONCAT(LPAD(HEX(seq), 8, '0'), '-0000-8000-8000-', LPAD(HEX(seq), 12, '0')))",
            "partition": "seq MOD 256",
            "state": f"IF({waits}, 'waiting', IF(seq MOD 40 = 0, 'failed', 'succeeded'))",
            "schedule": f"IF({waits}, NULL, CONCAT('stored-', LPAD(seq DIV 20, 7, '0')))",
            "key": f"IF({waits}, CONCAT('order-', {number}), NULL)",
            "due_us": due_us,
            "look_us": f"IF({waits}, {due_us}, NULL)",
            "finished_us": f"IF({waits}, NULL, {due_us})",
        },
    }

    def copy(table):
        columns = [f"`{column.name}`" for column in table.c]
        values = [changes[table].get(column.name, f"`{column.name}`") for column in table.c]
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE TEMPORARY TABLE model AS SELECT * FROM {table.name}")
            connection.exec_driver_sql(
                f"INSERT INTO {table.name} ({', '.join(columns)}) "
                f"SELECT {', '.join(values)} FROM model, seq_1_to_{count}"
            )
            connection.invalidate()

    with ThreadPoolExecutor() as threads:
        list(threads.map(copy, changes))
    # A day's samples from three nodes.
    with engine.connect() as connection:
        connection.exec_driver_sql(
            f"INSERT INTO {samples.name} ({', '.join(samples.c.keys())}) "
            f"SELECT 'default', {now_us} - seq * 10000000 DIV 3, seq MOD 3, 100, 0, 1000, 5000 FROM seq_1_to_25920"
        )
