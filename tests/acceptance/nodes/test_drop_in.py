"""An app written for Celery's own beat behaves as before."""

import shelve
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest
from celery.beat import ScheduleEntry

from tests.support import drain, wait_for

STOCK = "celery.beat:PersistentScheduler"
OUR_HEADERS = {"periodic_task_name", "wheel_due_at"}

MANY_KINDS = """
    import decimal, uuid
    from celery import Task
    from celery.beat import BeatLazyFunc
    from celery.schedules import crontab, schedule, solar

    app.conf.task_routes = {"proj.routed": {"queue": "celery", "priority": 6, "routing_key": "celery"}}

    @app.task
    def plain(*args, **kwargs): ...

    @app.task
    def routed(): ...

    @app.task(expires=500, priority=3, time_limit=9, soft_time_limit=8, ignore_result=True, compression="zlib")
    def with_defaults(): ...

    class Stamping(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async(args, {"stamped": True}, **options)

    @app.task(base=Stamping)
    def overridden(stamped=False): ...

    class Custom(schedule): ...

    LONG_AGO = datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)
    KINDS = {
        "seconds": {"schedule": 3600},
        "float": {"schedule": 3600.5},
        "timedelta": {"schedule": datetime.timedelta(days=1)},
        "relative": {"schedule": datetime.timedelta(days=1), "relative": True},
        "crontab": {"schedule": crontab(5, 4, day_of_month=1)},
        "solar": {"schedule": solar("sunrise", 48.9, 2.3)},
        "custom": {"schedule": Custom(3600)},
        "arguments": {"args": (1, "é", None, [2, (3, 4)]), "kwargs": {"a": {"b": 1.5}, "c": {7: 8}}},
        "typed": {"args": [LONG_AGO, decimal.Decimal("1.10"), uuid.UUID(int=1), b"\\xff"]},
        "pickled": {"args": [datetime.timedelta(1), {1}], "options": {"serializer": "pickle"}},
        "lazy": {"args": [BeatLazyFunc(str.upper, "x")], "kwargs": {"k": BeatLazyFunc(len, "abc")}},
        "options": {"options": {"priority": 9, "shadow": "alias", "time_limit": 5, "headers": {"tenant": "a"}}},
        "expires": {"options": {"expires": 300}},
        "expires at": {"options": {"expires": datetime.datetime.fromisoformat(os.environ["EXPIRES"])}},
        "countdown": {"options": {"countdown": 700}},
        "linked": {"options": {"link": plain.s(1), "link_error": [plain.si(2)]}},
        "own id": {"options": {"task_id": "fixed"}},
        "routed": {"task": "proj.routed"},
        "defaults": {"task": "proj.with_defaults"},
        "overridden": {"task": "proj.overridden"},
        "elsewhere": {"task": "another.app.task", "args": [1]},
    }
    for name, entry in KINDS.items():
        entry = {"task": "proj.plain", "schedule": 3600, "last_run_at": LONG_AGO, **entry}
        options = entry["options"] = entry.get("options", {})
        options["headers"] = {**options.get("headers", {}), "kind": name}
        app.conf.beat_schedule[name] = entry
"""


def comparable(message):
    """All of a message but what is new each time. A relative time is compared as a distance from its arrival."""
    headers = {name: value for name, value in message.headers.items() if name not in OUR_HEADERS}
    assert message.id == headers.pop("root_id") == message.properties["correlation_id"]
    if headers["kind"] != "own id":
        del headers["id"]
    headers["origin"] = headers["origin"].partition("@")[2]
    for name in ("eta", "expires"):
        if headers[name] and headers["kind"] != "expires at":
            headers[name] = round(datetime.fromisoformat(headers[name]).timestamp() - message.arrived_at, -2)
    fresh = ("correlation_id", "reply_to", "delivery_tag", "application_headers", "expiration")
    properties = {name: value for name, value in message.properties.items() if name not in fresh}
    ttl_ms = int(message.properties.get("expiration") or 0)
    route = [message.raw.delivery_info[name] for name in ("exchange", "routing_key")]
    return (
        headers,
        properties,
        min(round(ttl_ms, -5), 10**9),
        route,
        message.raw.content_type,
        message.raw.body,
    )


@pytest.mark.oldest
def test_messages_equal_those_of_stock_beat_field_by_field(project, broker_url, watch):
    project.write(MANY_KINDS, broker_url=broker_url, timezone="Europe/Paris")
    project.env["EXPIRES"] = (datetime.now(timezone.utc) + timedelta(days=30)).isoformat()
    watcher, by_scheduler = watch(broker_url), {}

    def sent_by(beat):
        origin = f"gen{beat.pid}@"
        return {
            one.headers["kind"]: one for one in watcher.messages if one.headers["origin"].startswith(origin)
        }

    for number, scheduler in enumerate([STOCK, "wheel"], 1):
        beat = project.beat("--schedule", f"state{number}", scheduler=scheduler)
        # On the hour, some come twice.
        wait_for(lambda beat=beat: len(sent_by(beat)) == 21)
        assert beat.stop() == 0
        by_scheduler[scheduler] = {kind: comparable(message) for kind, message in sent_by(beat).items()}

    assert by_scheduler["wheel"] == by_scheduler[STOCK]


def test_an_embedded_beat_runs_canvases_whole_and_sends_its_signals(project, redis_url):
    source = """
        from celery import chain, chord, group, signals

        @app.task
        def add(*numbers):
            record("added", total=(total := sum(n if isinstance(n, int) else sum(n) for n in numbers)))
            return total

        @app.on_after_finalize.connect
        def define(sender, **_):
            sender.add_periodic_task(1, chain(add.s(1), add.s(2), add.s(4)))
            sender.add_periodic_task(1, group(add.s(10), add.s(20)), name="group")
            sender.add_periodic_task(1, chord([add.s(100), add.s(200)], add.s(400)), name="chord")

        @signals.beat_init.connect
        def note(sender, **_):
            record("init", scheduler=type(sender.scheduler).__name__)

        signals.beat_embedded_init.connect(lambda **_: record("embedded"), weak=False)
    """
    settings = {"beat_scheduler": "celery_wheel:WheelScheduler", "result_backend": redis_url}
    project.write(source, broker_url=redis_url, **settings)
    worker = project.worker("--beat")

    def totals():
        return [entry["total"] for entry in project.journal("added")]

    wait_for(lambda: all(totals().count(total) >= 2 for total in (7, 10, 20, 700)))
    assert worker.stop() == 0

    assert set(totals()) == {1, 3, 7, 10, 20, 100, 200, 700}
    assert len({entry["task_id"] for entry in project.journal("added")}) == len(totals())
    assert [entry["scheduler"] for entry in project.journal("init")] == ["WheelScheduler"]
    assert len(project.journal("embedded")) == 1


def test_a_node_cleans_up_a_backend_that_does_not_expire(project, redis_url):
    project.write(broker_url=redis_url, result_expires=86_400, result_backend="db+sqlite:///results.db")
    project.beat().wait_for_log("owns 256")

    shown = (
        "from celery_wheel import Wheel; print(Wheel(app).schedules.get('celery.backend_cleanup').options)"
    )
    assert project.python(shown).stdout.strip() == "{'expires': 43200}"


def test_the_first_start_goes_on_from_the_last_runs_in_beats_own_file(project, redis_url):
    last_run_at = datetime.now(timezone.utc) - timedelta(days=29)
    with shelve.open(str(project.folder / "celerybeat-schedule")) as shelf:
        shelf["entries"] = {"monthly": ScheduleEntry("monthly", "t", last_run_at, 4, timedelta(days=30))}
    source = 'app.conf.beat_schedule = {"monthly": {"task": "t", "schedule": datetime.timedelta(days=30)}}'
    project.write(source, broker_url=redis_url)

    project.beat().wait_for_log("owns 256")

    shown = "from celery_wheel import Wheel; print(Wheel(app).schedules.get('monthly').next_run_at)"
    assert datetime.fromisoformat(project.python(shown).stdout.strip()) == last_run_at + timedelta(days=30)


def test_a_one_off_is_not_sent_again_after_a_kill(project, redis_url):
    source = """
        from celery_wheel import once
        at = datetime.datetime.fromisoformat(os.environ["AT"])
        app.conf.beat_schedule["once"] = {"task": "once", "schedule": once(at)}
        app.conf.beat_schedule["tick"] = {"task": "tick", "schedule": 1}
    """
    project.write(source, broker_url=redis_url)
    project.env["AT"] = datetime.now(timezone.utc).isoformat()
    project.beat().wait_for_log("Sending due task once").kill()

    again = project.beat()
    again.wait_until(lambda: again.log.count("Sending due task tick") >= 5)

    assert [message.task for message in drain(redis_url)].count("once") == 1


def test_under_gevent_a_signal_stops_the_node_cleanly(project, redis_url):
    project.write('app.conf.beat_schedule["tick"] = {"task": "t", "schedule": 0.2}', broker_url=redis_url)
    (project.folder / "sitecustomize.py").write_text("from gevent import monkey; monkey.patch_all()")
    beat = project.beat().wait_for_log("Sending due task tick")

    assert beat.stop() == 0

    assert "Traceback" not in beat.log
    with closing(sqlite3.connect(next(project.folder.glob("*.sqlite3")))) as store:
        assert store.execute("SELECT count(owner) FROM celery_wheel_partitions").fetchone() == (0,)


def test_sentry_checks_in_with_fresh_headers_at_each_firing(project, redis_url, watch):
    source = """
        import sentry_sdk
        from celery.schedules import crontab
        from sentry_sdk.integrations.celery import CeleryIntegration
        from sentry_sdk.transport import Transport

        class Journal(Transport):
            def capture_envelope(self, envelope):
                for item in envelope.items:
                    if item.type == "check_in":
                        record("check-in", **item.payload.json)

        integration = CeleryIntegration(monitor_beat_tasks=True)
        sentry_sdk.init("http://key@127.0.0.1:1/1", transport=Journal, integrations=[integration])
        began = app.now() - datetime.timedelta(minutes=11)
        entry = {"task": "t", "schedule": crontab("*/5"), "options": {"headers": {"a": 1}}}
        app.conf.beat_schedule = {"report": {**entry, "last_run_at": began, "missed": "all"}}
    """
    project.write(source, broker_url=redis_url)
    watcher = watch(redis_url)
    project.beat()

    messages = watcher.wait(2)[:2]

    check_ins = project.wait_for_journal("check-in", 2)[:2]
    assert [message.headers["sentry-monitor-check-in-id"] for message in messages] == [
        one["check_in_id"] for one in check_ins
    ]
    assert check_ins[0]["check_in_id"] != check_ins[1]["check_in_id"]
    assert (check_ins[0]["monitor_slug"], check_ins[0]["monitor_config"]["schedule"]["value"]) == (
        "report",
        "*/5 * * * *",
    )
    assert messages[1].due_at - messages[0].due_at == 300


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('app.conf.wheel_ulr = "x"', "wheel_ulr is not a setting of celery_wheel. Did you mean 'wheel_url'?"),
        ('app.conf.wheel_url = "oracle://u:hunter2@h/d"', "wheel_url begins with oracle"),
        (
            'app.conf.beat_schedule = {"a": {"task": "t", "schedule": 1, "arg": [1]}}',
            "Schedule 'a': there is no keyword 'arg'. Did you mean 'args'?",
        ),
    ],
)
def test_a_wrong_setting_or_entry_stops_the_start_with_one_message(project, source, message):
    project.write(source, broker_url="memory://")

    done = project.run("beat", "--scheduler=wheel", check=False)

    assert done.returncode == 1
    assert done.stderr.count(message) == 1
    assert "Traceback" not in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


def test_celery_shows_no_password_from_our_settings(project):
    options = {"connect_args": {"password": "hunter2"}}
    project.write(
        broker_url="memory://", wheel_url="mysql://u:hunter2@127.0.0.1:1/d", wheel_engine_options=options
    )

    report = project.run("report").stdout

    assert "wheel_url" in report
    assert "hunter2" not in report
