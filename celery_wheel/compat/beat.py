"""What the beat class relies on inside Celery's own, and how that differs between Celery 5.5, 5.6 and 5.7."""

from types import FunctionType
from typing import Any

import celery
from celery.beat import ScheduleEntry

# Beat's own loop decides what is due, and connects to the broker, through these. `_is_due_failed` is new in 5.7.
LOOP_METHODS = (
    *("is_due", "reserve", "populate_heap", "schedules_equal", "adjust", "_when", "_is_due_failed"),
    *("_maybe_entry", "connection", "producer", "_ensure_connected"),
)
LOOP_ENTRY_METHODS = ("is_due", "__next__")

# From 5.7 on, `Scheduler.apply_async` adds this header to each message.
BEAT_HEADERS = {"celery_beat_task": True} if celery.VERSION >= (5, 7) else {}


def copy_entry(entry: ScheduleEntry) -> ScheduleEntry:
    """Return a shallow copy. `copy.copy` would go through `__reduce__`, which drops a subclass's own fields."""
    copied = object.__new__(type(entry))
    vars(copied).update(vars(entry))
    return copied


def is_written_in(method: Any, module: str) -> bool:
    """Whether a bound method runs this module's code. A patch made with `functools.wraps` does not."""
    function = getattr(method, "__func__", None)
    return type(function) is FunctionType and function.__globals__["__name__"] == module
