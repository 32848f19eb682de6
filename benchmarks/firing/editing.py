"""100 edits a second among 100,000 schedules: how late the others fire, and how soon an edit takes hold."""

import sys
import time
from datetime import datetime, timezone

from benchmarks.firing import steady
from benchmarks.harness import percentile
from benchmarks.operating.managing import client_of
from benchmarks.scheduling.arrivals import Arrivals, sleep_until
from benchmarks.scheduling.contenders import Variant, Wheel
from benchmarks.scheduling.workloads import TASK, Dormant
from celery_wheel import once

EDITOR = """
import itertools, random
from proj import *
from celery_wheel import Wheel

schedules, began_s = Wheel(app).schedules, time.time()
for number in itertools.count():
    time.sleep(max(0, began_s + number / {rate} - time.time()))
    schedules.put(f"dormant-{{random.randrange({count})}}", "noop", "1d", args=[number])
    record("edited")
"""


def run(bench):
    count, rate = bench.size((100_000, 100), quick=(200, 10))
    wheel = Wheel(bench, Variant())
    wheel.store(Dormant(count))
    wheel.start()

    holds_ms = take_hold_ms(wheel, bench.size(30, quick=2))
    bench.record("from `put` to its first message: median", percentile(holds_ms, 50), "ms")
    bench.record("from `put` to its first message: worst", max(holds_ms), "ms", target="250 ms")

    editor = wheel.project.spawn(sys.executable, "-c", EDITOR.format(rate=rate, count=count))
    wheel.project.wait_for_journal("edited")
    lateness_ms = steady.measure(bench, wheel, duration_s=bench.size(10, quick=2))
    editor.kill()
    edits_s = [edit["at"] for edit in wheel.project.journal("edited")]
    made = (len(edits_s) - 1) / (edits_s[-1] - edits_s[0])
    bench.record(f"edits among {count:,}", made, "a second", better="higher", target=f"{rate}")
    steady.report(bench, "meanwhile, ", lateness_ms)


def take_hold_ms(wheel, repeats):
    """Each edit makes a dormant schedule due at once. The first only shows that the node is firing."""
    schedules, times_ms = client_of(wheel), []
    with Arrivals(wheel.broker_url) as arrivals:
        for number in range(repeats + 1):
            # Out of step with the node's probe.
            sleep_until(time.time() + number * 0.037 % 0.2)
            schedules.put(f"dormant-{number}", TASK, once(datetime.now(timezone.utc)), external=True)
            put_s = time.time()
            arrivals.watch(put_s + 60, count=number + 1)
            times_ms.append((arrivals.times_s[number] - put_s) * 1000)
    return times_ms[1:]
