"""Brings a step's return value back from the pool, so that it can be stored with the step's end."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kombu.utils import json

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.text import clip
from celery_wheel.compat.worker.pool import before_replacing, trace_with_value
from celery_wheel.runs.rules.states import RESULT_HEADER
from celery_wheel.workflows.rules.graphs import LARGEST_RESULT_BYTES


class StepResult(NamedTuple):
    """A step's return value: as Celery shows it, and as JSON unless there is a `problem` with that."""

    shown: str
    json: str | None
    problem: str | None = None


def use_of_result(request: Mapping[str, Any]) -> str | None:
    """Return "needed" or "kept" for a step. Under protocol 1 the custom headers are a field of their own."""
    use: str | None = request.get(RESULT_HEADER) or (request.get("headers") or {}).get(RESULT_HEADER)
    return use


def tracer_for(request: Mapping[str, Any]) -> Callable[..., Any] | None:
    return _trace_step if use_of_result(request) else None


def _trace_step(*arguments: Any) -> tuple[int, Any, float | None]:
    """Run a step, in the pool. A receiver of `task_success` would slow every other task too."""
    before_replacing(_refuse_a_step)
    return trace_with_value(_result_of, *arguments)


def _result_of(shown: str, value: object) -> StepResult:
    try:
        text = json.dumps(value)
    except Exception as error:  # An object's own `__json__` may raise anything.
        return StepResult(shown, None, clip(f"Its result cannot be stored as JSON: {error}."))
    if len(text) > LARGEST_RESULT_BYTES:
        problem = f"Its result takes {len(text):,} bytes, and the limit is {LARGEST_RESULT_BYTES:,}."
        return StepResult(shown, None, f"{problem} Store the data elsewhere, and return an id.")
    return StepResult(shown, text)


def _refuse_a_step(task: Any) -> None:
    if use_of_result(vars(task.request)):
        raise InvalidError(
            "A step cannot replace itself, since its workflow would not wait for the replacement. "
            "Make that a step of its own."
        )
