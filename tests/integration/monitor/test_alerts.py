"""`wheel_alerts`, against a server on loopback."""

import json
import logging
from contextlib import closing, nullcontext

import pytest

from celery_wheel import ConfigError
from celery_wheel.cluster.moving.move import StoreMove
from celery_wheel.monitor.alerts.poster import AlertPoster
from celery_wheel.monitor.rules.digest import MOST_GROUPS, Digest
from celery_wheel.runs.rules.incidents import condensed, of_missed
from celery_wheel.runs.sql import keys
from celery_wheel.settings import read_settings
from celery_wheel.workflows.sql import lifecycle
from tests.support.recording import make_app
from tests.support.servers.http_service import reply, serving

TOKEN, PATH = "token-that-is-secret", "/hooks/path-that-is-secret"


@pytest.fixture
def service(closing):
    return closing(serving())


@pytest.fixture
def alerting(stage, service, monkeypatch):
    monkeypatch.setenv("CHAT_TOKEN", TOKEN)
    chat = {"base_url": service.url, "auth": {"type": "bearer", "token": {"env": "CHAT_TOKEN"}}}
    settings = {"wheel_connections": {"chat": chat}, "wheel_alerts": {"connection": "chat", "path": PATH}}
    return lambda url: stage(url, **settings)


def post(wheel, is_caretaker=True):
    """Let a new node do all that is due."""
    poster = AlertPoster(wheel.database, wheel.context.settings, "shop", lambda: is_caretaker)
    while not poster.step():
        pass


def bodies(service):
    return [json.loads(request.body) for request in service.requests]


def test_each_kind_is_posted_once_and_without_arguments(alerting, database_url, service):
    wheel = alerting(database_url)
    wheel.schedules.put("nightly", "echo", "1d", args=["hidden"])
    failed = wheel.work(wheel.schedules.trigger("nightly"), "failed", "ValueError: 'hidden' is wrong")
    wheel.work(wheel.delay(wheel.echo.s("hidden"), key="hidden"), "lost")
    wheel.work(wheel.delay(wheel.echo), "missed")
    wheel.work(wheel.delay(wheel.echo))
    wheel.work(wheel.delay(wheel.echo, retries=1), "failed")
    wheel.delay(wheel.echo, start_within=1)
    wheel.wait(2)
    wheel.survey()

    post(wheel, is_caretaker=False)
    assert not service.requests
    post(wheel)
    wheel.wait("1h")
    post(wheel)

    (request,), (body,) = service.requests, bodies(service)
    assert (request.method, request.path, request.headers["authorization"]) == (
        "POST",
        PATH,
        f"Bearer {TOKEN}",
    )
    assert body["counts"] == {"failed": 1, "lost": 1, "missed": 1, "overdue": 1}
    example = {"run": failed.id, "schedule": "nightly", "due_at": failed.due_at.isoformat()}
    assert {
        "kind": "failed",
        "task": "echo",
        "cause": "ValueError",
        "count": 1,
        "examples": [example],
    } in body["groups"]
    assert "Failed: 1 run of echo (ValueError), in nightly" in body["text"]
    assert "Overdue: 1 run of echo (start_within)" in body["text"]
    assert b"hidden" not in request.body


def test_a_storm_makes_two_messages(alerting, sqlite_url, service):
    wheel = alerting(sqlite_url)
    for count in (1, 2100, 10, 10):
        wheel.fail_many(count)
        post(wheel)
        wheel.wait(15)
    post(wheel)
    assert [body["counts"] for body in bodies(service)] == [{"failed": 1}, {"failed": 2120}]
    assert len(service.requests[1].body) < 1000


def test_a_refused_message_is_repeated_as_it_was_and_no_secret_is_shown(
    alerting, sqlite_url, service, caplog
):
    caplog.set_level(logging.DEBUG)
    wheel = alerting(sqlite_url)
    echoed = f"Cannot POST {PATH} with {TOKEN}".encode()
    service.answer(reply(429, retry_after=600), b"", reply(404, echoed), reply())
    wheel.fail_many(1)
    post(wheel)
    wheel.fail_many(2)
    wheel.wait(599)
    post(wheel)
    assert len(service.requests) == 1
    for _ in range(2):
        wheel.wait(10)
        post(wheel)
    assert (
        wheel.concern("alerts_not_posted")
        == "Alerts cannot be posted. Connection 'chat': the answer was 404."
    )
    for _ in range(2):
        wheel.wait(60)
        post(wheel)

    first, *repeats, last = bodies(service)
    assert (repeats, last["counts"]) == ([first] * 3, {"failed": 2})
    assert service.sent("idempotency-key") == [first["id"]] * 4 + [last["id"]]
    assert wheel.concern("alerts_not_posted") is None
    assert "could not be posted" in caplog.text
    assert "that-is-secret" not in caplog.text


def test_messages_that_are_still_to_be_posted_move_with_the_data(alerting, database_url, service, tmp_path):
    old = alerting([f"sqlite:///{tmp_path}/{name}.sqlite3" for name in "ab"])
    service.answer(reply(500), reply(500), reply())
    old.delay_many({"signature": old.echo.s(), "key": str(number)} for number in range(8))
    for database in old.context.store.databases:
        old.database, database.lease_s = database, 0.05
        old.in_store(lifecycle.end_runs, [run.id for run in old.runs.list()], "failed", old.clock.at_us)
        post(old)
    refused = bodies(service)
    arguments = [database_url], old.context.settings, lambda *_: nullcontext(id), keys.index_holders
    with closing(StoreMove(old.context.store, *arguments)) as move:
        move.run()

    new = alerting(database_url)
    for _ in range(3):
        new.wait("1h")
        post(new)

    assert [len(refused), sum(body["counts"]["failed"] for body in refused)] == [2, 8]
    assert bodies(service) == refused * 2


def test_a_node_that_stalls_in_a_try_is_relieved_and_then_changes_nothing(alerting, database_url, service):
    wheel = alerting(database_url)

    def stall(_):
        post(wheel)
        tries_meanwhile.append(len(service.requests))
        wheel.wait(36)
        post(wheel)
        return reply(500)

    tries_meanwhile = []
    service.answer(stall, reply())
    wheel.fail_many(1)
    post(wheel)
    wheel.wait("1h")
    post(wheel)
    first, second = bodies(service)
    assert (tries_meanwhile, second, wheel.concern("alerts_not_posted")) == ([1], first, None)


def test_a_message_is_dropped_after_a_day_and_logged(alerting, sqlite_url, service, monkeypatch, caplog):
    wheel = alerting(sqlite_url)
    monkeypatch.delenv("CHAT_TOKEN")
    wheel.fail_many(1)
    post(wheel)
    assert "CHAT_TOKEN is missing" in wheel.concern("alerts_not_posted")
    wheel.wait("25h")
    post(wheel)
    assert "is dropped. Runs of shop: 1 failed." in caplog.text
    monkeypatch.setenv("CHAT_TOKEN", TOKEN)
    wheel.fail_many(2)
    post(wheel)
    assert [body["counts"] for body in bodies(service)] == [{"failed": 2}]


def test_a_message_is_bounded_counts_everything_and_keeps_names_as_text():
    missed = condensed([of_missed(f"<!channel>{n}", f"task{n % 50}", 0, 2, 0) for n in range(1000)])
    body = Digest().with_incidents(missed).to_body("id", 0, None, "default")
    assert (len(missed), body["counts"], len(body["groups"])) == (70, {"missed": 2000}, MOST_GROUPS)
    assert "in &lt;!channel&gt;0" in body["text"]
    assert body["text"].endswith("And 1,680 more.")


@pytest.mark.parametrize(
    ("alerts", "advice"),
    [
        ({"connection": "caht"}, "Did you mean 'chat'"),
        ({"path": PATH}, "wheel_alerts.connection: this is required"),
        ({"connection": "chat", "path": f"http://127.0.0.1:1{PATH}"}, "leaves the connection's base URL"),
        ({"connection": "chat", "every": 0}, "wheel_alerts.every"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(alerts, advice):
    app = make_app(wheel_connections={"chat": {"base_url": "http://127.0.0.1:2"}}, wheel_alerts=alerts)
    with pytest.raises(ConfigError, match=advice) as refusal:
        read_settings(app)
    assert PATH not in str(refusal.value)
