"""1,000,000 stored schedules, few of them due: start-up, idle cost, lateness and memory."""

import time

from benchmarks.firing import idle, steady
from benchmarks.scheduling.arrivals import Arrivals, sleep_until
from benchmarks.scheduling.contenders import Variant, Wheel
from benchmarks.scheduling.workloads import Dormant, Single


def run(bench):
    count = bench.size(1_000_000, quick=1000)
    prefix = f"{count:,} stored"
    wheel = Wheel(bench, Variant())
    began_s = time.monotonic()
    wheel.store(Dormant(count))
    bench.record(f"{prefix}: `put_many`", count / (time.monotonic() - began_s), "a second", better="higher")

    overdue = Single(time.time() + 3)
    wheel.store(overdue)
    sleep_until(overdue.due_s)
    with Arrivals(wheel.broker_url) as arrivals:
        launched_s = time.time()
        wheel.launch()
        arrivals.watch(launched_s + 60, count=1)
    assert arrivals.times_s, f"nothing was sent:\n{wheel.logs()}"
    first_ms = (arrivals.times_s[0] - launched_s) * 1000
    bench.record(f"{prefix}: from launching a node to its first firing", first_ms, "ms", target="3,000 ms")

    idle.report(bench, prefix, wheel)
    steady.report(bench, f"{prefix}, ", steady.measure(bench, wheel, duration_s=bench.size(10, quick=2)))
    bench.record(f"{prefix}: the node's peak memory", wheel.peak_mb, "MB", target="200 MB")
