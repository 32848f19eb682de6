"""Workflows: steps a second with many runs open, the gap between two steps, and the cost of shards."""

import time
from functools import partial
from itertools import pairwise
from statistics import median

from celery import chain

from benchmarks.harness.turns import medians_by_turns
from benchmarks.scheduling.delaying import Site
from celery_wheel.base.ids import PARTITIONS, run_id
from celery_wheel.db.queries import chunks
from celery_wheel.workflows.sql import definitions as workflows
from celery_wheel.workflows.sql.advancing import Advancer, Start
from tests.support import wait_for

LENGTH = 5
_FIRST, _LAST = ["mark", *["empty"] * (LENGTH - 1)], [*["empty"] * (LENGTH - 1), "mark"]
_DBOS = """
    from concurrent.futures import ThreadPoolExecutor
    from dbos import DBOS

    DBOS(config={{"name": "bench", "system_database_url": {url!r}, "log_level": "ERROR"}})

    @DBOS.step()
    def empty_step():
        pass

    @DBOS.workflow()
    def line(_):
        for _ in range({length}):
            empty_step()

    DBOS.launch()
    with ThreadPoolExecutor({threads}) as pool:
        list(pool.map(line, range(50)))
        began_s = time.perf_counter()
        list(pool.map(line, range({count})))
        print({count} * {length} / (time.perf_counter() - began_s))
    os._exit(0)
"""


def run(bench):
    cases = {"rate": rate, "dbos": beside_dbos, "open": with_many_open, "gap": gap, "shards": shards}
    for measure in bench.cases(cases).values():
        measure(bench)


def rate(bench):
    count, turns = bench.size(2000, quick=1000), bench.size(3, quick=1)
    chains, ours = medians_by_turns(
        lambda side: side(bench, count), (rate_of_chains, rate_of_workflows), turns
    )
    note = f"{count:,} workflows of {LENGTH} empty steps; prefork, 2 processes; median of {turns}"
    peers = {"Celery chains": chains}
    bench.record("workflow steps", ours, "a second", peers=peers, better="higher", target="1.5x", note=note)


def beside_dbos(bench):
    count, turns = bench.size(2000, quick=600), bench.size(3, quick=1)
    sides = rate_of_dbos, partial(rate_of_workflows, database="postgresql")
    dbos, ours = medians_by_turns(lambda side: side(bench, count), sides, turns)
    note = f"DBOS in one process with no broker, at the better of 1 and 8 threads; median of {turns}"
    work = "workflow steps on PostgreSQL"
    bench.record(work, ours, "a second", peers={"DBOS": dbos}, better="higher", target="2x", note=note)


def rate_of_chains(bench, count):
    with bench.trial():
        site = Site(bench)
        for tasks in (_FIRST, *[["empty"] * LENGTH] * count, _LAST):
            chain(*(site.plain.signature(task, immutable=True) for task in tasks)).apply_async()
        site.start_worker(plain=True)
        return rate_between_marks(site, count)


def rate_of_workflows(bench, count, database="mariadb"):
    with bench.trial():
        site = Site(bench, database)
        for name, tasks, times in (
            ("first", _FIRST, 1),
            ("line", ["empty"] * LENGTH, count),
            ("last", _LAST, 1),
        ):
            site.wheel.workflows.put(name, steps_of(tasks))
            open_runs(site.wheel, name, times)
        site.start_node().wait_until(lambda: not site.wheel.runs.list(state=["waiting", "sending"], limit=1))
        site.start_worker()
        found = rate_between_marks(site, count)
        wait_for(lambda: succeeded(site) == (count + 2) * LENGTH, 5)
        return found


def rate_between_marks(site, count):
    """From the first step of the first workflow to the last step of the last. A queue keeps them in order."""
    wait_for(lambda: len(site.project.journal("mark")) == 2, timeout=300, interval=0.5)
    first, last = site.project.journal("mark")
    return count * LENGTH / (last["at"] - first["at"])


def rate_of_dbos(bench, count):
    def with_threads(threads):
        with bench.trial():
            source = _DBOS.format(
                url=bench.database("postgresql"), length=LENGTH, count=count, threads=threads
            )
            return float(bench.project().write().python(source).stdout.split()[-1])

    return max(map(with_threads, (1, 8)))


def with_many_open(bench):
    count, window_s = bench.size(100_000, quick=12_000), bench.size(10, quick=2)
    chains = rate_of_chains(bench, bench.size(2000, quick=600))
    with bench.trial():
        site = Site(bench)
        site.wheel.workflows.put("line", line_of("empty", LENGTH))
        open_runs(site.wheel, "line", count)
        node = site.start_node()
        node.wait_until(lambda: not site.wheel.runs.list(state=["waiting", "sending"], limit=1), interval=0.5)
        site.start_worker()
        wait_for(lambda: succeeded(site) > 500, interval=0.5)
        before, began_s = succeeded(site), time.perf_counter()
        time.sleep(window_s)
        ours = (succeeded(site) - before) / (time.perf_counter() - began_s)
    bench.record(
        f"steps, with {count:,} workflow runs open",
        ours,
        "a second",
        peers={"Celery chains": chains},
        better="higher",
        target="1.5x",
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
        "from one step to the next, median", ours, "ms", peers={"Celery chain": theirs}, target="5 ms"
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
    return steps_of([task] * length)


def steps_of(tasks):
    return {
        f"step {number}": {"task": task, "external": True, "needs": [f"step {number - 1}"] if number else []}
        for number, task in enumerate(tasks)
    }


def open_runs(wheel, name, count):
    """The rows that `start` writes, but many in each transaction, since starting is not what is measured."""
    (database,) = wheel.context.store.databases
    workflow = database.execute(lambda connection: workflows.load(connection, database))[name]

    def begin(connection, numbers):
        now_us = database.now_us()
        advancer = Advancer(connection, database, now_us)
        for number in numbers:
            advancer.start(Start(workflow, run_id(now_us, number % PARTITIONS), "{}", now_us))
        advancer.write()

    for numbers in chunks(range(count)):
        database.transact(lambda connection, numbers=numbers: begin(connection, numbers))


def succeeded(site):
    query = "SELECT COUNT(*) FROM celery_wheel_runs WHERE state = 'succeeded'"
    return site.wheel.context.store.databases[0].execute(lambda c: c.exec_driver_sql(query).scalar())
