"""Brings a task's return value back from the pool, which by itself brings only its `repr`."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from celery import current_task, signals
from kombu.utils import json

from celery_wheel.core.graphs import LARGEST_RESULT_BYTES
from celery_wheel.core.runs import RESULT_HEADER
from celery_wheel.core.text import clip

_values: ContextVar[list[object]] = ContextVar("values")


class Returned(NamedTuple):
    shown: str
    json: str | None
    # Why it cannot be stored.
    problem: str | None = None


def use_of_result(request: Mapping[str, Any]) -> str | None:
    """Under protocol 1 the custom headers are a field of their own."""
    use: str | None = request.get(RESULT_HEADER) or (request.get("headers") or {}).get(RESULT_HEADER)
    return use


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
    return failed, _returned(shown, values[-1]), runtime_s


def _returned(shown: str, value: object) -> Returned:
    try:
        text = json.dumps(value)
    except Exception as error:  # An object's own `__json__` may raise anything.
        return Returned(shown, None, clip(f"Its result cannot be stored as JSON: {error}."))
    if len(text) > LARGEST_RESULT_BYTES:
        problem = f"Its result takes {len(text):,} bytes, and the limit is {LARGEST_RESULT_BYTES:,}."
        return Returned(shown, None, f"{problem} Store the data elsewhere, and return an id.")
    return Returned(shown, text)


def _keep(result: object, **_: object) -> None:
    if not current_task.request.is_eager and (values := _values.get(None)) is not None:
        values.append(result)
