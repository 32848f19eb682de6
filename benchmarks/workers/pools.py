"""A video site's mixed load on 16 slots: the delay from due time to task start."""

import math
import time
from statistics import fmean

from benchmarks.harness import percentile
from benchmarks.scheduling.arrivals import sleep_until
from benchmarks.scheduling.contenders import RedBeat, Variant, Wheel
from benchmarks.scheduling.rowlock import RowLock
from benchmarks.scheduling.video_site import MEAN_RUNTIME_S, VideoSite

POOLS = {
    "switches": {"tasks": ["switch"], "concurrency": 2, "priority": "critical"},
    "pushes": {"tasks": ["push"], "concurrency": 6},
    "reports": {"tasks": ["report"], "concurrency": 8, "priority": "low", "helps": ["pushes"]},
}
ROW_LOCK_PROCESSES = 3
CLASSES = {"switch": "switches (important)", "push": "pushes", "report": "reports"}
TARGETS = {
    ("switch", "mean"): "20x the row-lock scheduler",
    ("switch", "p99"): "20x the row-lock scheduler, and 50 ms",
    (None, "mean"): "40% below the row-lock scheduler",
}

_TASKS = f"""
from benchmarks.scheduling.video_site import VideoSite


def work(task, number, due_s, runtime_s):
    record("ran", kind=task.name, number=number, due_s=due_s)
    time.sleep(runtime_s)


for kind in {list(MEAN_RUNTIME_S)!r}:
    app.task(name=kind, bind=True)(work)


@signals.worker_ready.connect
def ready(**_):
    record("ready")
"""


def run(bench):
    bench.warm_up("mariadb", "zookeeper")
    delays = {}
    for contender, nodes in ((Wheel, 1), (RowLock, ROW_LOCK_PROCESSES), (RedBeat, 1)):
        with bench.trial():
            delays[contender.name] = measure(bench, contender(bench, Variant(nodes=nodes)))

    for kind, label in {**CLASSES, None: "all tasks"}.items():
        of_kind = {name: [ms for each, ms in ran if kind in (None, each)] for name, ran in delays.items()}
        for statistic, summarize in (("mean", fmean), ("p99", lambda values: percentile(values, 99))):
            peers = {name: summarize(values) for name, values in of_kind.items()}
            ours = peers.pop(Wheel.name)
            change = ours / peers[RowLock.name] - 1
            bench.record(
                f"{label}: {statistic} delay",
                ours,
                "ms",
                peers=peers,
                target=TARGETS.get((kind, statistic), ""),
                note=f"{change:+.1%} against the row-lock scheduler, of {len(of_kind[Wheel.name]):,} tasks",
            )


def measure(bench, contender):
    """The class of each task, and its delay in milliseconds."""
    project = contender.project
    pooled = isinstance(contender, Wheel)
    project.write(
        contender.source + _TASKS, **contender.settings, **({"wheel_pools": POOLS} if pooled else {})
    )
    if pooled:
        project.start("wheel", "pools", *POOLS)
    else:
        project.start("worker", f"--concurrency={sum(pool['concurrency'] for pool in POOLS.values())}")
    project.wait_for_journal("ready", len(POOLS) if pooled else 1, timeout=300)

    load = VideoSite(
        start_s=math.ceil(time.time()) + bench.size(8, quick=12),
        cycles=bench.size(3, quick=1),
        cycle_s=bench.size(8, quick=3),
        pushes=bench.size(1000, quick=20),
        reports=bench.size(24, quick=2),
    )
    if isinstance(contender, RedBeat):
        project.python(f"{load!r}.store_in_redbeat(app)")
    elif pooled:
        project.python(f"storing.in_wheel(app, {load!r}.entries())")
    else:
        contender.store(load)
    contender.start()
    assert time.time() < load.start_s - 1, f"{contender.name} was not up in time. Use a quieter machine."

    # Reading the journal takes CPU, so not before the last task is due.
    sleep_until(load.start_s + load.cycles * load.cycle_s)
    count = len(load.firings())
    ran = project.wait_for_journal("ran", count, timeout=300)
    assert sorted(entry["number"] for entry in ran) == list(range(count)), "a task ran twice"
    return [(entry["kind"], (entry["at"] - entry["due_s"]) * 1000) for entry in ran]
