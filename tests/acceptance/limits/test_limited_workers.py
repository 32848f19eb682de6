"""Limits across real workers, for a producer with `Wheel(app)` and one without."""

import json
import re
from collections import defaultdict
from textwrap import indent

import pytest
from redis import Redis

from celery_wheel import InvalidError
from celery_wheel.limits.sql import sweeping
from celery_wheel.node.maintenance.removed_limits import RemovedLimitReleaser
from celery_wheel.store import schema
from tests.support import wait_for
from tests.support.fleet import Fleet
from tests.support.flower import PATIENT, Visitor

SOURCE = """
    @app.task(name="sync")
    def sync(number, **keys):
        record("sync began", number=number, **keys)
        time.sleep(0.01)
        record("sync ended", number=number, **keys)
        return number
"""
LIMITS = {
    "each": {"tasks": "sync", "concurrency": 1, "per": "customer"},
    "vendor": {"tasks": "sync", "rate": "50/s"},
    "one": {"tasks": ["held", "held_late"], "concurrency": 1, "fair_by": "label"},
}
ENDED_BY_THE_SERVER = "gone away|Lost connection|idle-in-transaction timeout|closed the connection"


def is_unused(fleet):
    return not any(one.running or one.reserved or one.waiting for one in fleet.wheel.limits.list())


def line_up(fleet, task, *labels):
    """Have the first task run, and the others wait behind it."""
    results = []
    for label in labels:
        results.append(fleet.plain.send_task(task, [label]))
        wait_for(lambda: fleet.began(labels[0]) and fleet.wheel.limits.get("one").waiting == len(results) - 1)
    return results


@pytest.mark.parametrize(("database", "broker"), [("mariadb", "redis"), ("postgresql", "rabbitmq")])
def test_limits_hold_across_workers_and_outlast_ones_death(
    request, project, closing, redis_url, database, broker
):
    urls = (request.getfixturevalue(f"{name}_url") for name in (database, broker))
    fleet = closing(Fleet(project, *urls, SOURCE, wheel_limits=LIMITS, result_backend=redis_url))
    first = fleet.start("--concurrency=2")
    line_up(fleet, "held", "doomed", "next", "last")
    assert fleet.plain.send_task("echo", ["free"]).get(60) == "free"
    assert fleet.plain.control.inspect(limit=1, timeout=60).reserved().popitem()[1] == []
    first.kill()
    for worker in [project.worker("--concurrency=2", wait=False) for _ in range(2)]:
        worker.wait_for_log(" ready.")
    wait_for(lambda: fleet.began("next"))
    assert (fleet.began("doomed"), fleet.began("last")) == (1, 0)
    fleet.release("next")
    fleet.release("last")

    keyless = fleet.plain.send_task("sync", [0])
    apps = fleet.app, fleet.plain
    results = [apps[n % 2].send_task("sync", [n], {"customer": n % 3}) for n in range(60)]
    assert [result.get(60) for result in results] == list(range(60))
    with pytest.raises(InvalidError, match="'each' needs the argument 'customer' of sync"):
        keyless.get(60)
    assert "needs the argument 'customer'" in fleet.wait(keyless.id, "failed").error
    for _ in range(2):
        fleet.plain.send_task("sync", [60], {"customer": 0}, task_id="one id for two")
    project.wait_for_journal("sync ended", 62)

    events = defaultdict(list)
    for entry in project.journal():
        if entry["event"].startswith("sync"):
            events[entry["customer"]].append(entry["event"])
    assert all(its == ["sync began", "sync ended"] * (len(its) // 2) for its in events.values())
    starts = project.journal("sync began")
    assert len(starts) == 62
    # Only one for each customer can have been counted long before its first line.
    assert starts[-1]["at"] - starts[0]["at"] > (62 - 3 - 3) / 50
    wait_for(lambda: is_unused(fleet))
    failures = [
        line for one in project.processes for line in one.log.splitlines() if "will try again" in line
    ]
    # The database ends the transaction of a process that stalls in it for three seconds.
    assert [line for line in failures if not re.search(ENDED_BY_THE_SERVER, line)] == []


def test_a_limited_message_that_redis_delivers_again_is_one_run(project, closing, sqlite_url, redis_url):
    fleet = closing(Fleet(project, sqlite_url, redis_url, SOURCE, wheel_limits=LIMITS))
    fleet.plain.send_task("sync", [0], {"customer": 0})
    with Redis.from_url(redis_url) as client:
        client.lpush("celery", client.lindex("celery", 0))
    fleet.plain.send_task("sync", [1], {"customer": 0})

    fleet.start()

    wait_for(lambda: 1 in [entry["number"] for entry in project.journal("sync began")])
    wait_for(lambda: is_unused(fleet))
    assert [entry["number"] for entry in project.journal("sync began")] == [0, 1]


def test_a_limited_task_waits_while_the_database_is_down(project, closing, proxy, mariadb_server, redis_url):
    urls = [mariadb_server.create_database() for _ in range(2)]
    links = [proxy(url) for url in urls]
    source = f"    app.conf.wheel_url = {[link.url for link in links]}"
    fleet = closing(Fleet(project, urls, redis_url, source, wheel_limits=LIMITS))
    project.beat()
    worker = project.worker("--concurrency=3")
    line_up(fleet, "held", "first", "second")
    for link in links:
        link.cut()
    fleet.plain.send_task("held", ["third"])
    fleet.release("first")
    fleet.plain.send_task("echo", ["free"])
    project.wait_for_journal("echo")
    worker.wait_for_log("cannot claim runs for now")
    assert len(project.journal("began")) == 1

    for link in links:
        link.heal()
    wait_for(lambda: fleet.began("second") and fleet.wheel.limits.get("one").waiting == 1)
    assert not fleet.began("third")
    fleet.release("second")
    fleet.release("third")
    project.wait_for_journal("ended", 3)
    assert [entry["label"] for entry in project.journal("began")] == ["first", "second", "third"]
    wait_for(lambda: is_unused(fleet))


def test_every_face_shows_who_waits_and_a_removed_limit_lets_them_go(project, closing, sqlite_url, redis_url):
    fleet = closing(Fleet(project, sqlite_url, redis_url, indent(PATIENT, "    "), wheel_limits=LIMITS))
    worker, label = project.worker("--concurrency=2", wait=False), "<b>acme"
    visitor = closing(Visitor(project.flower("--basic-auth=ann:secret").url, auth=("ann", "secret")))
    _, waiter, cancelled = line_up(fleet, "held", "first", label, "cancelled")
    assert fleet.wheel.cancel(cancelled.id)
    wait_for(lambda: fleet.wheel.limits.get("one").waiting == 1)

    assert [one["name"] for one in visitor.api("GET", "/limits")["items"]] == list(LIMITS)
    assert visitor.api("GET", "/limits/one")["running"] == 1
    assert visitor.api("GET", "/limits/one/keys")["items"][0]["waiting"] == 1
    (shown,) = visitor.api("GET", "/limits/one/waiting")["items"]
    assert (shown["task_id"], shown["tenant"]) == (waiter.id, label)
    assert "'one'" in visitor.api("GET", "/limits/onr", status=404)["error"]
    for path in ("/wheel/limits", "/wheel/limits/one"):
        page = visitor.get(path).raise_for_status().text
        assert ("1 of 1" in page, "&lt;b&gt;acme" in page, label in page) == (True, True, False)
    metrics = visitor.get("/metrics").text
    assert ('celery_wheel_limit_waiting{limit="one"} 1.0' in metrics, "acme" in metrics) == (True, False)
    assert json.loads(project.run("wheel", "limits", "list", "--json").stdout)[2]["waiting"] == 1
    assert waiter.id in project.run("wheel", "limits", "show", "one").stdout

    worker.kill()
    home = fleet.wheel.context.store.of_partition(0)

    def removed(known, after_us):
        return home.execute(lambda sql: sweeping.removed_limits(sql, home, known, home.now_us() + after_us))

    assert removed([], -sweeping.REMOVED_AFTER_US) == removed(LIMITS, 2 * sweeping.REMOVED_AFTER_US) == []
    home.execute(lambda sql: sql.execute(schema.limits.update().values(seen_us=0)))
    without = closing(Fleet(project, sqlite_url, redis_url)).wheel.context
    RemovedLimitReleaser(without, without.store.of_partition(0)).run()
    assert fleet.wheel.runs.get(waiter.id).send_at is not None
    assert fleet.wheel.limits.get("one").waiting == 0


def test_a_worker_refuses_a_limit_on_an_argument_that_a_task_lacks(project, closing, sqlite_url):
    limits = {"each": {"tasks": "held", "concurrency": 1, "per": "lable"}}
    closing(Fleet(project, sqlite_url, "memory://", wheel_limits=limits))
    error = "wheel_limits.each.per is 'lable', but the task held takes no such argument"
    worker = project.worker(wait=False)
    assert error in project.run("wheel", "check", check=False).stdout
    assert (worker.wait(), error in worker.log) == (1, True)
