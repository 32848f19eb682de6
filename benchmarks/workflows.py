"""Workflows: steps a second with many runs open, the gap between two steps, and the cost of shards."""

import time
from itertools import pairwise
from statistics import median

from celery import chain

from benchmarks import tracked
from benchmarks.scheduling.delaying import Site
from celery_wheel.base.ids import PARTITIONS, run_id
from celery_wheel.db.statements.bulk import chunks
from celery_wheel.workflows.sql import definitions as workflows
from celery_wheel.workflows.sql.advancing import Advance, Start
from tests.support import wait_for


def run(bench):
    for measure in bench.cases({"rate": rate, "gap": gap, "shards": shards}).values():
        measure(bench)


def rate(bench):
    count, window_s = bench.size(100_000, quick=6000), bench.size(10, quick=2)
    with bench.trial():
        plain = tracked.measure(Site(bench), bench.size(6000, quick=1000), tracked=False)
    with bench.trial():
        site = Site(bench)
        site.wheel.workflows.put("line", line_of("empty", 3))
        open_runs(site.wheel, "line", count)
        node = site.start_node()
        node.wait_until(lambda: not site.wheel.runs.list(state=["waiting", "sending"], limit=1), interval=0.5)
        site.start_worker()
        wait_for(lambda: succeeded(site) > 500, interval=0.5)
        before, began_s = succeeded(site), time.perf_counter()
        time.sleep(window_s)
        took_s = time.perf_counter() - began_s
        ours = (succeeded(site) - before) / took_s
    bench.record(
        f"steps, with {count:,} workflow runs open",
        ours,
        "a second",
        peers={"plain worker": plain},
        better="higher",
        target="0.55x",
        note=f"over {window_s} s; each step begins another",
    )


def gap(bench):
    length, rounds = bench.size(50, quick=10), bench.size(4, quick=1)

    def median_gap_ms(site, start):
        gaps_s = []
        # The first round warms the worker up.
        for number in range(rounds + 1):
            start()
            marks = site.project.wait_for_journal("mark", (number + 1) * length)[-length:]
            gaps_s += [after["at"] - before["at"] for before, after in pairwise(marks) if number]
        return median(gaps_s) * 1000

    with bench.trial():
        site = Site(bench)
        site.start_worker(plain=True)
        marks = (site.plain.signature("mark", immutable=True) for _ in range(length * (rounds + 1)))
        theirs = median_gap_ms(site, lambda: chain(*(next(marks) for _ in range(length))).apply_async())
    with bench.trial():
        site = Site(bench)
        site.wheel.workflows.put("line", line_of("mark", length))
        site.start_node()
        site.start_worker()
        ours = median_gap_ms(site, lambda: site.wheel.workflows.start("line"))
    bench.record(
        "from one step to the next, median", ours, "ms", peers={"Celery chain": theirs}, target="20 ms"
    )


def shards(bench):
    with bench.trial():
        site = Site(bench)
        site.start_node()
        site.start_worker()
        took_s(site.wheel, 100)
        for count in bench.size((2500, 5000, 10_000), quick=(500, 1000)):
            whole_s = took_s(site.wheel, count)
            note = f"{whole_s / count * 1000:.2f} ms a shard"
            bench.record(f"a step with {count:,} shards", whole_s, "s", target="linear", note=note)


def took_s(wheel, count):
    steps = {"walk": {"task": "empty", "shards": count}, "join": {"task": "empty", "needs": ["walk"]}}
    wheel.workflows.put("sweep", steps)
    id = wheel.workflows.start("sweep").id
    done = wait_for(lambda: (run := wheel.workflows.get_run(id)).is_finished and run, 120, interval=0.25)
    assert done.state == "succeeded", done.error
    return (done.finished_at - done.created_at).total_seconds()


def line_of(task, length):
    return {
        f"step {number}": {"task": task, "external": True, "needs": [f"step {number - 1}"] if number else []}
        for number in range(length)
    }


def open_runs(wheel, name, count):
    """The rows that `start` writes, but many in each transaction, since starting is not what is measured."""
    (database,) = wheel.context.store.databases
    workflow = database.execute(lambda connection: workflows.load(connection, database))[name]

    def begin(connection, numbers):
        now_us = database.now_us()
        advance = Advance(connection, database, now_us)
        advance.start([Start(workflow, run_id(now_us, n % PARTITIONS), "{}", now_us) for n in numbers])
        advance.write()

    for numbers in chunks(range(count)):
        database.transact(lambda connection, numbers=numbers: begin(connection, numbers))


def succeeded(site):
    query = "SELECT COUNT(*) FROM celery_wheel_runs WHERE state = 'succeeded'"
    return site.wheel.context.store.databases[0].execute(lambda c: c.exec_driver_sql(query).scalar())
