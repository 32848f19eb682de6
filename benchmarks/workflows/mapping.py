"""A step that is mapped over a list, and its join, beside a Celery chord on Redis."""

from celery import Celery

from celery_wheel import Wheel
from tests.support import wait_for

SOURCE = """
    from celery import chord

    @app.task(name="find")
    def find(count):
        record("find")
        return list(range(count))

    @app.task(name="find_and_fan_out")
    def find_and_fan_out(count):
        record("find")
        chord(double.s(item) for item in range(count))(join.s())

    @app.task(name="double")
    def double(item):
        return 2 * item

    @app.task(name="join")
    def join(doubled):
        record("join", is_right=doubled == list(range(0, 2 * len(doubled), 2)), count=len(doubled))
"""
STEPS = {
    "find": {"task": "find", "external": True},
    "doubled": {"task": "double", "map": "find", "external": True},
    "join": {"task": "join", "needs": ["doubled"], "external": True},
}
_WARM_UP = 100


def run(bench):
    sizes = bench.size((2500, 5000, 10_000), quick=(500, 1000))
    chord_s = of_chord(bench, sizes[-1])
    for count, whole_s in zip(sizes, of_map(bench, sizes), strict=True):
        is_largest = count == sizes[-1]
        bench.record(
            f"a map over {count:,} and its join",
            whole_s,
            "s",
            peers={"Celery chord": chord_s} if is_largest else {},
            target="2x" if is_largest else "linear",
            note=f"{whole_s / count * 1000:.2f} ms an element; prefork, 2 processes",
        )


def of_chord(bench, count):
    """The list is made in a task, which then sends the chord. Only a chord needs a result backend."""
    with bench.trial():
        broker_url = bench.broker("redis")
        project = bench.project().write(SOURCE, broker_url=broker_url, result_backend=broker_url)
        app = Celery(broker=broker_url, set_as_current=False)
        project.worker("--concurrency=2", "--loglevel=WARNING", wait=False)
        return timed_s(project, [count], lambda count: app.send_task("find_and_fan_out", [count]))[0]


def of_map(bench, sizes):
    with bench.trial():
        settings = {"broker_url": bench.broker("redis"), "wheel_url": bench.database("mariadb")}
        project, app = bench.project().write(SOURCE, **settings), Celery(set_as_current=False)
        app.conf.update(settings)
        workflows = Wheel(app).workflows
        workflows.put("doubling", STEPS)
        project.start("beat", "--scheduler=wheel", "--loglevel=WARNING")
        project.worker("--concurrency=2", "--loglevel=WARNING", wait=False)
        return timed_s(project, sizes, lambda count: workflows.start("doubling", {"count": count}))


def timed_s(project, sizes, start):
    """From the first line of the task that makes the list to that of the join, which must get every result."""
    found = []
    for number, count in enumerate((_WARM_UP, *sizes), 1):
        start(count)
        wait_for(lambda number=number: len(project.journal("join")) == number, timeout=300, interval=0.2)
        began, joined = project.journal("find")[-1], project.journal("join")[-1]
        assert (joined["is_right"], joined["count"]) == (True, count)
        found.append(joined["at"] - began["at"])
    return found[1:]
