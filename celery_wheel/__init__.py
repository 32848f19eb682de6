"""A distributed, punctual replacement for Celery beat.

Celery imports this package on every invocation, so each public name loads only when it is asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from celery_wheel import activation
from celery_wheel.core.errors import (
    BrokerError,
    ConfigError,
    ConflictError,
    InvalidError,
    NotFoundError,
    StoreError,
    WheelError,
)

if TYPE_CHECKING:
    from celery_wheel.client.current import CurrentRun, current_run
    from celery_wheel.client.run import Run
    from celery_wheel.client.schedule import Changes, Schedule
    from celery_wheel.client.wheel import Wheel
    from celery_wheel.client.workflow import StepRun, Workflow, WorkflowRun
    from celery_wheel.core.calendars import cron, every, once
    from celery_wheel.scheduler.beat import WheelScheduler

__all__ = [
    "BrokerError",
    "Changes",
    "ConfigError",
    "ConflictError",
    "CurrentRun",
    "InvalidError",
    "NotFoundError",
    "Run",
    "Schedule",
    "StepRun",
    "StoreError",
    "Wheel",
    "WheelError",
    "WheelScheduler",
    "Workflow",
    "WorkflowRun",
    "cron",
    "current_run",
    "every",
    "once",
]

_HOMES = {
    "client.current": ("CurrentRun", "current_run"),
    "client.run": ("Run",),
    "client.schedule": ("Changes", "Schedule"),
    "client.wheel": ("Wheel",),
    "client.workflow": ("StepRun", "Workflow", "WorkflowRun"),
    "core.calendars": ("cron", "every", "once"),
    "scheduler.beat": ("WheelScheduler",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


activation.connect()
