"""Runs some scenarios on a timeline under a real tracer that keeps everything in memory, and prints what it saw.

Tracers patch Celery for good, so this is a process of its own.
"""

import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from celery import Celery, current_task, group
from celery.schedules import crontab
from click.testing import CliRunner

from celery_wheel import Wheel, cron, every
from celery_wheel.cli import wheel as wheel_command
from celery_wheel.testing import Timeline

check_ins, seen = [], []

if sys.argv[1] == "sentry":
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration

    class Memory(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            check_ins.extend(item.payload.json for item in envelope.items if item.type == "check_in")

    sentry_sdk.init(
        "http://key@127.0.0.1:1/1",
        transport=Memory,
        traces_sample_rate=1.0,
        default_integrations=False,
        integrations=[CeleryIntegration(monitor_beat_tasks=True, exclude_beat_tasks=["excluded.*"])],
    )

    def trace_id():
        return sentry_sdk.get_traceparent()[:32]

    @contextmanager
    def request():
        with sentry_sdk.isolation_scope():
            sentry_sdk.new_trace()
            with sentry_sdk.start_span(name="request"):
                yield trace_id()

else:
    from opentelemetry import trace
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())
    CeleryInstrumentor().instrument()

    def trace_id():
        return f"{trace.get_current_span().get_span_context().trace_id:032x}"

    @contextmanager
    def request():
        with trace.get_tracer("test").start_as_current_span("request"):
            yield trace_id()


app = Celery("shop", broker="memory://")
app.conf.update(result_expires=None, timezone="Europe/Paris")
wheel = Wheel(app)


@app.task(name="note")
def note(*_, label, failures=0, retries=0):
    seen.append((label, trace_id()))
    if current_task.request.retries < retries:
        raise current_task.retry(countdown=600)
    if sum(one == label for one, _ in seen) <= failures:
        raise ValueError("no good")
    return [1, 2]


def step(label, needs=(), failures=0, **keywords):
    return {
        "task": "note",
        "kwargs": {"label": label, "failures": failures},
        "needs": list(needs),
        **keywords,
    }


def traces(timeline):
    wheel.workflows.put("inner", {"only": step("flow inner")})
    steps = {
        "first": step("flow first", failures=1, retries=1),
        "each": step("flow each", map="first"),
        "approval": {"wait_for": "approved", "needs": ["each"]},
        "child": {"workflow": "inner", "needs": ["approval"]},
        "signalled": step("flow signalled", ["approval"]),
        "broken": step("flow broken", ["child"], failures=9),
        "tidy": step("flow tidy", ["broken"], when="failed"),
    }
    wheel.workflows.put("flow", steps)
    wheel.workflows.put("pair", {"a": step("pair"), "b": step("pair", ["a"])})
    wheel.schedules.put("tick", "note", "1m", kwargs={"label": "tick"}, max_runs=2)
    wheel.schedules.put("pairs", schedule="10m", workflow="pair", max_runs=2)
    timeline.advance("1m", run=True)
    ids = {}
    with request() as ids["flow"]:
        flow = wheel.workflows.start("flow")
    with request() as ids["chain"]:
        wheel.delay(note.s(label="chain") | note.s(label="chain"), after="1m")
    with request() as ids["group"]:
        wheel.delay(group(note.s(label="group"), note.s(label="group")), after="1m")
    with request() as ids["delay"]:
        delay = wheel.delay(note.s(label="delay", retries=1, failures=2), after="1m", retries=1)
    timeline.advance("5m", run=True)
    with request():
        wheel.workflows.signal(flow.id, "approved")
    timeline.advance("1h", run=True)
    runs = {"delay": [delay], "pair": wheel.runs.list(schedule="pairs", oldest_first=True)}
    attempts = {
        name: [one.trace_id for run in its for one in wheel.runs.attempts(run.id)]
        for name, its in runs.items()
    }
    return {"requests": ids, "seen": list(seen), "attempts": attempts}


def crons(timeline):
    check_ins.clear()
    wheel.workflows.put("good", {"a": step("good"), "b": step("good", ["a"], wait="1m")})
    wheel.workflows.put("bad", {"a": step("bad", failures=9)})
    nine, put = cron("0 9 * * *"), wheel.schedules.put
    put("retried", "note", nine, kwargs={"label": "retried", "failures": 1}, retries=1)
    put("saturday", "note", cron("0 9 * * sat#1", tz="Europe/London"), kwargs={"label": "saturday"})
    put("good", schedule=nine, workflow="good")
    put("bad", schedule=nine, workflow="bad", retries=1)
    put("excluded-flow", schedule=nine, workflow="good")
    put("workdays", schedule=nine, workflow="good", exclude=["holidays:FR"])
    wheel.workflows.put("mended", {"a": step("mended", failures=1)})
    put("resumed", schedule=nine, workflow="mended")
    wheel.workflows.put("endless", {"a": {"wait_for": "nothing"}})
    put("replaced", schedule=cron("0 9,10 * * *"), workflow="endless", overlap="replace")
    timeline.advance("12h", run=True)
    wheel.workflows.resume(resumed := wheel.workflows.list_runs("mended")[0].id)
    timeline.advance("1m", run=True)
    attempts = [(one.number, one.state) for one in wheel.runs.attempts(resumed)]
    for name in ("quick", "excluded-quick"):
        put(name, "note", every("90s"), kwargs={"label": name})
    put("both-days", "note", crontab(0, 9, "fri", 13), kwargs={"label": "both"})
    checked = CliRunner().invoke(wheel_command, ["check"], obj=SimpleNamespace(app=app))
    return {"check_ins": check_ins, "check": checked.output, "attempts of the resumed": attempts}


found = {}
for scenario in (traces, crons) if sys.argv[1] == "sentry" else (traces,):
    with Timeline(app, "2031-01-04 00:00") as running:
        found |= scenario(running)
print(json.dumps(found))
