"""How fast delays are stored, and how fast overdue ones are released, beside a plain `apply_async` loop."""

import time

from benchmarks.scheduling.arrivals import Arrivals
from benchmarks.scheduling.delaying import Site, rate_of

PLAIN = "apply_async loop"


def run(bench):
    site, count = Site(bench), bench.size(10_000, quick=200)
    signatures = [site.empty.s(number) for number in range(count)]
    site.wheel.delay(site.empty, after=86_400)
    site.plain_empty.apply_async()

    plain = rate_of(count, lambda: [site.plain_empty.apply_async((n,)) and None for n in range(count)])
    site.plain.control.purge()
    details = {"peers": {PLAIN: plain}, "better": "higher"}
    one_by_one = rate_of(count, lambda: [site.wheel.delay(one, after=86_400) and None for one in signatures])
    bench.record("wheel.delay in a loop", one_by_one, "a second", target="0.7x", **details)

    overdue = bench.size(100_000, quick=500)
    many = rate_of(overdue, lambda: site.wheel.delay_many(site.empty.s(n) for n in range(overdue)))
    bench.record("wheel.delay_many", many, "a second", target="2x", **details)

    with Arrivals(site.broker_url) as arrivals:
        site.start_node()
        arrivals.watch(time.time() + 120, overdue, pause_s=0.02)
    times_s = arrivals.times_s
    assert len(times_s) == overdue, f"{len(times_s)} of {overdue} were sent"
    # The first batch was read before its arrival started the clock, so it is not counted.
    timed = overdue - times_s.count(times_s[0])
    released = timed / (times_s[-1] - times_s[0]) if timed else float("nan")
    bench.record(f"releasing {overdue:,} overdue tasks", released, "a second", target="15x", **details)
