"""Limits: keeping a rate, handing a key on, many keys, a small tenant behind a big one, and unlimited tasks."""

import random
import time
from bisect import bisect_left
from contextlib import closing
from functools import partial
from itertools import pairwise
from statistics import median

from celery import Celery
from sqlalchemy import select

from benchmarks.harness.turns import medians_by_turns
from benchmarks.scheduling.filling import Filler
from benchmarks.scheduling.limiting import POLL_S, RETRY_S, Dbos, Ours, Recipe
from celery_wheel import Wheel
from celery_wheel.store.schema import limit_places
from tests.support import wait_for

RATE = 100
_PEERS = {"Redis and retry": Recipe, "DBOS": Dbos}


def run(bench):
    cases = {"rate": rate, "handover": handover, "keys": many_keys, "tenant": small_tenant, "free": unlimited}
    for measure in bench.cases(cases).values():
        measure(bench)


def on_each_side(bench, measure, **limit):
    """Return our figure and the peers'."""

    def on(side):
        with bench.trial():
            return measure(side(bench, **limit))

    return on(Ours), {name: on(side) for name, side in _PEERS.items()}


def rate(bench):
    window_s, backlog = bench.size(8, quick=2), bench.size(2500, quick=1200)

    def measure(side):
        side.send([(0, 0)] * backlog)
        from_s = side.start(bench.size(4, quick=2))
        starts_s = [one["began"] for one in side.ran(backlog, from_s + window_s + 0.1)]
        first, middle, last = (bisect_left(starts_s, from_s + window_s * part) for part in (0, 0.5, 1))
        fullest = max(bisect_left(starts_s, at_s + 1) - n for n, at_s in enumerate(starts_s))
        return (last - first) / window_s, fullest, (last - middle) / (window_s / 2)

    ours, peers = on_each_side(bench, measure, rate=RATE)
    note = f"four workers and a backlog of {backlog:,}; over {window_s} s from when the last worker is ready"
    means, fullest, later = ({name: figures[index] for name, figures in peers.items()} for index in range(3))
    work = f"starts at a rate of {RATE} a second"
    bench.record(work, ours[0], "a second", peers=means, better="higher", target="98", note=note)
    note = "by then our workers have moved the backlog to the store"
    bench.record("the same, in the second half", ours[2], "a second", peers=later, better="higher", note=note)
    bench.record("the most in any second", ours[1], "starts", peers=fullest, target="105 at most")


def handover(bench):
    count = bench.size(50, quick=15)

    def measure(side):
        side.send([(0, 0.02)] * count)
        ran = side.ran(count, side.start(2) + 30)
        return median(after["began"] - before["at"] for before, after in pairwise(ran)) * 1000

    ours, peers = on_each_side(bench, measure)
    note = f"{count} tasks of one key; the recipe retries after {RETRY_S} s, and DBOS polls every {POLL_S} s"
    bench.record(
        "from a task's end to its key's next start, median",
        ours,
        "ms",
        peers=peers,
        target="20 ms",
        note=note,
    )


def many_keys(bench):
    keys, window_s = bench.size(10_000, quick=1000), bench.size(6, quick=2)
    calls = [(key, 0) for key in range(keys) for _ in range(2)]
    # A key's second task comes close behind its first, as it does when the limit is needed.
    dice = random.Random(0)
    calls = [call for _, call in sorted((n + dice.uniform(0, 20), call) for n, call in enumerate(calls))]

    def measure(side):
        side.send(calls)
        from_s = side.start(2)
        ends_s = sorted(one["at"] for one in side.ran(len(calls), from_s + window_s) if one["at"] > from_s)
        return len(ends_s) / (ends_s[-1] - from_s) if ends_s else 0

    ours, peers = on_each_side(bench, measure)
    note = f"two empty tasks for each key, within 20 places of each other; two workers; over {window_s} s"
    bench.record(
        f"{keys:,} keys at concurrency 1",
        ours,
        "a second",
        peers=peers,
        better="higher",
        target="2x",
        note=note,
    )


def small_tenant(bench):
    count, tries = bench.size(1_000_000, quick=10_000), bench.size(20, quick=5)
    with bench.trial():
        limits = {"it": {"tasks": "work", "rate": RATE, "fair_by": "key"}}
        side, app = Ours(bench, wheel_limits=limits), Celery(set_as_current=False)
        app.conf.update(side.settings)
        wheel = Wheel(app)
        (database,) = bench.enter(closing(wheel.context.store)).databases
        side.send([("big", 0)] * 500)
        side.start(1)
        wait_for(lambda: wheel.limits.get("it").waiting + len(side.project.journal("ran")) > 490)
        side.workers[0].stop()
        last = select(limit_places.c.ticket).order_by(limit_places.c.round.desc()).limit(1)
        Filler(database.engine).limit_line(database.execute(lambda sql: sql.scalar(last))[:-2], count)
        side.start(2)
        side.project.wait_for_journal("ready", 3)
        waits_s = []
        for number in range(tries):
            sent_s = time.time()
            side.send([(f"small {number}", 0)])
            ran = wait_for(
                lambda n=number: [one for one in side.project.journal("ran") if one["key"] == f"small {n}"],
                interval=0.1,
            )
            waits_s.append(ran[0]["began"] - sent_s)
        assert wheel.limits.get("it").waiting > count * 0.8
    work = f"a small tenant's task behind {count:,}, the slowest of {tries}"
    note = f"at {RATE} a second, with the big tenant's in the store; median {median(waits_s) * 1000:.0f} ms"
    bench.record(work, max(waits_s) * 1000, "ms", target="250 ms", note=note)


def start_of(side, key):
    return next((one["began"] for one in side.project.journal("ran") if one["key"] == key), None)


def unlimited(bench):
    count, turns, statements = bench.size(8000, quick=2000), bench.size(3, quick=1), {}

    def measure(name, **settings):
        with bench.trial():
            side, app = Ours(bench, **settings), Celery(set_as_current=False)
            app.conf.update(side.settings)
            (database,) = bench.enter(closing(Wheel(app).context.store)).databases
            side.send([(0, 0)] * count, task="other")
            side.start(1)
            before = statements_so_far(database)
            ran = side.ran(count, time.time() + 60)
            statements[name] = statements_so_far(database) - before
            return count / (ran[-1]["at"] - ran[0]["began"])

    sides = partial(measure, "with"), partial(measure, "without", wheel_limits={})
    ours, theirs = medians_by_turns(lambda side: side(), sides, turns)
    peer, note = "the same without wheel_limits", "a worker's start, heartbeats and idle sweep"
    bench.record(
        "tasks that no limit matches", ours, "a second", peers={peer: theirs}, better="higher", target="1x"
    )
    work = f"SQL statements during {count:,} of them"
    bench.record(
        work, statements["with"], "", peers={peer: statements["without"]}, target="none for a task", note=note
    )


def statements_so_far(database):
    return int(
        database.execute(lambda sql: sql.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Questions'").one()[1])
    )
