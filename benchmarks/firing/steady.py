"""1,000 firings a second, spread evenly: how late each reaches the broker."""

import math
import time
from datetime import datetime

from benchmarks.harness import AtLeast, percentile
from benchmarks.scheduling.arrivals import Arrivals, sleep_until
from benchmarks.scheduling.contenders import Variant, Wheel
from benchmarks.scheduling.workloads import Steady

PERIOD_S = 5
# How long after the window stragglers are waited for. The lateness of one that has not come is a lower bound.
GRACE_S = 1


def run(bench):
    cases = {
        "small arguments": ("", 0, "10 ms"),
        "10 KB of arguments": ("10 KB of arguments, ", 10_000, "20 ms"),
    }
    for prefix, argument_bytes, target in bench.cases(cases).values():
        with bench.trial():
            wheel = Wheel(bench, Variant(argument_bytes=argument_bytes))
            wheel.start()
            report(bench, prefix, measure(bench, wheel, duration_s=bench.size(15, quick=2)), target)


def rate(bench):
    return bench.size(1000, quick=20)


def report(bench, prefix, lateness_ms, target="10 ms"):
    work = f"{prefix}{rate(bench):,} a second"
    bench.record(f"{work}: median lateness", percentile(lateness_ms, 50), "ms")
    bench.record(f"{work}: p99 lateness", percentile(lateness_ms, 99), "ms", target=target)
    bench.record(f"{work}: worst lateness", max(lateness_ms), "ms", note=f"of {len(lateness_ms):,} firings")
    bench.record(
        f"{work}: not sent", sum(isinstance(late, AtLeast) for late in lateness_ms), "firings", target="0"
    )
    bench.record(f"{work}: early", sum(late < 0 for late in lateness_ms), "firings", target="0")


def measure(bench, wheel, duration_s):
    """The lateness of each firing in a window, in milliseconds. The nodes must be running, and are killed."""
    load = Steady(rate(bench), PERIOD_S, math.floor(time.time()), wheel.variant.argument_bytes)
    wheel.store(load)
    # By then the nodes have caught up on what fell due while the entries were being stored.
    first_s = math.ceil(time.time()) + 2 + wheel.variant.argument_bytes // 2500
    firings = range((first_s - load.start_s) * load.rate, (first_s + duration_s - load.start_s) * load.rate)
    with Arrivals(wheel.broker_url) as arrivals:
        sleep_until(first_s - 0.2)
        ended_s = first_s + duration_s + GRACE_S
        arrivals.watch(ended_s)
        wheel.kill()
        messages = arrivals.messages()

    lateness_ms = {}
    for (headers, args), arrived_s in zip(messages, arrivals.times_s, strict=False):
        if headers["periodic_task_name"].startswith("steady"):
            due_s = datetime.fromisoformat(headers["wheel_due_at"].replace("Z", "+00:00")).timestamp()
            firing = round((due_s - load.start_s) * load.rate)
            assert firing % load.count == args[0], f"entry {args[0]} was sent out of its phase"
            if firing in firings:
                assert firing not in lateness_ms, f"firing {firing} was sent twice"
                lateness_ms[firing] = (arrived_s - load.start_s - firing / load.rate) * 1000
    assert lateness_ms, f"nothing was sent:\n{wheel.logs()}"
    return [lateness_ms.get(k, AtLeast((ended_s - load.start_s - k / load.rate) * 1000)) for k in firings]
