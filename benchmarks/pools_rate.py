"""Empty tasks through a pool, which keeps priorities strict, against a plain worker that prefetches."""

from statistics import median

from celery import Celery

from celery_wheel import Wheel

SLOTS = 2

_TASKS = """
@app.task(name="empty")
def empty():
    pass


@app.task(name="mark")
def mark():
    record("mark")
"""


def run(bench):
    count = bench.size(3000, quick=100)
    for label, kind in bench.cases({"Redis": "redis", "RabbitMQ": "rabbitmq"}).items():
        bench.warm_up(kind, "mariadb")
        # In turns, so that a drift in the machine's speed falls on both.
        rounds = [
            [measure(bench, kind, count, pooled) for pooled in (True, False)]
            for _ in range(bench.size(3, quick=1))
        ]
        ours, plain = map(median, zip(*rounds, strict=True))
        bench.record(
            f"{count:,} empty tasks on {label}, {SLOTS} slots",
            ours,
            "tasks/s",
            peers={"plain worker": plain},
            better="higher",
            target="0.9x",
            note=f"median of {len(rounds)}",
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
