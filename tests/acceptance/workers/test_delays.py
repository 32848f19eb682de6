"""Countdowns, retries and `wheel.delay`, with real nodes and workers."""

from datetime import datetime, timedelta, timezone

import pytest
from celery import chain, chord, group
from redis import Redis

from tests.support import drain, wait_for
from tests.support.fleet import Fleet


@pytest.fixture
def fleet(project, mariadb_url, redis_url, closing):
    return closing(Fleet(project, mariadb_url, redis_url, result_backend=redis_url))


def test_a_countdown_past_the_visibility_timeout_stays_out_of_the_broker_and_runs_once(
    project, closing, mariadb_url, redis_url
):
    settings = {"result_backend": redis_url, "broker_transport_options": {"visibility_timeout": 1}}
    fleet = closing(Fleet(project, mariadb_url, redis_url, wheel_delay_threshold=0.1, **settings))
    workers = [project.worker(wait=False), project.worker(wait=False)]
    project.beat().wait_for_log("owns 256")
    waiting = fleet.app.send_task("echo", ["tomorrow"], countdown=86_400)
    assert fleet.wheel.runs.get(waiting.id).state == "waiting"
    for worker in workers:
        assert waiting.id not in worker.wait_for_log(" ready.").log
    assert drain(redis_url) == []

    options = {"countdown": 2, "headers": {"traceparent": "00-abc"}, "link": fleet.app.signature("echo")}
    earliest = datetime.now(timezone.utc) + timedelta(seconds=2)
    results = [app.send_task("echo", [app.main], **options) for app in (fleet.app, fleet.plain)]

    assert [result.get(timeout=60) for result in results] == ["proj", "plain"]
    entries = project.wait_for_journal("echo", 4)
    for result in results:
        (entry,) = [entry for entry in entries if entry["task_id"] == result.id]
        assert entry["at"] >= datetime.fromisoformat(entry["eta"]).timestamp() >= earliest.timestamp()
        assert entry["headers"]["traceparent"] == "00-abc"
    # On a busy machine the plain producer's task may be due before a worker sees it, and is then not stored.
    (stored,) = [entry for entry in entries if entry["task_id"] == results[0].id]
    assert datetime.fromisoformat(stored["headers"]["wheel_due_at"]) == datetime.fromisoformat(stored["eta"])
    fleet.wait(results[0].id, "succeeded")
    assert sorted(fleet.echoed()) == ["plain", "plain", "proj", "proj"]


def test_a_long_retry_on_rabbitmq_waits_in_the_store_with_its_id_priority_and_headers(
    project, closing, postgresql_url, rabbitmq_url
):
    fleet = closing(Fleet(project, postgresql_url, rabbitmq_url, task_queue_max_priority=9))
    worker = fleet.start()
    fleet.node.freeze()

    result = fleet.plain.send_task("retry", [2], priority=7, headers={"tenant": "a"})
    fleet.wait(result.id, "waiting")
    (listed,) = fleet.plain.control.inspect(timeout=60, limit=1).scheduled().values()
    assert [task["request"]["id"] for task in listed] == [result.id]

    fleet.node.thaw()
    fleet.wait(result.id, "succeeded")
    entries = project.journal("retry")
    assert [entry["retries"] for entry in entries] == [0, 1]
    assert {(one["task_id"], one["priority"], one["headers"]["tenant"]) for one in entries} == {
        (result.id, 7, "a")
    }
    assert entries[1]["at"] - entries[0]["at"] >= 2
    assert "Connection to broker lost" not in worker.log


@pytest.mark.parametrize("count", [300, pytest.param(70_000, marks=pytest.mark.soak)])
def test_tasks_due_tomorrow_hold_up_none_that_is_due_now_and_no_worker_holds_them(fleet, redis_url, count):
    fleet.start()
    for number in range(count):
        (fleet.app if number % 2 else fleet.plain).send_task(
            "echo", [number], countdown=86_400, ignore_result=True
        )

    assert fleet.plain.send_task("echo", ["now"]).get(timeout=120) == "now"

    wait_for(lambda: len(fleet.wheel.runs.list(state="waiting", limit=300)) == 300)
    with Redis.from_url(redis_url) as broker:
        wait_for(lambda: not broker.exists("unacked", "celery"))
    assert fleet.echoed() == ["now"]


def test_a_revocation_outlives_a_restart_of_everything(fleet, project):
    worker = fleet.start()
    fleet.node.kill()
    by_stranger = fleet.plain.send_task("echo", ["revoked by a plain producer"], countdown=3600)
    fleet.wait(by_stranger.id, "waiting")
    by_stranger.revoke()
    fleet.wait(by_stranger.id, "cancelled")
    wait_for(lambda: by_stranger.state == "REVOKED")
    worker.kill()
    revoked = fleet.app.send_task("echo", ["revoked"], countdown=1)
    revoked.revoke()

    later = fleet.app.send_task("echo", ["later"], countdown=1)
    fleet.start()

    assert later.get(timeout=60) == "later"
    assert fleet.echoed() == ["later"]
    assert [fleet.plain.AsyncResult(one.id).state for one in (revoked, by_stranger)] == ["REVOKED"] * 2
    assert fleet.wheel.runs.get(revoked.id).state == "cancelled"


def test_with_no_scheduler_a_countdown_takes_celerys_own_way_with_one_warning(fleet, project, caplog):
    worker = project.worker()

    fleet.app.send_task("echo", ["tomorrow"], countdown=86_400)
    results = [fleet.app.send_task("echo", [number], countdown=1.5) for number in range(3)]

    assert [result.get(timeout=60) for result in results] == [0, 1, 2]
    wait_for(lambda: any(fleet.plain.control.inspect(timeout=60, limit=1).scheduled().values()))
    assert list(fleet.wheel.runs.list()) == []
    assert (
        caplog.text.count("No scheduler has been alive")
        == worker.log.count("No scheduler has been alive")
        == 1
    )


def test_canvases_run_whole_when_delayed_either_way(fleet):
    fleet.start("--concurrency=2")

    def echo(*args):
        return fleet.app.signature("echo", args)

    chained = chain(echo("a"), echo().set(countdown=0.6)).apply_async(countdown=0.6)
    joined = chord(
        [echo(1).set(countdown=0.6), echo(2).set(countdown=0.6)], echo(), app=fleet.app
    ).apply_async()
    assert (chained.get(timeout=60), joined.get(timeout=60)) == ("a", [1, 2])
    assert len(fleet.wheel.runs.list()) == 4

    fleet.wheel.delay(chord([echo(3), echo(4)], echo(), app=fleet.app), after=0.2)
    fleet.wheel.delay(group([echo(5), echo(6)], app=fleet.app), after=0.2)
    fleet.wheel.delay(chain(echo("b"), echo()), after=0.2)
    dropped = fleet.wheel.delay(group([echo(7), echo(8)], app=fleet.app), after=60, key="whole")
    assert fleet.wheel.cancel(key="whole")

    wait_for(lambda: len(fleet.echoed()) == 12)
    assert sorted(map(str, fleet.echoed()[5:])) == ["3", "4", "5", "6", "[3, 4]", "b", "b"]
    assert fleet.wheel.runs.get(dropped.id).state == "cancelled"


def test_revoking_a_pickled_member_fails_its_chord_even_in_a_plain_worker(
    project, closing, sqlite_url, redis_url
):
    settings = {
        "task_serializer": "pickle",
        "accept_content": ["pickle", "json"],
        "result_backend": redis_url,
    }
    fleet = closing(Fleet(project, sqlite_url, redis_url, **settings))
    project.beat().wait_for_log("owns 256")
    results = []
    for protocol in (1, 2):
        app = closing(Fleet(project, sqlite_url, redis_url, task_protocol=protocol, **settings)).app
        members = [app.signature("echo", [protocol]), app.signature("echo", ["revoked"], countdown=3600)]
        results.append(chord(members, app.signature("echo"), app=app).apply_async())
        assert fleet.wheel.cancel(results[-1].parent.results[1].id)

    project.worker(env={"WITHOUT_PLUGIN": "1"})

    wait_for(lambda: [fleet.app.backend.get_state(one.id) for one in results] == ["FAILURE"] * 2)
    wait_for(lambda: len(fleet.echoed()) == 2)
    assert fleet.echoed() == [1, 2]


def test_what_is_withdrawn_on_its_way_never_runs_and_keeps_nobody_waiting(fleet):
    fleet.start()

    def chord_with(member):
        joined = chord([fleet.app.signature("echo", [1]), member], fleet.app.signature("echo"), app=fleet.app)
        result = joined.apply_async()
        return result.id, result.parent.results[1].id

    with_stored, stored = chord_with(fleet.app.signature("echo", [2], countdown=3600, compression="zlib"))
    fleet.app.control.revoke(stored)
    retrying = fleet.plain.send_task("held_then_retry", ["busy"])
    wait_for(lambda: fleet.began("busy"))
    fleet.plain.control.revoke(retrying.id, reply=True, limit=1, timeout=60)
    with_queued, queued = chord_with(fleet.app.signature("echo", [3], countdown=0.5))
    keyed = fleet.delay("echo", 4, key="order")
    for id in (queued, keyed.id):
        fleet.wait(id, "sent")
    assert not fleet.wheel.cancel(queued)
    assert fleet.wheel.cancel(queued, force=True)
    assert fleet.wheel.cancel(key="order", force=True)
    fleet.release("busy")

    fleet.wait(retrying.id, "cancelled")
    wait_for(
        lambda: [fleet.app.backend.get_state(id) for id in (with_stored, with_queued)] == ["FAILURE"] * 2
    )
    assert fleet.plain.send_task("echo", ["last"]).get(timeout=60) == "last"
    assert fleet.echoed() == [1, 1, "last"]
