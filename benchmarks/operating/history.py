"""5,000,000 finished runs on MariaDB beside 50,000: lists, pages, metrics, lateness and pruning."""

import statistics
import time
from functools import partial

from benchmarks.firing import steady
from benchmarks.harness import percentile
from benchmarks.scheduling.contenders import Variant
from benchmarks.scheduling.features import run_lists
from benchmarks.scheduling.filling import BUSY
from benchmarks.scheduling.stocked import StockedSite, took_ms
from tests.support import wait_for

PATHS = [
    "/wheel",
    "/wheel/runs",
    "/wheel/schedules",
    f"/wheel/schedules/{BUSY}",
    "/api/wheel/status",
    "/metrics",
]


def run(bench):
    few, many = bench.size((50_000, 5_000_000), quick=(10_000, 50_000))
    reading, lateness = (
        bench.grid("Calls and pages", "ms"),
        bench.grid(f"Firing {steady.rate(bench):,} a second", "ms"),
    )
    pruning = bench.grid("Pruning", "runs a second", better="higher")
    for label, count in bench.cases({f"{count:,} runs": count for count in (few, many)}).items():
        with bench.trial():
            site = StockedSite(bench, Variant())
            fill = partial(site.fill, schedules=1000, delays=1000, workflow_runs=1000, failing_one_in=100)
            print(f"  {label}: filled in {took_ms(partial(fill, runs=count)) / 1000:.0f} s", flush=True)
            calls = {work: ways.api for work, ways in run_lists(site).items()}
            calls["schedules: pause"] = partial(site.wheel.schedules.pause, BUSY)
            calls |= {path: partial(site.visit, path) for path in PATHS}
            for work, call in calls.items():
                reading.put(work, label, patiently_ms(call, bench.size(8, quick=2)))

            lateness_ms = steady.measure(bench, site.beat, duration_s=bench.size(10, quick=1))
            for work, percent in (("median lateness", 50), ("p99 lateness", 99)):
                lateness.put(work, label, percentile(lateness_ms, percent))
            pruning.put("by an idle node", label, pruning_rate(site, few // 10, few * 8 // 10))


def patiently_ms(call, repeats):
    """A call that takes seconds is not repeated."""
    first_ms = took_ms(call)
    return first_ms if first_ms > 3000 else statistics.median(took_ms(call) for _ in range(repeats))


def pruning_rate(site, skipped, count):
    """Starts a node that keeps ten minutes of history, and times it from one old run's going to a later one's."""
    wheel, beat = site.wheel, site.beat
    site.forget("steady")
    oldest = wheel.runs.list(state="succeeded", oldest_first=True, limit=skipped + count)
    site.project.write(beat.source, **beat.settings, wheel_history=600)
    beat.launch()

    def gone_s(run):
        wait_for(
            lambda: not wheel.runs.list(state="succeeded", until=run.due_at, limit=1), 120, interval=0.05
        )
        return time.perf_counter()

    began_s = gone_s(oldest[skipped - 1])
    return count / (gone_s(oldest[-1]) - began_s)
