"""Tasks that use the options of Celery's task guide. A project's `proj` module imports this one.

Each start, handler call and signal goes to the project's journal, under the task's id.
"""

import os
import time
from pathlib import Path

from celery import Task, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.request import Request
from celery_batches import Batches
from celery_once import QueueOnce
from proj import app, record
from pydantic import BaseModel

# Over the default `wheel_delay_threshold`.
COUNTDOWN_S = 6

_REQUEST_FIELDS = (
    "args",
    "kwargs",
    "retries",
    "root_id",
    "parent_id",
    "group_index",
    "shadow",
    "timelimit",
    "stamps",
    "ignore_result",
    "correlation_id",
    "replaced_task_nesting",
)
_SIGNALS = (
    "received",
    "prerun",
    "postrun",
    "success",
    "failure",
    "retry",
    "revoked",
    "rejected",
    "unknown",
    "internal_error",
)


class Recorded(Task):
    def wait_for_the_last_retry(self):
        """Celery sends a retry before it stores RETRY, which could otherwise replace the next attempt's result."""
        request = self.request
        while request.retries and not Path(f"{request.id}.{request.retries - 1}.retried").exists():
            time.sleep(0.02)

    def before_start(self, task_id, args, kwargs):
        request = self.request
        fields = {name: getattr(request, name, None) for name in _REQUEST_FIELDS}
        fields |= {
            "eta": bool(request.eta),
            "expires": bool(request.expires),
            "headers": request.headers or {},
        }
        delivery = request.delivery_info
        fields |= {name: delivery.get(name) for name in ("routing_key", "priority")}
        record("start", redelivered=bool(delivery.get("redelivered")), **fields)

    def on_success(self, *_):
        record("handler", name="on_success")

    def on_retry(self, error, id, *_):
        record("handler", name="on_retry", task_id=id)
        Path(f"{id}.{self.request.retries}.retried").touch()

    def on_failure(self, error, id, *_):
        record("handler", name="on_failure", task_id=id, error=type(error).__name__)


def task(function=None, **options):
    def define(function):
        return app.task(**{"name": function.__name__, "bind": True, "base": Recorded, **options})(function)

    return define(function) if function else define


def _record_signal(signal, sender=None, task_id=None, id=None, request=None, **arguments):
    details = {name: arguments[name] for name in ("state", "terminated", "expired") if name in arguments}
    if error := arguments.get("exception"):
        details["error"] = type(error).__name__
    id = task_id or id or (request or sender.request).id
    record("signal", name=signal.name, task_id=id, **details)


for _name in _SIGNALS:
    getattr(signals, f"task_{_name}").connect(_record_signal)


def _is_first_start(id):
    marker = Path(f"{id}.started")
    is_first = not marker.exists()
    marker.touch()
    return is_first


def echo(self, *args, **kwargs):
    return [*args, *kwargs.values()]


def fail(self, *_):
    self.wait_for_the_last_retry()
    raise ValueError("no good")


def hold(self):
    """Runs until the scenario makes a file named for the task's id."""
    record("holding")
    while not Path(f"{self.request.id}.released").exists():
        time.sleep(0.05)


class MarkingRequest(Request):
    def on_accepted(self, *args):
        super().on_accepted(*args)
        Path(f"{self.id}.accepted").touch()


def crash_once(self):
    """Waits to be accepted first. If two processes die together, plain Celery may take one task for unstarted."""
    if _is_first_start(self.request.id):
        while not Path(f"{self.request.id}.accepted").exists():
            time.sleep(0.02)
        os._exit(1)


def reject(self, requeue):
    if _is_first_start(self.request.id):
        raise Reject("not now", requeue=requeue)


def retry(self, countdown, times, **options):
    self.wait_for_the_last_retry()
    if self.request.retries < times:
        raise self.retry(countdown=countdown, **options)
    return self.request.retries


for _function in (echo, fail, hold, reject, retry):
    task(_function)
    task(_function, name=f"{_function.__name__}_late", acks_late=True)

task(echo, name="echo_ignored", ignore_result=True)
task(echo, name="echo_started", track_started=True)
task(echo, name="echo_silent", send_events=False)
task(echo, name="echo_limited", rate_limit="2/s")
task(echo, name="echo_pickled", serializer="pickle", compression="gzip")
task(fail, name="fail_expectedly", throws=(ValueError,))
task(fail, name="fail_ignored", ignore_result=True, store_errors_even_if_ignored=True)
task(fail, name="fail_unacknowledged", acks_late=True, acks_on_failure_or_timeout=False)
task(
    fail,
    name="fail_autoretried",
    autoretry_for=(ValueError,),
    max_retries=2,
    retry_backoff=1,
    retry_jitter=False,
)
for _name, _options in {
    "crash_once": {},
    "crash_once_late": {"acks_late": True},
    "crash_once_requeued": {"acks_late": True, "reject_on_worker_lost": True},
    "crash_once_retried": {"retry_on_worker_lost": True, "default_retry_delay": 1},
}.items():
    task(crash_once, name=_name, Request=MarkingRequest, **_options)


@task
def ignore(self):
    self.update_state(state="PROGRESS", meta={"done": 1})
    raise Ignore


@task
def unserializable(self):
    return object()


@task
def tidy_up_in_time(self):
    try:
        hold(self)
    except SoftTimeLimitExceeded:
        return "tidied"


@task
def retry_without_raising(self):
    if not self.request.retries:
        self.retry(countdown=0, throw=False)
        raise Ignore


@task
def replace(self, **options):
    return self.replace(app.signature("echo", ["replaced"], **options))


@task
def send_child(self, **options):
    """The child inherits its parent's headers, as it does under many tracing and tenancy packages."""
    child = app.signature("echo", ["child"], task_id=f"{self.request.id}.child")
    child.apply_async(headers=self.request.headers, **options)


class Point(BaseModel):
    x: int


@task(pydantic=True, bind=False)
def move(point: Point) -> Point:
    return Point(x=point.x + 1)


class OwnRequest(Request):
    def on_accepted(self, *args):
        super().on_accepted(*args)
        record("handler", name="Request.on_accepted", task_id=self.id)

    def on_failure(self, *args, **options):
        super().on_failure(*args, **options)
        record("handler", name="Request.on_failure", task_id=self.id)


task(fail, name="fail_with_own_request", Request=OwnRequest)


@task(base=type("RecordedOnce", (QueueOnce, Recorded), {}), bind=False)
def only_once(key):
    return key


@app.task(name="batched", base=Batches, flush_every=1, flush_interval=1)
def batched(requests):
    for request in requests:
        record("start", task_id=request.id, args=request.args)
        app.backend.mark_as_done(request.id, request.args, request=request)
