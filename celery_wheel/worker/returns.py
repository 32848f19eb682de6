"""Brings a task's return value back from the pool, which by itself brings only its `repr`."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from celery import current_task, signals
from kombu.utils import json

from celery_wheel.core.definition import LARGEST_CALL_BYTES

_values: ContextVar[list[object]] = ContextVar("values")


class Returned(NamedTuple):
    shown: str
    json: str | None
    """None if the value is not JSON, or is over the limit of a call's size."""


def trace_and_return(trace: Callable[..., Any], *args: Any) -> Any:
    """Runs in the pool, in place of Celery's `trace`."""
    signals.task_success.connect(_keep, weak=False)
    values: list[object] = []
    token = _values.set(values)
    try:
        failed, shown, runtime_s = trace(*args)
    finally:
        _values.reset(token)
    if failed or not values:
        return failed, shown, runtime_s
    text = None
    with suppress(TypeError, ValueError, RecursionError):
        text = json.dumps(values[-1])
    return failed, Returned(shown, text if text and len(text) <= LARGEST_CALL_BYTES else None), runtime_s


def _keep(result: object, **_: object) -> None:
    if not current_task.request.is_eager and (values := _values.get(None)) is not None:
        values.append(result)
