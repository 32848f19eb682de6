import socket
import subprocess
import sys
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery, chain
from celery.beat import BeatLazyFunc
from celery.schedules import crontab

from celery_wheel import ConfigError, InvalidError, Wheel, WheelScheduler, cron, current_run, every
from celery_wheel.testing import Timeline
from tests.support.manual import example


@pytest.fixture
def app(tmp_path, monkeypatch):
    """Its settings name servers, and any attempt at a connection fails the test."""
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"Connected to {address}."))
    app = Celery("shop", set_as_current=False)
    app.conf.update(
        broker_url=f"redis+socket://{tmp_path}/none",
        result_backend=f"redis+socket://{tmp_path}/none",
        wheel_url=f"sqlite:///{tmp_path}/real.sqlite3",
        timezone="Europe/Paris",
    )

    @app.task(name="note", shared=False)
    def note(*args, **kwargs):
        return current_run()

    yield app
    assert not list(tmp_path.iterdir())


@pytest.fixture
def wheel(app):
    return Wheel(app)


def times(sent, form="%H:%M"):
    return [one.at.strftime(form) for one in sent]


def test_entries_from_settings_the_decorator_and_the_api_fire_in_order(app, wheel, closing):
    app.conf.beat_schedule = {"a": {"task": "note", "schedule": 2400, "args": [1], "options": {"queue": "q"}}}
    wheel.periodic(cron("0 9 * * *"), name="b", kwargs={"x": 2})(app.tasks["note"])
    timeline = closing(Timeline(app, "2031-01-06 08:00"))
    wheel.schedules.put("c", "note", every(minutes=50))

    sent = timeline.advance(minutes=80)

    assert [(one.schedule, one.args, one.kwargs, one.queue) for one in sent] == [
        ("a", [1], {}, "q"),
        ("c", [], {}, "celery"),
        ("b", [], {"x": 2}, "celery"),
        ("a", [1], {}, "q"),
    ]
    assert times(sent) == ["08:40", "08:50", "09:00", "09:20"]
    assert timeline.now == wheel.schedules.get("a").last_run_at == app.now()


def test_nothing_is_sent_early_and_an_edit_between_moves_holds(app, wheel, closing):
    timeline = closing(Timeline(app, "2031-01-06 00:00"))
    wheel.schedules.put("hourly", "note", cron("@hourly"))
    assert timeline.advance(hours=1, microseconds=-1) == []
    wheel.schedules.pause("hourly")
    assert timeline.advance_to("2031-01-06 01:55") == []
    wheel.schedules.resume("hourly")
    wheel.schedules.trigger("hourly")
    assert times(timeline.advance("5m")) == ["01:55", "02:00"]


def test_a_year_follows_the_changes_of_the_clocks(app, wheel, closing):
    timeline = closing(Timeline(app, "2031-01-01 00:00"))
    wheel.schedules.put("nightly", "note", crontab(30, 2))
    wheel.schedules.put("often", "note", every(hours=6))

    sent = timeline.advance(days=365)

    nightly = [one for one in sent if one.schedule == "nightly"]
    assert (len(nightly), len(sent)) == (365, 365 * 5)
    assert [at for at in times(nightly, "%m-%d %H:%M") if "02:30" not in at] == ["03-30 03:30"]
    assert len({one.id for one in sent}) == len(sent)


@pytest.mark.parametrize(("policy", "count"), [({}, 1), ({"missed": "all"}, 30), ({"deadline": 1800}, 0)])
def test_an_outage_ends_with_the_missed_policy(app, wheel, closing, policy, count):
    timeline = closing(Timeline(app, "2031-01-06 00:00"))
    wheel.schedules.put("hourly", "note", cron("@hourly"), **policy)
    timeline.outage("30h55m")
    timeline.advance("5m")
    assert times(timeline.sent) == ["06:55"] * count + ["07:00"]


@pytest.mark.parametrize(
    "keywords", [{"schedule": every("1h"), "overlap": "skip"}, {"schedule": every("1h", after_finish=True)}]
)
def test_a_run_is_over_once_it_is_sent(app, wheel, closing, keywords):
    timeline = closing(Timeline(app, "2031-01-06 00:00"))
    wheel.schedules.put("watchful", "note", **keywords)
    wheel.schedules.put("other", "note", every("7m"))
    sent = [one for one in timeline.advance("3h") if one.schedule == "watchful"]
    assert times(sent) == ["01:00", "02:00", "03:00"]


def test_custom_schedules_lazy_arguments_and_overrides_see_the_moved_clock(app, closing):
    class Weekdays(crontab):
        pass

    class PerTenant(WheelScheduler):
        def apply_entry(self, entry, producer=None):
            for tenant in "xy":
                entry.kwargs = {"tenant": tenant}
                super().apply_entry(entry, producer=producer)

    day = BeatLazyFunc(lambda: app.now().day)
    app.conf.beat_scheduler = PerTenant
    app.conf.beat_schedule = {"a": {"task": "note", "schedule": Weekdays(0, 9, "mon-fri"), "args": [day]}}
    sent = closing(Timeline(app, "2031-01-10 00:00")).advance(days=4)
    assert [(*one.args, one.kwargs["tenant"]) for one in sent] == [(10, "x"), (10, "y"), (13, "x"), (13, "y")]
    assert set(times(sent)) == {"09:00"}


def test_tasks_sent_directly_are_caught_and_can_be_revoked(app, closing):
    timeline, note = closing(Timeline(app, "2031-01-06 00:00")), app.tasks["note"]
    note.apply_async([1], compression="zlib", serializer="pickle")
    chain(note.s(2), note.s(0)).delay()
    note.apply_async([3], countdown=2)
    note.apply_async([4], countdown=3).revoke()
    assert [one.args for one in timeline.sent] == [[1], [2]]
    sent = timeline.advance(60)
    assert ([one.args for one in sent], times(sent, "%M:%S")) == ([[3]], ["00:02"])


def test_delays_and_countdowns_are_sent_when_due_unless_withdrawn(app, wheel, closing):
    timeline, note = closing(Timeline(app, "2031-01-06 00:00")), app.tasks["note"]
    for key in ("kept", "paid", "moved"):
        wheel.delay(note.s(key), after="20m", key=key)
    wheel.delay(chain(note.s("chain"), note.s()), after="25m")
    assert timeline.advance("19m") == []
    assert wheel.cancel(key="paid")
    wheel.delay(note.s("moved"), after="20m", key="moved", replace=True)
    note.apply_async(["countdown"], countdown=660)
    note.apply_async(["revoked"], countdown=660).revoke()
    assert wheel.cancel(note.apply_async(["cancelled"], countdown=660).id)

    sent = timeline.advance(days=365)

    assert [one.args for one in sent] == [["kept"], ["chain"], ["countdown"], ["moved"]]
    assert times(sent) == ["00:20", "00:25", "00:30", "00:39"]
    assert not wheel.cancel(key="kept")


def test_an_app_without_wheel_url_is_plain_again_afterwards(app, wheel):
    app.conf.update(wheel_url=None, broker_url="memory://", result_backend=None, task_default_queue="plain")
    with Timeline(app):
        app.tasks["note"].apply_async(countdown=60)
        assert len(wheel.runs.list()) == 1
    app.tasks["note"].apply_async(countdown=60)
    assert app.control.purge() == 1


def test_a_sent_task_can_be_run_and_knows_its_due_time(app, wheel, closing):
    timeline = closing(Timeline(app))
    wheel.schedules.put("s", "note", 60)
    (sent,) = timeline.advance(60)
    assert (sent.run().schedule, sent.run().due_at) == ("s", timeline.now)


def test_the_app_is_given_back_and_the_next_timeline_starts_empty(app, wheel):
    with Timeline(app, "2020-01-01") as timeline:
        wheel.schedules.put("s", "note", 60)
        with pytest.raises(ConfigError, match="already"):
            Timeline(app).__enter__()
    assert abs(app.now() - datetime.now(timezone.utc)) < timedelta(minutes=1)
    assert type(app.backend).__name__ == "RedisBackend"
    assert wheel.context.store.databases[0].label.endswith("real.sqlite3")
    with pytest.raises(ConfigError, match="only inside"):
        timeline.advance(1)
    with Timeline(app) as timeline:
        assert timeline.advance("1h") == []


def test_mistakes_are_raised(app, closing):
    app.conf.beat_schedule = {"a": {"task": "note", "schedule": 60, "mised": "all"}}
    with pytest.raises(ConfigError, match="Did you mean 'missed'"):
        Timeline(app).__enter__()
    app.conf.beat_schedule = {"a": {"task": "note", "schedule": 60, "args": [object()]}}
    timeline = closing(Timeline(app))
    with pytest.raises(InvalidError, match="cannot go back"):
        timeline.advance_to("2020-01-01")
    with pytest.raises(InvalidError, match="no time zone"):
        timeline.advance_to(datetime.fromisoformat("2040-01-01"))
    with pytest.raises(Exception, match="cannot be serialized"):
        timeline.advance(60)


def test_the_manuals_example_passes(app, wheel):
    names = {"app": app, "wheel": wheel, "cancel_unpaid": app.tasks["note"]}
    wheel.periodic(cron("0 9 * * mon-fri"), name="morning report")(app.tasks["note"])
    names["sync_stock"] = app.tasks["note"]
    for containing in ("def test_the_report", "def test_a_slow_sync"):
        exec(example("testing.md", containing).replace("from shop.celery", "#"), names)
    tests = [name for name in names if name.startswith("test_")]
    assert len(tests) == 3
    for name in tests:
        with ExitStack() as stack:
            names[name](lambda *args, **keywords: stack.enter_context(Timeline(*args, **keywords)))


def test_the_fixture_is_found_by_pytest_and_imports_nothing_until_used(tmp_path):
    (tmp_path / "test_it.py").write_text(
        """
import sys

def test_unused():
    assert not {"celery", "celery_wheel"} & set(sys.modules)

def test_used(wheel_timeline):
    from celery import Celery
    app = Celery()
    app.conf.beat_schedule = {"a": {"task": "elsewhere", "schedule": 60}}
    assert len(wheel_timeline(app).advance(hours=1)) == 60
"""
    )
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout
