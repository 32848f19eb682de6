"""Schedules changed while a real node fires them."""

import time
from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery

from celery_wheel import ConflictError, NotFoundError, Wheel, every
from tests.support import wait_for
from tests.support.variants import usually_on_database

PULSE = """
    app.conf.beat_schedule = {"pulse": {"task": "proj.tick", "schedule": 0.1, "args": ["pulse"]}}
"""


def tick(*args):
    pass


@pytest.fixture
def connect():
    wheels = []

    def connect(url):
        app = Celery("proj", set_as_current=False)
        app.conf.wheel_url = url
        app.task(name="proj.tick", shared=False)(tick)
        wheels.append(Wheel(app))
        return wheels[-1].schedules

    yield connect
    for wheel in wheels:
        wheel.context.store.close()


def sent(watcher, *args):
    return [message for message in watcher.messages if message.args == list(args)]


def let_pass(watcher, seconds, *others):
    """Until the pulse, and the schedules with these arguments, have come for that long from now."""
    until_s = time.time() + seconds
    for args in (["pulse"], *others):
        wait_for(lambda args=args: any(message.due_at > until_s for message in sent(watcher, *args)))


@usually_on_database("postgresql")
def test_an_edit_a_pause_or_a_deletion_holds_while_the_schedule_fires(
    project, database_url, redis_url, watch, connect
):
    project.write(PULSE, broker_url=redis_url, wheel_url=database_url, wheel_session_timeout=60)
    watcher, schedules = watch(redis_url), connect(database_url)
    node = project.beat()
    watcher.wait(1)  # Or the edits would meet only a backlog.
    for name in ("edited", "paused", "deleted"):
        schedules.put(name, "proj.tick", every("50ms"), args=[name], missed="all")
    wait_for(lambda: sent(watcher, "deleted"))

    for version in range(30):
        schedules.put("edited", "proj.tick", every("50ms"), args=["edited", version], missed="all")
    schedules.pause("paused")
    schedules.delete("deleted")
    answered_s = time.time()
    let_pass(watcher, 1.5, ["edited", 29])

    late = {tuple(message.args) for message in watcher.messages if message.due_at > answered_s + 1}
    assert late == {("pulse",), ("edited", 29)}

    def has_no_gap():
        due = sorted({message.due_at for message in watcher.messages if message.args[0] == "edited"})
        return [round((due_s - due[0]) / 0.05) for due_s in due] == list(range(len(due)))

    wait_for(has_no_gap)
    assert (schedules.get("edited").args, schedules.get("paused").state) == (["edited", 29], "paused")
    with pytest.raises(NotFoundError):
        schedules.get("deleted")
    assert "ERROR" not in node.log


def test_schedules_made_at_run_time_fire_by_their_policies(
    project, mariadb_url, redis_url, watch, connect, monkeypatch
):
    project.write(PULSE, broker_url=redis_url, wheel_url=mariadb_url, wheel_session_timeout=60)
    watcher, schedules = watch(redis_url), connect(mariadb_url)
    project.beat()
    watcher.wait(1)
    now = datetime.now(timezone.utc)
    start = now + timedelta(seconds=2)
    # The client's clock stands still, so that each is made before its start however slow the machine is.
    monkeypatch.setattr("celery_wheel.base.clock.Clock.now_us", lambda _: round(now.timestamp() * 1e6))

    def put(name, period, **keywords):
        keywords = {"start_at": start, "missed": "all", **keywords}
        return schedules.put(name, "proj.tick", period, args=[name], **keywords)

    def offsets(name):
        return sorted(round(message.due_at - start.timestamp(), 3) for message in sent(watcher, name))

    for number in range(9):
        put(str(number), "1m")
    put("counted", 0.2, max_runs=3)
    put("ended", 0.2, end_at=start + timedelta(seconds=0.3))
    jittered = put("jittered", "1m", jitter=0.5)
    put("by hand", "1h", paused=True)
    run = schedules.trigger("by hand")
    put("backfilled", "1h", start_at=start - timedelta(hours=3))
    assert schedules.backfill("backfilled", start - timedelta(hours=3), start - timedelta(minutes=1)) == 3
    # By now the node has loaded the other nine.
    wait_for(lambda: time.time() > start.timestamp() - 0.5)
    schedules.put("9", "proj.tick", {"once": start}, args=["9"])
    wait_for(lambda: sum(message.args != ["pulse"] for message in watcher.messages) >= 21)
    let_pass(watcher, 1)

    assert [offsets(str(number)) for number in range(10)] == [[0]] * 10
    assert (offsets("counted"), offsets("ended")) == ([0, 0.2, 0.4], [0, 0.2])
    assert [one.name for one in schedules.list(state="finished")] == ["9", "counted", "ended"]
    assert offsets("jittered") == [0]
    assert sent(watcher, "jittered")[0].arrived_at >= jittered.next_run_at.timestamp()
    assert [message.id for message in sent(watcher, "by hand")] == [run.task_id]
    assert offsets("backfilled") == [-10_800, -7200, -3600, 0]


def test_a_deploy_keeps_pauses_and_what_was_made_at_run_time(project, sqlite_url, redis_url, watch, connect):
    def deploy(*names):
        entries = {name: {"task": "proj.tick", "schedule": 0.1, "args": [name]} for name in ("pulse", *names)}
        project.write(broker_url=redis_url, wheel_url=sqlite_url, beat_schedule=entries)
        return project.beat().wait_for_log("are now the stored ones")

    watcher, schedules = watch(redis_url), connect(sqlite_url)
    old = deploy("a", "b")
    schedules.put("c", "proj.tick", 0.1, args=["c"])
    schedules.pause("a")
    with pytest.raises(ConflictError):
        schedules.delete("b")
    old.stop()
    stopped_s = time.time()
    deploy("a")
    let_pass(watcher, 1.5, ["c"])

    assert {message.args[0] for message in watcher.messages if message.due_at > stopped_s + 1} == {
        "pulse",
        "c",
    }
    assert [schedules.get(name).state for name in "abc"] == ["paused", "retired", "active"]


DECORATED = """
    from celery import shared_task

    from celery_wheel import Wheel, current_run, every

    wheel = Wheel(app)
    app.conf.update({settings!r})


    def note(kind, *args):
        run = current_run()
        record("ran", kind=kind, args=args, schedule=run and run.schedule, due_s=run and run.due_at.timestamp())


    @wheel.periodic(every("200ms"), max_runs=1)
    def plain():
        note("plain")


    @wheel.periodic(0.2, name="second", args=[2], max_runs=1)
    @wheel.periodic(0.2, args=[1], max_runs=1)
    @app.task(bind=True, name="renamed")
    def bound(self, number):
        note("bound", number)


    @wheel.periodic(0.2, max_runs=1)
    @shared_task
    def shared():
        note("shared")
"""


def test_the_decorator_schedules_functions_and_tasks_which_know_their_run(
    project, sqlite_url, redis_url, connect
):
    project.write(DECORATED.format(settings={"broker_url": redis_url, "wheel_url": sqlite_url}))
    project.beat()
    project.worker()
    ran = project.wait_for_journal("ran", 4)
    assert sorted((one["schedule"], one["kind"], one["args"]) for one in ran) == [
        ("proj.plain", "plain", []),
        ("proj.shared", "shared", []),
        ("renamed", "bound", [1]),
        ("second", "bound", [2]),
    ]
    schedules = connect(sqlite_url)
    assert [one["due_s"] for one in ran] == [
        schedules.get(one["schedule"]).last_run_at.timestamp() for one in ran
    ]

    project.python("plain.delay()")
    assert project.wait_for_journal("ran", 5)[-1]["schedule"] is None


def test_a_files_group_does_not_depend_on_the_working_directory(project, sqlite_url, connect):
    project.write("@app.task\ndef tick(): pass", wheel_url=sqlite_url)
    for team in ("a", "b"):
        (project.folder / team).mkdir()
        (project.folder / team / "s.yaml").write_text(f"schedules:\n  {team}: {{task: proj.tick, every: 5m}}")
        project.run("--workdir", team, "wheel", "apply", "s.yaml", "--prune")
    assert [one.group for one in connect(sqlite_url).list()] == ["file:a/s.yaml", "file:b/s.yaml"]
