"""Finds the process's Celery apps as `shared_task` does, in a private module of Celery's.

Asking for `current_app` instead would make a default app, which other threads would then use for the real one.
"""

from collections.abc import Callable
from typing import Any

from celery import _state


def existing() -> list[Any]:
    """Return the apps that exist now."""
    return list(_state._get_active_apps())


def for_each(function: Callable[[Any], object]) -> None:
    """Call `function` with each app there is, and with each later one when that is finalized."""
    _state.connect_on_app_finalize(function)
    for app in existing():
        function(app)


def current() -> Any:
    """Return the app for which `celery.current_app` stands at this moment, and not the proxy."""
    return _state.get_current_app()
