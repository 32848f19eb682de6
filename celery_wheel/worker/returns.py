"""Brings a step's return value back from the pool. Here we stand in for Celery's `trace_task_ret`.

That brings only the value's `repr`, and a receiver of `task_success` would be called for every other task too.
"""

from collections.abc import Mapping
from functools import cache, wraps
from typing import Any, NamedTuple

from celery import Task, current_app
from celery.app.trace import trace_task
from kombu.serialization import loads, prepare_accept_content
from kombu.utils import json

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.text import clip
from celery_wheel.runs.rules.states import RESULT_HEADER
from celery_wheel.workflows.rules.graphs import LARGEST_RESULT_BYTES


class Returned(NamedTuple):
    shown: str
    json: str | None
    # Why it cannot be stored.
    problem: str | None = None


def use_of_result(request: Mapping[str, Any]) -> str | None:
    """Under protocol 1 the custom headers are a field of their own."""
    use: str | None = request.get(RESULT_HEADER) or (request.get("headers") or {}).get(RESULT_HEADER)
    return use


def trace_step(
    name: str, id: str, request: dict[str, Any], body: Any, content_type: str | None, encoding: str | None
) -> tuple[int, Any, float | None]:
    """Runs in the pool. Returns whether the task failed, its error or `Returned`, and its run time."""
    _refuse_replacing()
    app = current_app._get_current_object()
    if content_type:
        body = loads(body, content_type, encoding, accept=prepare_accept_content(app.conf.accept_content))
    args, kwargs, links = body
    request.update(links or {}, args=args, kwargs=kwargs, is_eager=False)
    value, failure, runtime_s, shown = trace_task(app.tasks[name], id, args, kwargs, request, app=app)
    return (1, value, runtime_s) if failure else (0, _returned(shown, value), runtime_s)


def _returned(shown: str, value: object) -> Returned:
    try:
        text = json.dumps(value)
    except Exception as error:  # An object's own `__json__` may raise anything.
        return Returned(shown, None, clip(f"Its result cannot be stored as JSON: {error}."))
    if len(text) > LARGEST_RESULT_BYTES:
        problem = f"Its result takes {len(text):,} bytes, and the limit is {LARGEST_RESULT_BYTES:,}."
        return Returned(shown, None, f"{problem} Store the data elsewhere, and return an id.")
    return Returned(shown, text)


@cache
def _refuse_replacing() -> None:
    """The step would count as done, and the next would begin before the replacement had run."""
    replace = Task.replace

    @wraps(replace)
    def unless_a_step(task: Any, *args: Any, **options: Any) -> Any:
        if use_of_result(vars(task.request)):
            raise InvalidError(
                "A step cannot replace itself, since its workflow would not wait for the replacement. "
                "Make that a step of its own."
            )
        return replace(task, *args, **options)

    Task.replace = unless_a_step
