"""A distributed, punctual replacement for Celery beat.

Celery imports this package on every invocation, so each public name loads only when it is asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from celery_wheel import activation
from celery_wheel.base.errors import (
    BrokerError,
    ConfigError,
    ConflictError,
    InvalidError,
    NotFoundError,
    StoreError,
    WheelError,
)

if TYPE_CHECKING:
    from celery_wheel.api import Wheel
    from celery_wheel.calendars import any_of, cron, every, once, rrule
    from celery_wheel.groups.api import Group, GroupDeletion
    from celery_wheel.holds.api import Hold
    from celery_wheel.node.beat.scheduler import WheelScheduler
    from celery_wheel.runs.rules.policy import RunKeywords
    from celery_wheel.runs.run import Attempt, Run
    from celery_wheel.schedules.blackouts.api import Blackout
    from celery_wheel.schedules.rules.keywords import ScheduleKeywords
    from celery_wheel.schedules.schedule import Changes, Schedule
    from celery_wheel.workflows.current import CurrentRun, current_run
    from celery_wheel.workflows.rules.keywords import StepKeywords
    from celery_wheel.workflows.rules.results import SkipRest
    from celery_wheel.workflows.workflow import StepRun, Workflow, WorkflowRun

__all__ = [
    "Attempt",
    "Blackout",
    "BrokerError",
    "Changes",
    "ConfigError",
    "ConflictError",
    "CurrentRun",
    "Group",
    "GroupDeletion",
    "Hold",
    "InvalidError",
    "NotFoundError",
    "Run",
    "RunKeywords",
    "Schedule",
    "ScheduleKeywords",
    "SkipRest",
    "StepKeywords",
    "StepRun",
    "StoreError",
    "Wheel",
    "WheelError",
    "WheelScheduler",
    "Workflow",
    "WorkflowRun",
    "any_of",
    "cron",
    "current_run",
    "every",
    "once",
    "rrule",
]

_HOMES = {
    "schedules.blackouts.api": ("Blackout",),
    "runs.rules.policy": ("RunKeywords",),
    "schedules.rules.keywords": ("ScheduleKeywords",),
    "workflows.rules.keywords": ("StepKeywords",),
    "workflows.rules.results": ("SkipRest",),
    "workflows.current": ("CurrentRun", "current_run"),
    "groups.api": ("Group", "GroupDeletion"),
    "holds.api": ("Hold",),
    "runs.run": ("Attempt", "Run"),
    "schedules.schedule": ("Changes", "Schedule"),
    "api": ("Wheel",),
    "workflows.workflow": ("StepRun", "Workflow", "WorkflowRun"),
    "calendars": ("any_of", "cron", "every", "once", "rrule"),
    "node.beat.scheduler": ("WheelScheduler",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


activation.connect()
