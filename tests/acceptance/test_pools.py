"""Priorities and pools, with real workers on both brokers."""

import json
import shlex
import signal
import sys
from itertools import pairwise

import kombu
import psutil
import pytest
from celery import Celery

from celery_wheel import Wheel
from celery_wheel.broker.queues import queue_depth
from tests.support import Redis, wait_for
from tests.support.reaper import is_alive

TASKS = """
from celery.worker.control import inspect_command

def work(task, label, until=None):
    request = task.request
    record("start", label=label, worker=request.hostname, priority=request.delivery_info["priority"],
           redelivered=request.delivery_info["redelivered"])
    while until and not os.path.exists(until):
        time.sleep(0.01)
    record("end", label=label)

for name in ("slow.work", "fast.work", "other.work"):
    app.task(name=name, bind=True)(work)
app.task(name="slow.late", bind=True, acks_late=True)(work)
app.task(name="slow.limited", bind=True, rate_limit="1/h")(work)

@app.task(name="slow.empty")
def empty():
    pass

@app.task(name="slow.retry", bind=True)
def retry(task):
    work(task, task.request.retries)
    if not task.request.retries:
        raise task.retry(countdown=0)

@inspect_command()
def standing(state):
    worker = state.consumer.controller
    from celery_wheel.compat.slots import slots
    member = worker.wheel_member
    return [member.name, slots(worker), member.load.reason is not None, member.recent_wait_s()]
"""

# Memory use that the test sets through a file, for each worker by its name.
MEMORY_FROM_A_FILE = """
import pathlib, sys
from celery_wheel.base.resources import Resources
from celery_wheel.base.process.usage import ResourceMonitor

full = pathlib.Path(os.environ.get("FULL", "never"))
ResourceMonitor.sample = lambda self: Resources(memory=0.9 if full.exists() else 0.1)
"""


class Site:
    """A project with pools, and a producer for it in this process."""

    def __init__(self, project, broker_url, pools, source="", **settings):
        settings |= {"broker_url": broker_url, "wheel_pools": pools}
        settings["wheel_url"] = f"sqlite:///{project.folder / 'wheel.sqlite3'}"
        self.project = project.write(TASKS + source, **settings)
        self.app, self.plain = Celery(set_as_current=False), Celery(set_as_current=False)
        self.app.conf.update(settings)
        self.plain.conf.update(settings)
        Wheel(self.app)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.app.close()
        self.plain.close()

    def send(self, task, label, held=False, **options):
        """A held task runs until it is released."""
        self.app.send_task(task, [label, f"release-{label}" if held else None], **options)

    def release(self, *labels):
        for label in labels:
            (self.project.folder / f"release-{label}").touch()

    def started(self, count):
        return [entry["label"] for entry in self.project.wait_for_journal("start", count)]

    def depth(self, queue):
        with self.app.connection_for_write() as connection:
            return queue_depth(connection, queue)

    def standing(self):
        replies = wait_for(lambda: self.app.control.broadcast("standing", reply=True, limit=1, timeout=5))
        return next(iter(replies[0].values()))

    def supervisor(self, *arguments):
        return self.project.start("wheel", "pools", "--loglevel=info", *arguments)


SLOW = {"slow": {"tasks": ["slow.*"], "concurrency": 1}}


@pytest.fixture
def site(project, closing):
    return lambda broker_url, pools=SLOW, source="", **settings: closing(
        Site(project, broker_url, pools, source, **settings)
    )


def test_a_backlog_runs_in_order_of_priority_and_a_retry_keeps_its_own(site, broker_url, project):
    site = site(broker_url, task_create_missing_queues=False)
    for priority in ("low", None, "high", "critical"):
        site.send("slow.work", priority, priority=priority)
    project.worker("-Q", "slow")
    assert site.started(4) == ["critical", "high", None, "low"]

    site.app.send_task("slow.retry", priority="high")
    _, high, _, _, first, second = project.wait_for_journal("start", 6)
    assert (second["label"], second["priority"]) == (1, high["priority"])
    assert first["priority"] == high["priority"]
    pool, slots, overloaded, wait_s = site.standing()
    assert (pool, slots, overloaded) == ("slow", 1, False)
    assert wait_s > 0


@pytest.mark.parametrize("pool_type", ["prefork", "threads", "gevent", "solo"])
def test_an_urgent_task_takes_the_next_free_slot_even_after_a_flood_of_quick_ones(
    site, broker_url, project, pool_type
):
    site = site(broker_url)
    for _ in range(100):
        site.app.send_task("slow.empty", priority="low")
    for number in range(5):
        site.send("slow.work", number, held=True, priority="low")
    worker = project.worker("-Q", "slow", "--pool", pool_type, "--loglevel=WARNING", wait=False)
    site.started(1)
    wait_for(lambda: site.depth("slow") == 4)

    site.send("slow.work", "urgent", priority="high")
    wait_for(lambda: site.depth("slow") == 5)
    site.release(*range(5))
    assert site.started(6) == [0, "urgent", 1, 2, 3, 4]
    site.standing()
    assert worker.stop() == 0
    assert site.depth("slow") == 0
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("kind", ["redis", "classic", "quorum"])
def test_unacknowledged_tasks_neither_use_up_slots_nor_make_more(site, request, project, kind):
    url = request.getfixturevalue("redis_url" if kind == "redis" else "rabbitmq_url")
    settings = {"task_default_queue_type": "quorum"} if kind == "quorum" else {}
    site = site(url, wheel_delay_threshold=None, **settings)
    project.worker("-Q", "slow", "--autoscale=3,1")
    for _ in range(20):
        site.send("slow.work", "tomorrow", countdown=86_400)
    for number in range(6):
        site.send("slow.late", number, held=True)
    assert sorted(site.started(3)) == [0, 1, 2]
    wait_for(lambda: site.depth("slow") == 3)
    site.release(1)
    assert site.started(4)[3:] == [3]
    wait_for(lambda: site.depth("slow") == 2)


def test_nothing_is_fetched_ahead_from_a_quorum_queue_and_so_nothing_is_returned_to_it(
    site, rabbitmq_url, project
):
    site = site(rabbitmq_url, task_default_queue_type="quorum")
    for _ in range(20):
        site.app.send_task("slow.empty")
    for label in range(3):
        site.send("slow.work", label, held=True)
    project.worker("-Q", "slow")
    site.started(1)
    wait_for(lambda: site.depth("slow") == 2)
    site.release(0)
    site.started(2)
    assert [entry["redelivered"] for entry in project.journal("start")] == [False, False]


def test_tasks_under_a_rate_limit_are_left_in_the_broker(site, redis_url, project):
    site = site(redis_url)
    for number in range(200):
        site.send("slow.limited", number)
    project.worker("-Q", "slow")
    site.started(1)
    site.standing()
    assert site.depth("slow") >= 190


def test_a_queue_made_without_priorities_is_used_as_it_is_and_made_anew_when_deleted(
    site, rabbitmq_url, project
):
    site = site(rabbitmq_url)
    with kombu.Connection(rabbitmq_url) as connection:
        queue = kombu.Queue("slow", kombu.Exchange("slow"), "slow")(connection)
        queue.declare()
        site.send("slow.work", "old", held=True, priority="high")
        worker = project.worker("-Q", "slow")
        assert site.started(1) == ["old"]
        assert "PRECONDITION" not in worker.log

        queue.delete()
        site.release("old")
        wait_for(lambda: site.send("slow.work", "new") or len(project.journal("start")) > 1, interval=0.5)


def test_a_worker_goes_on_after_the_broker_restarts(site, closing, project):
    redis = closing(Redis())
    site = site(redis.url)
    project.worker("-Q", "slow")
    site.send("slow.work", "before", held=True)
    site.started(1)
    site.standing()  # By its answer, the worker has acknowledged the task.
    redis.restart()
    site.release("before")
    site.send("slow.work", "after")
    assert site.started(2) == ["before", "after"]


def test_an_overloaded_worker_leaves_work_to_others_but_not_undone(site, broker_url, project):
    site = site(broker_url, {"slow": {"tasks": ["slow.*"], "memory_threshold": 80}}, MEMORY_FROM_A_FILE)
    full = project.folder / "full"
    full.touch()
    project.worker("-Q", "slow", "--hostname=full@test", "--concurrency=3", env={"FULL": str(full)})
    assert site.standing()[2] is True
    roomy = project.worker("-Q", "slow", "--hostname=roomy@test")
    for number in range(4):
        site.send("slow.work", number)
    assert {entry["worker"] for entry in project.wait_for_journal("start", 4)} == {"roomy@test"}

    roomy.stop()
    for label in "abc":
        site.send("slow.work", label, held=True)
    assert site.started(5)[4:] == ["a"]
    assert site.standing()[2] is True
    assert site.depth("slow") == 2

    full.unlink()
    assert sorted(site.started(7)[5:]) == ["b", "c"]
    assert site.standing()[2] is False


def test_pools_are_isolated_take_plain_tasks_and_drain_on_sigterm(site, broker_url, project):
    fast = {"tasks": ["fast.*"], "concurrency": 2, "priority": "high", "pool": "gevent"}
    site = site(broker_url, {**SLOW, "fast": fast, "default": {"concurrency": 1}})
    for number in range(10):
        site.send("slow.work", number, held=True)
    supervisor = site.supervisor("--host=here")
    site.started(1)
    site.send("fast.work", "routed")
    site.send("other.work", "unclaimed")
    site.send("fast.work", "pinned", queue="celery")
    site.plain.send_task("fast.work", ["plain"], compression="zlib", expires=86_400)
    starts = {entry["label"]: entry for entry in project.wait_for_journal("start", 5)}
    assert {label: entry["worker"] for label, entry in starts.items()} == {
        0: "slow@here",
        "routed": "fast@here",
        "plain": "fast@here",
        "unclaimed": "default@here",
        "pinned": "default@here",
    }
    assert starts["plain"]["priority"] == starts["routed"]["priority"]

    family = supervisor.children()
    supervisor.signal(signal.SIGTERM)
    supervisor.wait_for_log("slow    | worker: Warm shutdown")
    site.release(*range(10))
    assert supervisor.wait() == 0
    assert [entry["label"] for entry in project.journal("end") if isinstance(entry["label"], int)] == [0]
    assert (site.depth("slow"), site.depth("celery")) == (9, 0)
    assert not any(map(is_alive, family))
    assert "MonkeyPatchWarning" not in supervisor.log


def test_a_crashed_worker_is_replaced_and_a_second_signal_stops_tasks(site, redis_url, project):
    site = site(redis_url)
    supervisor = site.supervisor("slow")
    site.send("slow.work", "first", held=True)
    child = psutil.Process(project.wait_for_journal("start")[0]["pid"])
    child.parent().kill()
    site.send("slow.work", "second", held=True)
    assert site.started(2) == ["first", "second"]
    assert not is_alive(child)
    assert "slow | The worker was killed by signal 9. It starts again in 0.5 s." in supervisor.log

    family = supervisor.children()
    supervisor.signal(signal.SIGINT)
    supervisor.wait_for_log("Warm shutdown").signal(signal.SIGINT)
    assert supervisor.wait() == 0
    assert project.journal("end") == []
    wait_for(lambda: not any(map(is_alive, family)))


def test_a_worker_that_keeps_dying_starts_ever_more_slowly(site, redis_url, project):
    stamp = [sys.executable, "-c", "import time; print(time.time(), file=open('starts', 'a'))"]
    supervisor = site(redis_url, {"slow": {"prefix": stamp}}).supervisor("slow")
    supervisor.wait_for_log("It starts again in 2 s.")
    assert supervisor.stop() == 0
    first_s, second_s, *_ = (
        b - a for a, b in pairwise(map(float, (project.folder / "starts").read_text().split()))
    )
    assert first_s >= 0.5
    assert second_s >= 1


@pytest.mark.parametrize("death", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_sandboxed_pool_misses_the_hosts_files_and_drains_however_the_supervisor_ends(
    site, redis_url, project, death
):
    private = project.folder / "private"
    private.mkdir()
    (private / "key").touch()
    sandbox = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", str(private), "--unshare-pid", "--new-session"]
    look = "\n@app.task(name='slow.look')\ndef look():\n    record('look', files=os.listdir('private'))"
    site = site(redis_url, {"slow": {**SLOW["slow"], "prefix": sandbox}}, look)
    supervisor = site.supervisor("slow")
    site.app.send_task("slow.look")
    assert project.wait_for_journal("look")[0]["files"] == []

    site.send("slow.work", "running", held=True)
    site.started(1)
    family = supervisor.children()
    try:
        supervisor.signal(death)
        wait_for(lambda: not site.app.control.ping(timeout=0.5, limit=1))
        site.release("running")
        wait_for(lambda: not any(map(is_alive, family)))
    finally:
        for process in filter(is_alive, family):
            process.kill()
    assert [entry["label"] for entry in project.journal("end")] == ["running"]


def test_a_printed_command_runs_the_pool_as_a_plain_worker(site, redis_url, project):
    pool = {
        "tasks": ["slow.*"],
        "autoscale": [1, 3],
        "time_limit": "1m",
        "memory_limit": "1GB",
        "prefetch": 2,
    }
    site = site(redis_url, {"slow": pool})
    slow, default = json.loads(project.run("wheel", "pools", "--json").stdout)
    assert (slow["pool"], default["queue"]) == ("slow", "celery")
    assert (
        shlex.split(project.run("wheel", "pools", "--print", "slow").stdout, comments=True) == slow["command"]
    )

    project.spawn(sys.executable, "-m", *slow["command"])
    for number in range(12):
        site.send("slow.work", number, held=True)
    site.started(3)
    assert site.standing()[:2] == ["slow", 3]
    wait_for(lambda: site.depth("slow") <= 7)


def test_a_plain_worker_refuses_to_start_with_a_task_that_two_pools_claim(site, project):
    site("memory://", {"a": {"tasks": ["slow.*"]}, "b": {"tasks": ["*.work"]}})
    done = project.run("worker", check=False)
    assert done.returncode
    assert "'a' and 'b' both claim 'slow.work'" in done.stderr


@pytest.mark.parametrize(
    ("pools", "arguments", "expected"),
    [
        ({"a": {"tasks": ["slow.*"]}, "b": {"tasks": ["*.work"]}}, [], "'a' and 'b' both claim 'slow.work'"),
        (SLOW, ["slwo"], "There is no pool 'slwo', only slow, default. Did you mean 'slow'?"),
        ({"a": {}, "b": {"prefix": "no-such-sandbox -x"}}, [], "'no-such-sandbox', which is not installed"),
    ],
)
def test_a_mistake_is_one_error_before_anything_starts(site, project, pools, arguments, expected):
    site("memory://", pools)
    done = project.run("wheel", "pools", *arguments, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert expected in done.stderr
    assert "Traceback" not in done.stderr
