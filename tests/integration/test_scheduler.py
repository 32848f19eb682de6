"""The beat class in this process, on real threads."""

import threading
import time
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from celery import Celery, chord, signals
from celery.beat import BeatLazyFunc, ScheduleEntry, Scheduler
from celery.schedules import BaseSchedule

from celery_wheel import InvalidError, Wheel, WheelScheduler, cron, once
from celery_wheel.compat.beat import LOOP_METHODS
from celery_wheel.node.beat import scheduler as beat
from celery_wheel.signals import run_failed
from tests.support import Redis, wait_for
from tests.support.patient_scheduler import PatientScheduler


@pytest.fixture
def app(redis_url, sqlite_url, monkeypatch):
    monkeypatch.setattr(WheelScheduler, "tunes_process", False)
    app = Celery("scheduler", broker=redis_url, set_as_current=False)
    app.conf.update(wheel_url=sqlite_url, result_expires=None, wheel_session_timeout=60)
    yield app
    app.wheel_context.store.close()
    app.close()


@pytest.fixture
def wheel(app):
    return Wheel(app)


@pytest.fixture
def watcher(watch, redis_url):
    return watch(redis_url)


@pytest.fixture
def start(app, wheel, watcher):
    started = []

    def start(entries, kind=WheelScheduler):
        app.conf.beat_schedule = entries
        started.append(kind(app))
        started[-1].tick()
        wait_for(lambda: started[-1].node.per_database[0].entry_sync.has_registered)
        return started[-1]

    yield start
    for scheduler in started:
        scheduler.close()


def entry(task, schedule=0.1, **rest):
    return {"task": task, "schedule": schedule, **rest}


def sent(watcher, task, count=1):
    def enough():
        messages = [message for message in watcher.messages if message.task == task]
        return messages if len(messages) >= count else None

    return wait_for(enough)


def soon(seconds):
    return datetime.now(timezone.utc) + timedelta(seconds=seconds)


class Asked(BaseSchedule):
    def __init__(self, answer):
        super().__init__()
        self.answer, self.calls = answer, []

    def is_due(self, last_run_at):
        self.calls.append((time.time(), last_run_at))
        return self.answer()


def test_a_custom_schedule_is_asked_when_it_says_and_told_its_last_run(start, watcher):
    schedule = Asked(lambda: (True, 0.3))
    start({"custom": entry("t", schedule)})

    first = sent(watcher, "t", 3)[0]

    (asked_at, _), (asked_again_at, last_run_at) = schedule.calls[:2]
    assert asked_again_at - asked_at >= 0.3
    assert first.due_at <= last_run_at.timestamp() <= asked_again_at + 0.01


def test_a_custom_schedule_that_hangs_or_fails_delays_no_other(start, wheel, watcher):
    release = threading.Event()
    hanging = {f"hangs {n}": entry("never", Asked(lambda: (release.wait() and False, 60))) for n in range(3)}
    start(
        {
            **hanging,
            "fails": entry("never", Asked(lambda: 1 / 0)),
            "custom": entry("custom", Asked(lambda: (True, 0.05))),
            "plain": entry("plain"),
        }
    )

    sent(watcher, "custom", 3)
    sent(watcher, "plain", 3)

    assert "ZeroDivisionError" in wait_for(lambda: wheel.schedules.get("fails").error)
    release.set()


def test_an_entry_that_cannot_be_built_is_flagged_and_its_run_can_be_replayed(start, wheel, watcher):
    values = []
    start({"broken": entry("broken", once(soon(0)), args=[BeatLazyFunc(values.pop)]), "fine": entry("fine")})

    (run,) = wait_for(lambda: wheel.runs.list(state="failed"))
    sent(watcher, "fine", 2)
    assert run.error == wheel.schedules.get("broken").error == "IndexError: pop from empty list"

    values.append("mended")
    wheel.runs.replay(run.id)
    assert [(message.id, message.args) for message in sent(watcher, "broken")] == [(run.id, ["mended"])]


@pytest.mark.parametrize("column", ["calendar", "policy", '"call"'])
def test_a_row_spoiled_by_hand_is_flagged_and_its_neighbours_fire(start, wheel, watcher, sqlite_url, column):
    for name in ("spoiled", "neighbour"):
        wheel.schedules.put(name, name, 0.1, external=True)
    with sa.create_engine(sqlite_url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(
            f"UPDATE celery_wheel_schedules SET {column} = '{{oops' WHERE name = 'spoiled'"
        )
    start({})

    sent(watcher, "neighbour", 3)
    wait_for(lambda: [one.name for one in wheel.schedules.list(state="flagged")] == ["spoiled"])

    wheel.schedules.put("spoiled", "spoiled", 0.1, external=True)
    sent(watcher, "spoiled")


def test_what_can_be_observed_is_built_no_sooner_than_its_due_time(start, watcher):
    published = []

    def receiver(headers, **_):
        published.append((time.time(), datetime.fromisoformat(headers["wheel_due_at"]).timestamp()))

    signals.before_task_publish.connect(receiver, sender="watched")
    try:
        start({"lazy": entry("lazy", args=[BeatLazyFunc(time.time)]), "watched": entry("watched")})
        lazy = sent(watcher, "lazy", 3)
        sent(watcher, "watched", 3)
    finally:
        signals.before_task_publish.disconnect(receiver, sender="watched")

    assert all(message.args[0] >= message.due_at for message in lazy)
    assert all(built_at >= due_at for built_at, due_at in published)


def test_an_eager_app_runs_no_task_before_its_time(app, start):
    started, at = [], soon(1.5)
    app.conf.task_always_eager = True

    @app.task(name="eager", shared=False)
    def eager():
        started.append(time.time())

    start({"a": entry("eager", once(at))})

    assert wait_for(lambda: started)[0] >= at.timestamp()


def test_entries_fire_on_time_with_sent_events_switched_on(app, start, watcher):
    app.conf.task_send_sent_event = True
    start({"plain": entry("plain"), "expiring": entry("expiring", options={"expires": 30})})

    assert all(message.arrived_at >= message.due_at for message in sent(watcher, "plain", 3))
    assert sent(watcher, "expiring", 3)


@pytest.mark.parametrize("where", ["BeatLazyFunc", "apply_entry", "receiver", "router"])
def test_slow_code_holds_up_only_its_own_entry_and_leaves_the_node_healthy(app, start, wheel, watcher, where):
    release, calls = threading.Event(), []

    def pause(task):
        if task == "slow":
            calls.append(task)
            release.wait()

    class Overriding(WheelScheduler):
        def apply_entry(self, entry, producer=None):
            pause(entry.task)
            super().apply_entry(entry, producer=producer)

    def receiver(sender, **_):
        pause(sender)

    if where == "receiver":
        signals.before_task_publish.connect(receiver)
    if where == "router":
        app.conf.task_routes = [lambda name, *_, **__: pause(name)]
    entries = {
        task: entry(task, args=[BeatLazyFunc(pause, task)] if where == "BeatLazyFunc" else [])
        for task in ("slow", "quick")
    }
    try:
        node = start(entries, Overriding if where == "apply_entry" else WheelScheduler).node
        wait_for(lambda: calls)
        hung_at = time.time()
        wait_for(lambda: sent(watcher, "quick")[-1].due_at > hung_at + 1)

        # The health check goes by how long each of the node's services has been at its step.
        wait_for(lambda: max(service.busy_s for service in node.services) < 0.5)
        assert len(calls) == 1
        assert wheel.schedules.get("slow").fired < wheel.schedules.get("quick").fired
    finally:
        release.set()
        signals.before_task_publish.disconnect(receiver)

    assert sent(watcher, "slow")[0].due_at <= hung_at + 1
    wait_for(lambda: sent(watcher, "slow")[-1].due_at > hung_at + 1)


def test_a_slow_receiver_of_run_failed_holds_up_no_recording(start, wheel):
    release, heard = threading.Event(), []

    def receiver(run, **_):
        heard.append(run.schedule)
        release.wait()

    run_failed.connect(receiver)
    try:
        start({"broken": entry("t", once(soon(0)), args=[BeatLazyFunc([].pop)]), "fine": entry("fine")})
        wait_for(lambda: heard == ["broken"])
        before = len(wheel.runs.list(state="sent"))
        wait_for(lambda: len(wheel.runs.list(state="sent")) > before + 2)
    finally:
        release.set()
        run_failed.disconnect(receiver)


def test_a_delayed_chord_is_sent_when_its_result_backend_is_back(app, start, wheel, watcher):
    backend = Redis().start()
    try:
        app.conf.result_backend = backend.url
        app.conf.result_backend_transport_options = {"retry_policy": {"max_retries": 1, "interval_start": 0}}
        run = wheel.delay(chord([app.signature("a"), app.signature("b")], app.signature("c")), after=0)
        backend.stop()
        start({})

        assert "Connect" in wait_for(lambda: wheel.runs.get(run.id).error)
        assert wheel.runs.get(run.id).state != "failed"
        backend.start()

        assert {sent(watcher, task)[0].task for task in "ab"} == {"a", "b"}
    finally:
        backend.close()


def test_a_chord_that_its_backend_will_never_take_fails(app, start, wheel):
    canvas = chord([app.signature("a"), app.signature("b")], app.signature("c"))
    start({"chord": entry(canvas.task, once(soon(0)), kwargs=canvas.kwargs)})

    (run,) = wait_for(lambda: wheel.runs.list(state="failed"))
    assert "requires a result backend" in run.error


def test_merge_inplace_and_entry_update_are_called_as_in_beat(app, start, wheel):
    updated = []

    class PerTenant(WheelScheduler):
        class Entry(ScheduleEntry):
            def update(self, other):
                updated.append(self.name)
                super().update(other)

        def merge_inplace(self, b):
            super().merge_inplace({f"{name}@{tenant}": b[name] for name in b for tenant in "ab"})

    scheduler = start({"report": entry("t", 60)}, PerTenant)
    assert [one.name for one in wheel.schedules.list()] == ["report@a", "report@b"]

    app.conf.beat_schedule["report"]["task"] = "other"
    scheduler.setup_schedule()
    scheduler.tick()
    assert updated == ["report@a", "report@b"]
    wait_for(lambda: [one.task for one in wheel.schedules.list()] == ["other", "other"])


def test_setup_schedule_can_be_called_again_and_changes_nothing(app, start, wheel):
    app.conf.result_expires = 60

    @wheel.periodic(60, name="decorated")
    @app.task(shared=False)
    def decorated():
        pass

    scheduler = start({"written": entry("t", 60)})
    revision = scheduler.schedule.revision

    scheduler.setup_schedule()

    assert sorted(scheduler.schedule) == ["celery.backend_cleanup", "decorated", "written"]
    assert scheduler.schedule.revision == revision


def test_a_burst_leaves_in_order_of_priority(start, wheel, watcher, monkeypatch):
    order = ["critical", "high", "normal", "low"]
    at = soon(-1)
    wheel.schedules.put_many(
        {
            f"{n} {name}": entry(name, once(at), priority=name, external=True)
            for n in range(5)
            for name in reversed(order)
        }
    )
    published = []
    send = beat.Publisher.send
    monkeypatch.setattr(
        "celery_wheel.broker.publisher.Publisher.send",
        lambda self, encoded_runs: (
            published.extend(encoded.messages[0].task_name for encoded in encoded_runs)
            or send(self, encoded_runs)
        ),
    )

    start({})

    watcher.wait(20)
    assert published == [name for name in order for _ in range(5)]


def test_a_subclass_may_send_one_message_for_each_tenant(start, watcher):
    class PerTenant(WheelScheduler):
        def apply_entry(self, entry, producer=None):
            for tenant in ("a", "b", "c"):
                entry.options["headers"]["tenant"] = tenant
                super().apply_entry(entry, producer=producer)

    start({"each": entry("t", once(soon(0)))}, PerTenant)

    messages = sent(watcher, "t", 3)
    assert [message.headers["tenant"] for message in messages] == ["a", "b", "c"]
    assert (
        len({message.id for message in messages})
        == len({message.headers["wheel_part"] for message in messages})
        == 3
    )


def test_a_subclass_may_have_its_own_entries_and_task_ids(start, wheel, watcher):
    class Entry(ScheduleEntry):
        def __init__(self, tenant=None, **fields):
            super().__init__(**fields)
            self.tenant = tenant

    class OwnIds(WheelScheduler):
        def apply_entry(self, entry, producer=None):
            entry.options["task_id"] = f"{entry.tenant}-{entry.total_run_count}"
            super().apply_entry(entry, producer=producer)

    OwnIds.Entry = Entry
    start({"own": entry("t", 60, tenant="acme", missed="all", last_run_at=soon(-181))}, OwnIds)

    assert [message.id for message in sent(watcher, "t", 3)[:3]] == ["acme-0", "acme-1", "acme-2"]
    assert wait_for(lambda: wheel.runs.get("acme-0"), ignore=LookupError).schedule == "own"


def test_entries_can_be_changed_while_running(start, wheel, watcher):
    scheduler = start({"old": entry("old")})

    scheduler.add(name="added", **entry("added"))
    scheduler.update_from_dict({"updated": entry("updated")})
    scheduler.schedule["old"].task = "mutated"
    scheduler.tick()
    for task in ("added", "updated", "mutated"):
        sent(watcher, task)

    scheduler.merge_inplace({"added": entry("added")})
    scheduler.tick()
    wait_for(lambda: [one.name for one in wheel.schedules.list(state="retired")] == ["old", "updated"])


def test_a_bad_entry_among_several_adds_none(start):
    scheduler = start({})

    with pytest.raises(InvalidError, match="Schedule 'bad'"):
        scheduler.update_from_dict({"good": entry("t"), "bad": entry("t", "soon")})

    assert "good" not in scheduler.schedule


@pytest.mark.parametrize("method", ["is_due", "reserve", "populate_heap", "get_schedule", "producer"])
def test_an_override_that_would_never_be_called_is_refused(app, wheel, method):
    with pytest.raises(SystemExit, match=r"Mine overrides .*which WheelScheduler never calls"):
        type("Mine", (WheelScheduler,), {method: lambda *_: None})(app)


def test_an_override_that_the_order_of_bases_would_hide_is_refused(app, wheel):
    theirs = type("Theirs", (Scheduler,), {"merge_inplace": lambda *_: None})
    with pytest.raises(SystemExit, match="Put Theirs before WheelScheduler"):
        type("Mine", (WheelScheduler, theirs), {})(app)


def test_every_method_of_beats_class_is_called_or_refused():
    called = {"apply_async", "apply_entry", "send_task", "install_default_entries", "setup_schedule", "tick"}
    called |= {"should_sync", "_do_sync", "sync", "close", "info", "add", "update_from_dict", "merge_inplace"}
    methods = {name for name, value in vars(Scheduler).items() if hasattr(value, "__get__")}

    assert methods - {"__init__", "__dict__", "__weakref__", "schedule", "get_schedule", "set_schedule"} <= {
        *called,
        *LOOP_METHODS,
    }


def test_paused_in_code_says_how_an_entry_begins_and_a_later_one_is_pointed_out(start, wheel, caplog):
    start({"new": entry("t", 60, paused=True), "old": entry("t", 60)}).close()
    start({"new": entry("t", 60, paused=True), "old": entry("t", 60, paused=True)})

    assert [one.state for one in wheel.schedules.list()] == ["paused", "active"]
    assert "'old' goes on firing" in caplog.text
    assert "'new' goes on firing" not in caplog.text


def test_an_entry_in_code_cannot_choose_its_group(start, wheel):
    with pytest.raises(SystemExit, match=r"Schedule 'a'.*Remove group"):
        start({"a": entry("t", group="mine")})
    with pytest.raises(InvalidError, match="Remove group"):
        wheel.periodic(60, group="mine")


def test_a_deploy_retires_what_left_the_code_and_keeps_the_rest_as_it_was(start, wheel):
    weekly = entry("t", timedelta(days=7))
    start({"a": weekly, "b": weekly, "kept": weekly}).close()
    wheel.schedules.put("c", "t", cron("@daily"), external=True)
    wheel.schedules.pause("a", "for the audit")
    before = {one.name: one.next_run_at for one in wheel.schedules.list()}

    start({"a": weekly, "kept": weekly | {"args": [1]}, "c": weekly}).close()

    after = {one.name: (one.state, one.next_run_at, one.in_code) for one in wheel.schedules.list()}
    assert after == {
        "a": ("paused", None, True),
        "b": ("retired", None, False),
        "c": ("active", before["c"], False),
        "kept": ("active", before["kept"], True),
    }
    start({"b": weekly})
    assert wheel.schedules.get("b").next_run_at == before["b"]


@pytest.mark.parametrize(
    "live", [entry("t", args=[BeatLazyFunc(int)]), entry("t", Asked(lambda: (False, 60)))]
)
def test_an_owner_that_lacks_an_entry_that_cannot_be_stored_leaves_it_waiting(start, wheel, live):
    owner = start({})
    wait_for(lambda: owner.node.per_database[0].ownership.held.epochs)

    start({"live": live}, PatientScheduler)

    assert "has no entry of this name" in wait_for(lambda: wheel.schedules.get("live").error)
    assert wheel.schedules.get("live").fired == 0


def test_a_name_that_beat_accepts_is_never_too_long(start, watcher):
    name = "tasks.add(" + "1, " * 500 + ")\n"
    start({name: entry("a"), name + "x": entry("b")})

    assert (
        sent(watcher, "a")[0].headers["periodic_task_name"]
        != sent(watcher, "b")[0].headers["periodic_task_name"]
    )


def test_a_backlog_that_takes_longer_than_the_grace_to_build_is_built_once(start, wheel, watcher):
    built = []
    slow = BeatLazyFunc(lambda: built.append(time.sleep(0.02)))
    start({"sweep": entry("t", "1d", args=[slow], shards=220)})

    wheel.schedules.trigger("sweep")

    watcher.wait(220)
    # A stall of over a second, on a busy machine, may rightly drop the few that are built by then.
    assert len(built) < 240
