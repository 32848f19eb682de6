"""Traces and check-ins, as the real Sentry SDK and OpenTelemetry's instrumentation see them."""

import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import closing as closed
from functools import cache
from pathlib import Path

import pytest
from celery import Celery

from celery_wheel import Wheel
from celery_wheel.broker import tracing
from celery_wheel.broker.tracing import Trace
from celery_wheel.testing import Timeline
from tests.support.recording import make_app

each_tracer = pytest.mark.parametrize("tracer", ["sentry", "opentelemetry"])


@cache
def run_app(tracer):
    command = [sys.executable, Path(__file__).with_name("app.py"), tracer]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def report(tracer):
    done = run_app(tracer)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def traces_of(tracer, prefix):
    return [id for label, id in report(tracer)["seen"] if label.startswith(prefix)]


def check_ins_of(name):
    return [one for one in report("sentry")["check_ins"] if one["monitor_slug"] == name]


def statuses_of(name):
    return [one["status"] for one in check_ins_of(name)]


@each_tracer
@pytest.mark.parametrize(("kind", "count"), [("flow", 8), ("chain", 2), ("group", 2), ("delay", 4)])
def test_every_step_and_attempt_is_in_the_trace_of_its_request(tracer, kind, count):
    assert traces_of(tracer, kind) == [report(tracer)["requests"][kind]] * count


@each_tracer
def test_each_occurrence_has_a_trace_of_its_own_which_its_steps_share(tracer):
    ticks, pairs = traces_of(tracer, "tick"), traces_of(tracer, "pair")
    assert list(Counter(pairs).values()) == [2, 2]
    assert len({*ticks, *pairs, *report(tracer)["requests"].values()}) == 2 + 2 + 4


@each_tracer
def test_attempts_name_their_traces(tracer):
    attempts = report(tracer)["attempts"]
    assert attempts == {"delay": traces_of(tracer, "delay"), "pair": traces_of(tracer, "pair")[::2]}


def test_a_monitor_is_ok_after_a_retry_that_succeeds():
    assert statuses_of("retried") == ["in_progress", "error", "in_progress", "ok"]


def test_a_line_that_celery_cannot_parse_checks_in():
    assert statuses_of("saturday") == ["in_progress", "ok"]
    assert check_ins_of("saturday")[0]["monitor_config"] == {
        "schedule": {"type": "crontab", "value": "0 9 * * sat#1"},
        "timezone": "Europe/London",
    }


def test_a_scheduled_workflow_checks_in_once_for_the_whole_of_it():
    begun, ended = check_ins_of("good")
    assert (begun["status"], ended["status"], ended["duration"]) == ("in_progress", "ok", 60)
    assert (begun["check_in_id"], begun["monitor_config"]["timezone"]) == (
        ended["check_in_id"],
        "Europe/Paris",
    )
    assert statuses_of("bad") == ["in_progress", "in_progress", "error"]
    assert len({one["check_in_id"] for one in check_ins_of("bad")}) == 1
    assert statuses_of("excluded-flow") == statuses_of("workdays") == []


def test_a_replaced_workflow_closes_its_check_in():
    first, closing, second = check_ins_of("replaced")
    assert statuses_of("replaced") == ["in_progress", "error", "in_progress"]
    assert first["check_in_id"] == closing["check_in_id"] != second["check_in_id"]


def test_a_resumed_workflow_is_a_new_attempt_with_a_new_check_in():
    begun, failed, succeeded = (one["check_in_id"] for one in check_ins_of("resumed"))
    assert statuses_of("resumed") == ["in_progress", "error", "ok"]
    assert begun == failed != succeeded
    assert report("sentry")["attempts of the resumed"] == [[0, "failed"], [1, "succeeded"]]


def test_check_names_what_sentry_cannot_express():
    named = re.findall(r"Schedule '(.+?)': Sentry", report("sentry")["check"])
    assert sorted(named) == ["both-days", "quick", "workdays"]


def test_a_process_with_no_tracer_passes_a_stored_trace_on(closing, monkeypatch):
    app = Celery("shop", set_as_current=False)

    @app.task(name="nothing", shared=False)
    def nothing():
        pass

    wheel, timeline = Wheel(app), closing(Timeline(app))
    wheel.workflows.put("flow", {"a": {"task": "nothing"}, "b": {"task": "nothing", "needs": "a"}})
    trace = Trace({"sentry-trace": f"{'a' * 32}-1"}, {"traceparent": f"00-{'b' * 32}-1-01"})
    # Stands for the tracers of the process that starts them.
    monkeypatch.setattr(tracing, "capture", lambda name: trace.to_text())
    wheel.workflows.start("flow")
    wheel.delay(app.signature("nothing") | app.signature("nothing", immutable=True))
    sent = [one.headers for one in timeline.advance("1s", run=True) if one.headers.get("parent_id") is None]
    assert [(one["traceparent"], one["headers"]) for one in sent] == [
        (trace.opentelemetry["traceparent"], trace.sentry)
    ] * 3


def test_a_real_node_and_worker_check_in_for_a_workflow_and_tell_its_story(project, redis_url, database_url):
    source = """
        import sentry_sdk
        from celery.schedules import crontab
        from sentry_sdk.integrations.celery import CeleryIntegration

        from celery_wheel import Wheel

        class Journal(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                for item in envelope.items:
                    if item.type == "check_in":
                        record("check-in", **item.payload.json)

        integration = CeleryIntegration(monitor_beat_tasks=True)
        sentry_sdk.init("http://key@127.0.0.1:1/1", transport=Journal, integrations=[integration])

        @app.task(name="work")
        def work(fails=False):
            record("work", trace_id=sentry_sdk.get_traceparent()[:32], run=current_task.request.id)
            if fails and not os.path.exists("failed"):
                open("failed", "w").close()
                raise ValueError("no good")

        first = {"task": "work", "kwargs": {"fails": True}, "retries": 1, "backoff": 0.1}
        Wheel(app).workflow("flow", {"a": first, "b": {"task": "work", "needs": "a"}})
        began = app.now() - datetime.timedelta(minutes=11)
        entry = {"workflow": "flow", "schedule": crontab("*/5"), "last_run_at": began, "max_runs": 1}
        app.conf.beat_schedule = {"report": entry}
    """
    project.write(source, broker_url=redis_url, wheel_url=database_url)
    project.worker(wait=False)
    project.beat()

    assert [one["status"] for one in project.wait_for_journal("check-in", 2)] == ["in_progress", "ok"]
    worked = project.wait_for_journal("work", 3)
    wheel = Wheel(make_app("memory://", wheel_url=database_url))
    with closed(wheel.context.store):
        failed, succeeded = wheel.runs.attempts(worked[0]["run"])
    assert {one["trace_id"] for one in worked} == {failed.trace_id} == {succeeded.trace_id}
    assert 'raise ValueError("no good")' in failed.traceback
