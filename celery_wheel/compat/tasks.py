"""Celery's own check of a task's arguments. The tests that refuse arguments which do not fit fail if it changes."""

from collections.abc import Callable
from typing import Any


def argument_check_of(task: Any) -> Callable[..., object] | None:
    """Return what `apply_async` calls with the arguments, and raises `TypeError` for bad ones. Not all have one."""
    return getattr(task, "__header__", None) if task.typing else None
