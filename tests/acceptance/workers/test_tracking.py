"""Real workers claim runs and report how they end, and a real node settles what they cannot."""

import signal
from contextlib import suppress
from itertools import pairwise

import pytest
from celery.events.state import State

from celery_wheel import every
from celery_wheel.cluster.sql import workers
from tests.support import drain, wait_for
from tests.support.fleet import Fleet


@pytest.fixture
def fleet(project, closing, mariadb_url, redis_url):
    return closing(Fleet(project, mariadb_url, redis_url))


def publish_copies(fleet, message, count=1):
    with fleet.plain.producer_or_acquire() as producer:
        for _ in range(count):
            raw = message.raw
            encoding = {"content_type": raw.content_type, "content_encoding": raw.content_encoding}
            producer.publish(raw.body, routing_key="celery", headers=raw.headers, **encoding)


def sent_copy(fleet, run):
    """Takes the run's message out of the broker."""
    queue = fleet.wait(run.id, "sent").queue
    (message,) = drain(fleet.app.conf.broker_url, queue)
    return message


def live_workers(fleet):
    store = fleet.wheel.context.store
    return store.gather(lambda connection, database: workers.live(connection, database, store.now_us()))


def status_of_the_worker(fleet):
    """Its last report, however old."""
    store = fleet.wheel.context.store
    (worker,) = wait_for(lambda: store.gather(lambda sql, database: workers.live(sql, database, 0)))
    return worker.status


# All the other tests use a forking pool.
@pytest.mark.parametrize(
    "pool", [pytest.param("prefork", marks=pytest.mark.soak), "spawn", "threads", "gevent", "solo"]
)
def test_every_pool_starts_one_copy_and_reports_each_end(project, closing, mariadb_url, redis_url, pool):
    method = "spawn" if pool == "spawn" else "fork"
    fleet = closing(Fleet(project, mariadb_url, redis_url, worker_pool_start_method=method))
    project.beat()
    worker = project.worker("--concurrency=2", f"--pool={pool.replace('spawn', 'prefork')}", wait=False)
    doubled = fleet.wheel.delay(fleet.app.signature("echo", ["doubled"], queue="aside"))
    publish_copies(fleet, sent_copy(fleet, doubled), 3)

    failing = fleet.delay("fail", retries=1, backoff=0)
    soon, later = fleet.delay("retry", 0, 2), fleet.delay("retry", 0.6)

    assert fleet.wait(failing.id, "failed").error == "ValueError: no good"
    assert fleet.wait(soon.id, "succeeded").attempt == 2
    assert fleet.wait(later.id, "succeeded").attempt == 1
    done = fleet.wait(doubled.id, "succeeded")
    assert done.worker.startswith("worker2@test:")
    assert done.due_at <= done.started_at <= done.finished_at
    fleet.wheel.workflows.put("one", {"step": {"task": "retry", "args": [0], "external": True}})
    flow = fleet.wheel.workflows.start("one")
    fleet.wait(flow.steps["step"].run_id, "succeeded")
    assert fleet.wheel.workflows.result(flow.id, "step") == "done"
    assert worker.stop() == 0
    assert fleet.echoed() == ["doubled"]
    assert (len(project.journal("fail")), len(project.journal("retry"))) == (2, 7)
    assert [entry["run"] for entry in project.journal("run_failed")] == [failing.id]
    assert live_workers(fleet) == []


def test_a_duplicate_leaves_the_result_and_the_events_of_the_first_copy_alone(
    project, postgresql_url, redis_url, closing
):
    settings = {"result_backend": redis_url, "task_track_started": True}
    fleet = closing(Fleet(project, postgresql_url, redis_url, **settings))
    project.beat()
    run = fleet.delay("fail")
    message = sent_copy(fleet, run)
    events, state = [], State()
    connection = closing(fleet.plain.connection_for_read())
    receiver = fleet.plain.events.Receiver(connection, handlers={"*": events.append})
    listening, *_ = closing(receiver.consumer_context(wakeup=False))
    with suppress(TimeoutError):
        listening.drain_events(timeout=0.1)  # Kombu subscribes only when it first polls.
    publish_copies(fleet, message)
    worker = project.worker("--task-events")
    fleet.wait(run.id, "failed")

    publish_copies(fleet, message)
    message.headers["expires"] = "2020-01-01T00:00:00+00:00"
    publish_copies(fleet, message)
    worker.wait_until(lambda: worker.log.count("is not run, because its run is failed") >= 2)
    last_id = fleet.plain.send_task("echo", ["last"]).id
    while not any(event.get("uuid") == last_id and event["type"] == "task-succeeded" for event in events):
        listening.drain_events(timeout=60)

    own = [event for event in events if event.get("uuid") == run.task_id]
    assert [event["type"] for event in own] == ["task-received", "task-started", "task-failed"]
    for event in own:
        state.event(event)
    assert (state.tasks[run.task_id].name, state.tasks[run.task_id].state) == ("fail", "FAILURE")
    assert fleet.plain.AsyncResult(run.task_id).state == "FAILURE"


def test_each_way_that_a_task_can_end_is_recorded(fleet, project):
    fleet.start("--concurrency=2")
    crashed, slow = fleet.delay("crash"), fleet.delay("held", "never", timeout=0.2)
    unknown, forwarding = fleet.delay("no.such.task"), fleet.delay("forward")
    expired = fleet.wheel.delay(fleet.app.signature("echo", ["late"], expires="2020-01-01T00:00:00+00:00"))

    assert "SoftTimeLimitExceeded" in fleet.wait(slow.id, "failed").error
    assert "has no task 'no.such.task'" in fleet.wait(unknown.id, "failed").error
    assert "WorkerLostError" in fleet.wait(crashed.id, "lost").error
    assert project.wait_for_journal("run_lost")[0]["run"] == crashed.id
    fleet.wait(expired.id, "missed")
    fleet.wait(forwarding.id, "succeeded")
    wait_for(lambda: sorted(fleet.echoed()) == ["inherited", "replaced"])

    stuck = fleet.delay("held", "stuck")
    wait_for(lambda: fleet.began("stuck"))
    assert not fleet.wheel.cancel(stuck.id)
    assert fleet.wheel.cancel(stuck.id, force=True)
    wait_for(lambda: status_of_the_worker(fleet).state == "idle")
    assert fleet.wheel.runs.get(stuck.id).state == "cancelled"


def test_a_replay_stops_the_cancelled_attempt_and_outranks_an_old_revocation(fleet, project):
    # With one slot, the second attempt can begin only when the first has been stopped.
    worker = fleet.start()
    run = fleet.delay("held", "again")
    wait_for(lambda: fleet.began("again"))
    fleet.plain.control.revoke(run.id, reply=True, limit=1, timeout=60)
    # Revocations are stored in their order, so this one's shows that the first is through.
    witness = fleet.delay("echo", after=3600)
    fleet.plain.control.revoke(witness.id)
    fleet.wait(witness.id, "cancelled")

    assert fleet.wheel.cancel(run.id, force=True)
    fleet.wheel.runs.replay(run.id)

    worker.wait_until(lambda: fleet.began("again") == 2)
    fleet.release("again")
    assert fleet.wait(run.id, "succeeded").attempt == 1


def test_when_a_worker_dies_only_what_it_had_started_is_lost_and_no_overlap_policy_is_blocked(
    project, closing, mariadb_url, broker_url
):
    fleet = closing(Fleet(project, mariadb_url, broker_url))
    doomed = fleet.start("--concurrency=4")
    fleet.wheel.schedules.put("slow", "held", every(seconds=0.2), args=["go"], overlap="skip", external=True)
    plain, late, retried = (
        fleet.delay("held", "plain"),
        fleet.delay("held_late", "late"),
        fleet.delay("held", "retried", retries=1, backoff=0),
    )
    project.wait_for_journal("began", 4)
    prefetched = fleet.delay("echo", "prefetched")
    wait_for(lambda: status_of_the_worker(fleet).holding == (prefetched.id,))
    status = status_of_the_worker(fleet)
    assert (status.state, status.busy, status.slots, status.queues) == ("busy", 4, 4, ("celery",))
    assert status.resources.rss_bytes > 0
    wait_for(lambda: fleet.wheel.schedules.get("slow").skipped >= 3)

    doomed.kill()
    for label in ("plain", "late", "retried"):
        fleet.release(label)
    project.worker("--concurrency=2")

    for run in (late, retried, prefetched):
        fleet.wait(run.id, "succeeded")
    assert "died" in fleet.wait(plain.id, "lost").error
    assert [fleet.began(label) for label in ("plain", "late", "retried")] == [1, 2, 2]
    assert fleet.echoed() == ["prefetched"]
    wait_for(lambda: fleet.began("go") == 2)
    running, lost = fleet.wheel.runs.list(schedule="slow")
    assert (running.state, lost.state) == ("running", "lost")
    announced = project.wait_for_journal("run_lost", 2)
    assert sorted(entry["run"] for entry in announced) == sorted([plain.id, lost.id])


def test_a_worker_cut_off_from_sql_alone_keeps_its_late_acknowledged_task(
    project, closing, proxy, mariadb_url, redis_url
):
    link = proxy(mariadb_url)
    fleet = closing(Fleet(project, link.url, redis_url))
    project.worker()
    fleet = closing(Fleet(project, mariadb_url, redis_url))
    node, witness = project.beat(), project.worker("--queues=other", wait=False)
    run = fleet.delay("held_late", "lasting")
    wait_for(lambda: fleet.began("lasting") and len(live_workers(fleet)) == 2)

    link.cut()
    wait_for(lambda: len(live_workers(fleet)) == 1)
    witness.kill()
    node.wait_for_log("worker3@test")

    assert "worker1@test" not in node.log
    assert fleet.wheel.runs.get(run.id).state == "running"
    fleet.release("lasting")
    link.heal()
    assert fleet.wait(run.id, "succeeded").attempt == 0


def test_a_run_is_sent_again_after_the_broker_lost_it_but_not_after_a_purge_or_a_stranger(
    fleet, project, redis_server
):
    node = project.beat()
    purged = fleet.delay("echo", "purged")
    fleet.wait(purged.id, "sent")
    fleet.plain.control.purge()
    fleet.wait(purged.id, "untracked")

    stranger = project.worker(env={"WITHOUT_PLUGIN": "1"})
    unclaimed = fleet.delay("echo", "by a stranger")
    fleet.wait(unclaimed.id, "untracked")
    stranger.wait_for_log("succeeded")
    stranger.kill()

    wiped = fleet.delay("echo", "wiped")
    fleet.wait(wiped.id, "sent")
    assert not fleet.wheel.cancel(wiped.id)
    redis_server.restart(wipe=True)
    node.wait_for_log("vanished from the broker")
    project.worker()
    fleet.wait(wiped.id, "succeeded")
    assert fleet.echoed() == ["by a stranger", "wiped"]


def test_the_policies_that_follow_from_how_runs_end(fleet, project):
    fleet.start("--concurrency=4")
    put = fleet.wheel.schedules.put
    put("broken", "fail", every(seconds=0.2), pause_after_failures=3, overlap="skip", external=True)
    put("resting", "echo", every(seconds=0.4, after_finish=True), args=["rest"], max_runs=3, external=True)
    # The second occurrence is allowed only once the first has begun.
    replaced = {"args": ["never"], "overlap": "replace", "external": True}
    for count in (1, 2):
        put("replaced", "held", every(seconds=0.2), max_runs=count, **replaced)
        project.wait_for_journal("began", count)

    wait_for(lambda: fleet.wheel.schedules.get("broken").state == "paused")
    assert "3 times in a row" in fleet.wheel.schedules.get("broken").note
    wait_for(lambda: len(fleet.wheel.runs.list(schedule="resting", state="succeeded")) == 3)
    for before, after in pairwise(fleet.wheel.runs.list(schedule="resting", oldest_first=True)):
        assert (after.started_at - before.finished_at).total_seconds() >= 0.4
    wait_for(lambda: fleet.wheel.runs.list(schedule="replaced", state="cancelled"))
    wait_for(lambda: fleet.began("never") == 2 and status_of_the_worker(fleet).busy == 1)
    assert len(project.journal("fail")) == 3


def test_a_worker_with_its_own_beat_tracks_retries_under_the_first_message_protocol(
    project, closing, sqlite_url, redis_url
):
    fleet = closing(Fleet(project, sqlite_url, redis_url, task_protocol=1))
    worker = project.worker("--beat", "--scheduler=wheel")

    runs = [fleet.delay("retry", countdown) for countdown in (0, 0.6)]

    assert [fleet.wait(run.id, "succeeded").attempt for run in runs] == [1, 1]
    assert len(project.journal("retry")) == 4
    assert worker.stop() == 0


def test_a_warm_shutdown_finishes_its_runs_and_a_cold_one_gives_them_up(fleet, project):
    warm = fleet.start()
    finished = fleet.delay("held", "finished")
    wait_for(lambda: fleet.began("finished"))
    warm.signal(signal.SIGTERM)
    wait_for(lambda: status_of_the_worker(fleet).state == "draining")
    fleet.release("finished")
    assert warm.wait() == 0
    assert fleet.wheel.runs.get(finished.id).state == "succeeded"

    cold = project.worker()
    stopped = fleet.delay("held", "stopped")
    # The task can begin before the worker's main process has heard so, which would then give its message back.
    inspect = fleet.plain.control.inspect(limit=1, timeout=10)
    wait_for(lambda: fleet.began("stopped") and any((inspect.active() or {}).values()))
    cold.signal(signal.SIGQUIT)
    assert "shut down" in fleet.wait(stopped.id, "lost").error
