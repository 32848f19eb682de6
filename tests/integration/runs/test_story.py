"""A run's arguments and attempts, through the API and the command line."""

import json
import pickle
import re
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
from celery import Celery
from click.testing import CliRunner
from sqlalchemy import Engine, event

from celery_wheel import NotFoundError, Wheel
from celery_wheel.base.secrets import hide_in_text
from celery_wheel.cli import wheel as wheel_command
from celery_wheel.signals import run_failed
from celery_wheel.testing import Timeline


@pytest.fixture
def wheel():
    app, calls = Celery("shop", set_as_current=False), []
    app.conf.result_expires = None

    @app.task(name="echo", shared=False)
    def echo(*args, **kwargs):
        return args

    @app.task(name="login", shared=False)
    def login(user, password):
        pass

    @app.task(name="use", shared=False)
    def use(order, first):
        pass

    @app.task(name="flaky", shared=False)
    def flaky(failures, text="no good"):
        calls.append(None)
        if len(calls) <= failures:
            raise ValueError(f"{text} {len(calls)}")

    @app.task(name="retry", bind=True, shared=False)
    def retry(self, countdown):
        if not self.request.retries:
            try:
                raise KeyError("absent")
            except KeyError as error:
                raise self.retry(exc=error, countdown=countdown) from error

    return Wheel(app)


@pytest.fixture(autouse=True)
def timeline(wheel, closing):
    return closing(Timeline(wheel.app, "2031-01-10 12:00"))


@pytest.fixture
def command(wheel):
    def run(*arguments):
        obj = SimpleNamespace(app=wheel.app)
        return CliRunner().invoke(wheel_command, arguments, obj=obj, catch_exceptions=False).output

    return run


def delay(wheel, task, *args, kwargs=None, options=None, **keywords):
    return wheel.delay(wheel.app.signature(task, args, kwargs, options), **keywords)


def outline(wheel, run):
    return [(one.number, one.state, one.error) for one in wheel.runs.attempts(run.id)]


def test_each_attempt_keeps_its_worker_times_error_and_traceback(wheel, timeline, command):
    timeline.takes("flaky", "5s")
    run = delay(wheel, "flaky", 2, retries=1, backoff="1m")
    assert wheel.runs.attempts(run.id) == []
    timeline.advance("67s", run=True)
    assert outline(wheel, run) == [(0, "failed", "ValueError: no good 1"), (1, "running", None)]
    timeline.advance("53s", run=True)
    wheel.runs.replay(run.id)
    timeline.advance("1m", run=True)

    attempts = wheel.runs.attempts(run.id)
    assert outline(wheel, run)[1:] == [(1, "failed", "ValueError: no good 2"), (2, "succeeded", None)]
    assert [f"{one.started_at:%M:%S}-{one.finished_at:%M:%S}" for one in attempts] == [
        "00:00-00:05",
        "01:05-01:10",
        "02:00-02:05",
    ]
    assert {one.worker for one in attempts} == {wheel.runs.get(run.id).worker}
    assert ["in flaky" in (one.traceback or "") for one in attempts] == [True, True, False]
    assert wheel.runs.get(run.id).attempt == attempts[-1].number

    told = json.loads(command("runs", "show", run.id, "--json"))
    assert (told["args"], told["attempts"]) == ([2], [one.to_json() for one in attempts])
    assert command("runs", "show", run.id).count("raise ValueError") == 2


@pytest.mark.parametrize("countdown", [1, 3600], ids=["through the broker", "stored before its report"])
def test_a_tasks_own_retry_keeps_what_caused_it(wheel, timeline, countdown):
    run = delay(wheel, "retry", countdown)
    timeline.advance("2h", run=True)
    first, second = wheel.runs.attempts(run.id)
    assert (first.state, second.state, second.error) == ("retried", "succeeded", None)
    assert first.started_at == first.finished_at == run.due_at
    assert "KeyError" in first.error
    assert 'raise KeyError("absent")' in first.traceback


def test_an_attempt_that_never_began_is_told_after_a_replay(wheel, timeline):
    run = delay(wheel, "echo", after="1h")
    wheel.cancel(run.id)
    wheel.runs.replay(run.id)
    timeline.advance("1s", run=True)
    assert [(one.state, one.worker is None) for one in wheel.runs.attempts(run.id)] == [
        ("cancelled", True),
        ("succeeded", False),
    ]


def test_the_first_and_the_latest_attempts_are_kept_and_shortened(wheel, timeline):
    run = delay(wheel, "flaky", 99, "x\0" * 50_000, retries=24, backoff=1)
    timeline.advance("1d", run=True)
    attempts = wheel.runs.attempts(run.id)
    assert [one.number for one in attempts] == [0, *range(6, 25)]
    assert {(len(one.error), len(one.traceback)) for one in attempts} == {(2000, 8000)}
    assert "in flaky" in attempts[0].traceback


def test_a_first_success_takes_no_write_but_those_of_its_states(wheel, timeline):
    run, statements = delay(wheel, "echo", options={"headers": {"traceparent": f"00-{'a' * 32}-1-01"}}), []

    def note(connection, cursor, statement, *_):
        if statement.startswith(("UPDATE celery_wheel_runs", "INSERT INTO celery_wheel_runs")):
            statements.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    timeline.advance("1s", run=True)
    event.remove(Engine, "before_cursor_execute", note)
    states = [re.search("state='(.+?)'", one)[1] for one in statements]
    assert states == ["sending", "sent", "running", "succeeded"]
    assert [(one.state, one.trace_id) for one in wheel.runs.attempts(run.id)] == [("succeeded", "a" * 32)]


def test_arguments_are_read_for_each_kind_of_run(wheel, timeline, command):
    at = datetime(2031, 1, 1, tzinfo=timezone.utc)
    delayed = delay(wheel, "echo", 7, kwargs={"at": at}, options={"compression": "zlib"})
    wheel.schedules.put("report", "echo", "1m", args=[1], kwargs={"to": "ann"})
    steps = {"first": {"task": "echo", "args": [4]}, "last": {"task": "use", "needs": "first"}}
    wheel.workflows.put("flow", steps)
    flow = wheel.workflows.start("flow", {"order": 9})
    timeline.advance("1m", run=True)
    wheel.schedules.put("report", "echo", "1m", args=[2])

    (fired,), (step,) = wheel.runs.list(schedule="report"), wheel.workflows.step_runs(flow.id, "last")
    assert [(run.args, run.kwargs) for run in (delayed, fired, step)] == [
        ([7], {"at": at}),
        ([1], {"to": "ann"}),
        ([], {"order": 9, "first": [4]}),
    ]
    assert pickle.loads(pickle.dumps(fired)) == fired
    assert json.loads(command("workflows", "result", flow.id, "first", "--json")) == {"result": [4]}


def test_a_receiver_reads_the_arguments_of_a_failed_run(wheel, timeline):
    seen = []

    def receive(run, **_):
        seen.append(run.args)

    run_failed.connect(receive)
    delay(wheel, "flaky", 1)
    timeline.advance("1s", run=True)
    run_failed.disconnect(receive)
    assert seen == [[1]]


def test_a_serializer_that_the_app_does_not_accept_is_not_decoded(wheel, command):
    run = delay(wheel, "echo", 7, options={"serializer": "pickle"})
    assert run.args is None
    assert json.loads(command("runs", "show", run.id, "--json"))["args"] == "(7,)"


def test_people_are_shown_no_secret_and_nothing_long(wheel, timeline, command):
    def shown(run):
        told = json.loads(command("runs", "show", run.id, "--json"))
        assert "hunter2" not in json.dumps(told) + command("runs", "show", run.id)
        return told["args"], told["kwargs"]

    hidden = {"argsrepr": "(card)", "kwargsrepr": "{pin}"}
    run = delay(wheel, "echo", "hunter2", kwargs={"pin": "hunter2"}, options=hidden)
    assert (shown(run), run.args) == (("(card)", "{pin}"), ["hunter2"])
    wheel.schedules.put("pay", "echo", "1h", args=["hunter2"], options={"argsrepr": "(card)"})
    assert shown(wheel.schedules.trigger("pay")) == ("(card)", {})
    assert shown(delay(wheel, "login", "ann", "hunter2")) == (["ann", "[redacted]"], {})
    nested = {"headers": {"Authorization": "hunter2"}, "max_tokens": 5}
    assert shown(delay(wheel, "echo", kwargs=nested))[1] == nested | {
        "headers": {"Authorization": "[redacted]"}
    }
    wheel.schedules.put("long", "echo", "1h", args=["x" * 100_000])
    assert len(shown(wheel.schedules.trigger("long"))[0]) == 2000

    failing = delay(wheel, "flaky", 1, "redis://:hunter2@cache/0")
    timeline.advance("1s", run=True)
    assert shown(failing)[0] == [1, "redis://:[redacted]@cache/0"]
    assert outline(wheel, failing) == [(0, "failed", "ValueError: redis://:[redacted]@cache/0 1")]


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("mysql://ann:p@ss:word@db/shop", "mysql://ann:[redacted]@db/shop"),
        ("GET /v1?api_key=abc&page=2", "GET /v1?api_key=[redacted]&page=2"),
        ("{'client_secret': 'a\\'b', 'id': 1}", "{'client_secret': '[redacted]', 'id': 1}"),
        ('connect(password="abc...', "connect(password='[redacted]'"),
        ("Authorization: Basic YWJj\nnext", "Authorization: [redacted]\nnext"),
        ("InvalidToken: expired at http://host:80/a@b, max_tokens=5", None),
    ],
)
def test_secrets_are_hidden_in_text(text, hidden):
    assert hide_in_text(text) == hide_in_text(hidden or text) == (hidden or text)


def test_attempts_and_arguments_are_erased_with_their_group(wheel, timeline):
    run = delay(wheel, "flaky", 1, retries=1, group="tenant:7")
    timeline.advance("1m", run=True)
    wheel.groups.delete("tenant:7")
    with pytest.raises(NotFoundError):
        wheel.runs.attempts(run.id)
    with pytest.raises(NotFoundError):
        _ = run.args
