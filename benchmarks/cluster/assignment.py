"""The leader's decisions in simulation: what a join moves, and how long one takes for 100 nodes."""

import random
import time

from celery_wheel.base.ids import PARTITIONS, partition_of
from celery_wheel.cluster.rules.assignment import Assignment, assign
from celery_wheel.cluster.rules.capacity import NodeReport

# From daily to each second, with the share of schedules at each.
PERIODS_S = {86_400: 40, 3_600: 30, 300: 15, 60: 10, 10: 4, 1: 1}
REVIEW_S = 3


def run(bench):
    count = bench.size(100_000, quick=10_000)
    loads = partition_loads(count)
    for size in (1, 2, 4, 9, 19):
        nodes = names(size)
        before, _ = settle(Assignment(), nodes, loads)
        after, _ = settle(before, [*nodes, "newcomer"], loads)
        bench.record(
            f"a node joins {size}, {count:,} schedules: load moved",
            moved_percent(before, after, loads),
            "%",
            target=f"about {100 / (size + 1):.0f}%",
        )

    count = bench.size(10_000_000, quick=100_000)
    loads, nodes = partition_loads(count), names(100)
    settled, first_s = settle(Assignment(), nodes, loads)
    joined, join_s = settle(settled, [*nodes, "newcomer"], loads)
    _, loss_s = settle(settled, nodes[::2], loads)
    work = f"100 nodes, {count:,} schedules"
    for event, took_s in (("from nothing", first_s), ("a join", join_s), ("half are lost", loss_s)):
        bench.record(f"{work}, {event}: slowest decision", took_s * 1000, "ms", target="1 s")
    bench.record(f"{work}, a join: load moved", moved_percent(settled, joined, loads), "%", target="about 1%")
    busiest = max(sum(loads[p] for p in held) for held in settled.partitions.values())
    bench.record(f"{work}: busiest over the mean", (busiest / sum(loads) * len(nodes) - 1) * 100, "%")


def names(count):
    return [f"node-{number}" for number in range(count)]


def partition_loads(count):
    rng, loads = random.Random(0), [0.0] * PARTITIONS
    for number, period_s in enumerate(rng.choices(list(PERIODS_S), list(PERIODS_S.values()), k=count)):
        loads[partition_of(f"schedule:{number}")] += 1 / period_s
    return loads


def settle(state, nodes, loads):
    """The assignment a minute later, and the CPU time of its slowest decision."""
    # The largest reports there can be: within the hour, every node has fired some of every partition.
    report = NodeReport(loads={partition: load / len(nodes) for partition, load in enumerate(loads)})
    reports = dict.fromkeys(nodes, report)
    slowest_s = 0.0
    for _ in range(60 // REVIEW_S):
        began_s = time.process_time()
        state = assign(state, reports, REVIEW_S)
        slowest_s = max(slowest_s, time.process_time() - began_s)
    return state, slowest_s


def moved_percent(before, after, loads):
    old, new = before.owners, after.owners
    return sum(load for p, load in enumerate(loads) if old[p] != new[p]) / sum(loads) * 100
