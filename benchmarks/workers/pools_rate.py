"""Empty tasks through a pool, which keeps priorities strict, against a plain worker that prefetches."""

from functools import partial

from celery import Celery

from benchmarks.harness.turns import medians_by_turns
from celery_wheel import Wheel

SLOTS = 2
TARGETS = {"redis": "2.4x", "rabbitmq": "1x"}

_TASKS = """
@app.task(name="empty")
def empty():
    pass


@app.task(name="mark")
def mark():
    record("mark")
"""


def run(bench):
    count, turns = bench.size(6000, quick=100), bench.size(3, quick=1)
    for label, kind in bench.cases({"Redis": "redis", "RabbitMQ": "rabbitmq"}).items():
        bench.warm_up(kind, "mariadb")
        ours, plain = medians_by_turns(partial(measure, bench, kind, count), (True, False), turns)
        bench.record(
            f"{count:,} empty tasks on {label}, {SLOTS} slots",
            ours,
            "tasks/s",
            peers={"plain worker": plain},
            better="higher",
            target=TARGETS[kind],
            note=f"median of {turns}",
        )


def measure(bench, kind, count, pooled):
    """Tasks a second, between the two marks at the ends of a backlog."""
    with bench.trial(), Celery(set_as_current=False) as app:
        settings = {"broker_url": bench.broker(kind)}
        if pooled:
            settings["wheel_url"] = bench.database("mariadb")
            settings["wheel_pools"] = {"quick": {"tasks": ["empty", "mark"], "concurrency": SLOTS}}
        app.conf.update(settings)
        if pooled:
            Wheel(app)
        for name in ("mark", *["empty"] * count, "mark"):
            app.send_task(name)
        project = bench.project().write(_TASKS, **settings)
        worker = project.start(
            *(("wheel", "pools", "quick") if pooled else ("worker", f"--concurrency={SLOTS}"))
        )
        worker.wait_until(lambda: len(project.journal("mark")) == 2, interval=0.25)
        first, last = project.journal("mark")
        return count / (last["at"] - first["at"])
