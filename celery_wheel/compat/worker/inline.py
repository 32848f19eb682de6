"""Runs a task's message on the calling thread, through the `Request` that a worker would make of it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from celery.app.trace import trace_task_ret
from celery.concurrency.base import apply_target
from celery.worker.strategy import proto1_to_proto2

from celery_wheel.compat.worker.requests import observed_class


def request_of(message: Any, task: Any, on_requeued: Callable[[], object]) -> Any:
    """Make the request for kombu's message. It never expires, since Celery would judge that by the real clock."""

    def reject(logger: object, errors: object, requeue: bool) -> None:
        if requeue:
            on_requeued()

    options = {}
    if "task" not in message.headers:
        converted = proto1_to_proto2(message, message.payload)
        options = dict(zip(("body", "headers", "decoded", "utc"), converted, strict=True))
    request = observed_class(task)(message, app=task.app, task=task, on_reject=reject, **options)
    request.expires = None
    return request


def execute(request: Any, tracer: Callable[..., Any] | None) -> None:
    """Run a request, with Celery's own tracer unless another is given."""

    def apply_async(_: object, args: Any, accept_callback: Any, callback: Any, **__: object) -> None:
        apply_target(tracer or trace_task_ret, args, callback=callback, accept_callback=accept_callback)

    # A task keeps the tracer that was first built for it, with the settings and receivers of that moment.
    request.task.__trace__ = None
    try:
        request.execute_using_pool(SimpleNamespace(apply_async=apply_async))
    finally:
        request.task.__trace__ = None
