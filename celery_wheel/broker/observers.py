"""Whether anything could tell that a message was built before it was due."""

from typing import Any

from celery import Celery, Task, signals
from kombu import Producer

_SIGNALS = (signals.before_task_publish, signals.after_task_publish, signals.task_sent)


def building_is_observed(app: Celery, task_name: str) -> bool:
    """Whether a receiver, a tracer or an override would see the task's messages being built.

    A wrapper with `wheel_transparent = True` is looked through, to its `__wrapped__` if it has one.
    """
    task = app.tasks.get(task_name)
    return (
        any(signal.receivers and signal.has_listeners(task_name) for signal in _SIGNALS)
        or _is_replaced(app.send_task, Celery)
        or _is_replaced(type(app).send_task, Celery)
        or _is_replaced(Producer.publish, Producer)
        or (task is not None and _is_replaced(task.apply_async, Task))
        or building_is_overridden(app, task_name)
    )


def building_is_overridden(app: Celery, task_name: str) -> bool:
    """Whether building may do more than watch, and so must wait for the due time.

    A tracer patches Celery's own classes. An override in a subclass is the app's, and may send by itself.
    """
    task = app.tasks.get(task_name)
    if task is not None and (app.conf.task_always_eager or _overrides(task.apply_async, Task.apply_async)):
        return True
    return _overrides(app.send_task, Celery.send_task) or _overrides(type(app).send_task, Celery.send_task)


def _overrides(method: Any, plain: Any) -> bool:
    while method is not None and getattr(method, "__func__", method) is not plain:
        if not _is_transparent(method):
            return True
        method = getattr(method, "__wrapped__", None)
    return False


def _is_replaced(method: Any, owner: type) -> bool:
    # functools.wraps copies the mark outwards, so an observer around our wrapper has it too, and is told
    # from ours by the package whose code it runs.
    while hasattr(method, "__wrapped__"):
        inner = method.__wrapped__
        if not _is_transparent(method) or (_is_transparent(inner) and _package(method) != _package(inner)):
            return True
        method = inner
    return not _is_transparent(method) and _module(method) != owner.__module__


def _is_transparent(method: Any) -> bool:
    return getattr(method, "wheel_transparent", False) is True


def _module(method: Any) -> str:
    return str(getattr(method, "__globals__", {}).get("__name__"))


def _package(method: Any) -> str:
    return _module(method).partition(".")[0]
