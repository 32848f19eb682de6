"""A million delays wait: how late the due ones are, what a worker holds, and what a cancel costs."""

import math
import time
from datetime import datetime, timezone
from statistics import median

import psutil

from benchmarks.harness import percentile
from benchmarks.scheduling.arrivals import Arrivals, sleep_until
from benchmarks.scheduling.delaying import Site
from celery_wheel.base.ids import partition_of, run_id
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import rows

DAY_S = 86_400
CANCELS = 200


def run(bench):
    site, few, many = Site(bench), bench.size(1000, quick=300), bench.size(1_000_000, quick=3000)
    site.start_node()
    # It has a queue of its own, so that what falls due can be timed in the broker.
    worker = site.start_worker("--queues=later")
    site.wheel.delay(site.app.signature("mark", queue="later"))
    site.project.wait_for_journal("mark")

    fill(site, range(few))
    before_ms, before_mb = cancel_ms(site, range(CANCELS)), memory_mb(worker)
    fill(site, range(few, many))
    after_ms = cancel_ms(site, range(few, many, (many - few) // CANCELS))
    lateness_ms = measure_lateness(site, bench.size(1000, quick=50), bench.size(10, quick=1))

    work, peer = f"{many:,} waiting", f"{few:,} waiting"
    bench.record(f"{work}: p99 lateness", percentile(lateness_ms, 99), "ms", target="20 ms")
    bench.record(f"{work}: early", sum(late < 0 for late in lateness_ms), "tasks", target="0")
    bench.record(f"{work}: cancel by key", after_ms, "ms", peers={peer: before_ms}, target="1x")
    bench.record(f"{work}: worker's memory", memory_mb(worker), "MB", peers={peer: before_mb}, target="1x")


def fill(site, numbers):
    """Rows as `wheel.delay` stores them, but with one message between them, to save building a million."""
    database = site.wheel.context.store.databases[0]
    model = site.wheel.delay(site.empty.s().set(queue="later"), after=DAY_S)
    stored = database.execute(
        lambda connection: connection.exec_driver_sql(
            "SELECT message FROM celery_wheel_runs WHERE id = %s", (model.id,)
        ).scalar()
    )
    first_us = database.now_us() + DAY_S * 10**6

    def row(number):
        key, due_us = f"order:{number}", first_us + number * 1000
        partition = partition_of(key)
        fields = {"task": "empty", "queue": "later", "message": stored, "key": key, "pending": True}
        return RunRecord(run_id(due_us, partition), partition, 2, 0, due_us, next_check_us=due_us, **fields)

    for start in range(0, len(numbers), 10_000):
        new = [row(number) for number in numbers[start : start + 10_000]]
        database.transact(lambda connection, new=new: rows.insert(connection, database, new, first_us))


def cancel_ms(site, numbers):
    took_ms = []
    for number in numbers:
        began_s = time.perf_counter()
        assert site.wheel.cancel(key=f"order:{number}")
        took_ms.append((time.perf_counter() - began_s) * 1000)
    return median(took_ms)


def memory_mb(worker):
    return psutil.Process(worker.pid).memory_info().rss / 1e6


def measure_lateness(site, rate, duration_s):
    count = rate * duration_s
    first_s = math.ceil(time.time() + 2 + count / 1500)
    due = [datetime.fromtimestamp(first_s + number / rate, timezone.utc) for number in range(count)]
    site.wheel.delay_many({"signature": site.empty.s(number), "at": at} for number, at in enumerate(due))
    with Arrivals(site.broker_url) as arrivals:
        sleep_until(first_s - 0.2)
        arrivals.watch(first_s + duration_s + 60, count)
        numbers = [args[0] for _, args in arrivals.messages()]
    assert sorted(numbers) == list(range(count)), "some were not sent, or sent twice"
    return [(at_s - due[n].timestamp()) * 1000 for n, at_s in zip(numbers, arrivals.times_s, strict=True)]
