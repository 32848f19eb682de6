"""Calls a route's function off the event loop, with the request's values checked against its signature."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from pydantic import create_model

from celery_wheel.api import Wheel
from celery_wheel.base.errors import StoreError
from celery_wheel.base.validation import Model, validate

T = TypeVar("T")

_THREADS = 4
PATIENCE_S = 8


class Caller:
    """Runs routes on threads of its own, so that a silent database holds up nothing of Flower's."""

    def __init__(self, wheel: Wheel, patience_s: float) -> None:
        self.wheel, self._patience_s = wheel, patience_s
        self._threads = ThreadPoolExecutor(_THREADS, "wheel-flower")

    async def run(self, work: Callable[[], T], changes: bool) -> T:
        """Run some work, and give up on it in time. A change that has begun is awaited, so the answer is true."""
        job: Future[T] = self._threads.submit(work)
        answer = asyncio.wrap_future(job)
        # Marks the error of an abandoned read as seen.
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([answer], timeout=self._patience_s)
        if not job.done() and (job.cancel() or not changes):
            raise StoreError(
                f"The database or the broker has not answered for {self._patience_s} s. Nothing was changed."
            )
        return await answer


def call(function: Callable[..., T], wheel: Wheel, values: Mapping[str, Any]) -> T:
    """Call a route's function with checked values. One with `**keywords` checks those itself."""
    model = model_of(function)
    is_open = inspect.getfullargspec(function).varkw is not None
    rest = {name: value for name, value in values.items() if is_open and name not in model.model_fields}
    checked = validate(model, {name: value for name, value in values.items() if name not in rest})
    return function(wheel, **dict(checked), **rest)


@cache
def model_of(function: Callable[..., Any]) -> type[Model]:
    """Make the model of the values that a route's function names."""
    return create_model(function.__name__, __base__=Model, **parameters_of(function))


def parameters_of(function: Callable[..., Any]) -> dict[str, Any]:
    """List a route's parameters after the wheel, in the form that `create_model` takes."""
    _, *parameters = inspect.signature(function).parameters.values()
    return {
        one.name: (one.annotation, ... if one.default is one.empty else one.default)
        for one in parameters
        if one.kind is not one.VAR_KEYWORD
    }
