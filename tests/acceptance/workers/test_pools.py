"""Priorities and pools, with real workers on both brokers."""

import json
import shlex
import signal
import sys
from itertools import pairwise

import kombu
import psutil
import pytest
from celery.utils.nodenames import worker_direct

from tests.support import Redis, wait_for
from tests.support.pool_site import SLOW, Site
from tests.support.reaper import is_alive
from tests.support.variants import usually_on_broker

# Memory use that the test sets through a file, for each worker by its name.
MEMORY_FROM_A_FILE = """
import pathlib, sys
from celery_wheel.base.resources import Resources
from celery_wheel.base.process.usage import ResourceMonitor

full = pathlib.Path(os.environ.get("FULL", "never"))
ResourceMonitor.sample = lambda self: Resources(memory=0.9 if full.exists() else 0.1)
"""


# The limits that the pool enforces on each task.
LIMITS = """
from billiard.pool import ApplyResult
from celery.worker.state import requests

acknowledge = ApplyResult._ack

def note_limits(job, *arguments):
    record("limits", label=requests[job.correlation_id].args[0], limits=[job._timeout, job._soft_timeout])
    return acknowledge(job, *arguments)

ApplyResult._ack = note_limits
"""


@pytest.fixture
def site(project, closing):
    return lambda *arguments, **settings: closing(Site(project, *arguments, **settings))


@pytest.mark.oldest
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


def test_pools_run_where_the_virtual_host_makes_quorum_queues(site, rabbitmq_server, rabbitmq_url, project):
    rabbitmq_server.api("PUT", f"vhosts/{rabbitmq_url.rpartition('/')[2]}", {"default_queue_type": "quorum"})
    site = site(rabbitmq_url, {"slow": {**SLOW["slow"], "helps": ["default"]}})
    site.send("slow.work", "low", priority="low")
    site.send("slow.work", "high", priority="high")
    site.send("other.work", "default")
    project.worker("-Q", "slow")
    assert site.started(3) == ["high", "low", "default"]
    site.send("other.work", "later")
    assert site.started(4)[3] == "later"


def test_a_helper_serves_pools_by_priority_within_their_time_limits_and_keeps_a_slot(
    site, broker_url, project
):
    pools = {
        "slow": {"tasks": ["slow.*"], "helps": ["fast", "default"]},
        "fast": {"tasks": ["fast.*"], "priority": "high", "soft_time_limit": 900},
        "default": {"priority": "low"},
    }
    site = site(broker_url, pools, LIMITS)
    for task, label in [
        ("other", "x"),
        ("other", "y"),
        ("slow", "a"),
        ("slow", "b"),
        ("fast", 1),
        ("fast", 2),
    ]:
        site.send(f"{task}.work", label, held=True, priority="critical" if task == "other" else "low")
    wait_for(lambda: site.depth("fast") == 2)
    project.worker("-Q", "slow", "--concurrency=2", "--time-limit=600")
    assert set(site.started(2)) == {"a", 1}
    site.release(1)
    assert site.started(3)[2] == 2
    site.release(2)
    assert site.started(4)[3] == "b"
    site.release("a", "b")
    assert site.started(5)[4] == "x"

    site.send("slow.work", "c")
    assert site.started(6)[5] == "c"
    site.standing()
    wait_for(lambda: site.depth("celery") == 1)
    limits = {entry["label"]: entry["limits"] for entry in project.wait_for_journal("limits", 6)}
    assert [limits[label] for label in ("a", 1, "x")] == [[600, None], [None, 900], [None, None]]

    # A task that a plain producer left in the default queue is passed on, and not run as the default pool's.
    site.release("x", "y")
    site.started(7)
    site.plain.send_task("fast.work", ["plain"])
    assert project.wait_for_journal("limits", 8)[7]["limits"] == [None, 900]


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


@usually_on_broker("redis")
def test_an_overloaded_worker_leaves_work_to_others_but_not_undone(site, broker_url, project):
    pools = {"slow": {"tasks": ["slow.*"], "memory_threshold": 80}}
    # Neither setting may take the worker out of its pool, or hide the queue from it.
    settings = {"worker_direct": True, "broker_transport_options": {"global_keyprefix": "shop:"}}
    site = site(broker_url, pools, MEMORY_FROM_A_FILE, **settings)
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

    site.release(*"abc")
    site.send("slow.work", "direct", queue=worker_direct("full@test"))
    assert site.started(8)[7:] == ["direct"]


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
    wait_for(lambda: (site.depth("slow"), site.depth("celery")) == (9, 0))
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
