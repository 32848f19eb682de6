"""Refuses a subclass of the beat class whose code Celery's own beat would call, and a node would not."""

from celery.beat import ScheduleEntry, Scheduler

from celery_wheel.base.errors import ConfigError
from celery_wheel.compat.beat import LOOP_ENTRY_METHODS, LOOP_METHODS

_NEVER_CALLED = (*LOOP_METHODS, "schedule", "get_schedule")
# Our class has its own version of these, which does not call that of the next base class.
_NOT_PASSED_ON = ("setup_schedule", "tick", "add", "update_from_dict", "merge_inplace")


def refuse_unused_overrides(subclass: type[Scheduler], ours: type[Scheduler]) -> None:
    """Raise `ConfigError` for the first override in `subclass` that `ours` would pass over."""
    order = subclass.__mro__
    for base in order[: order.index(Scheduler)]:
        if base is ours:
            continue
        if name := _first_defined(base, _NEVER_CALLED):
            raise _never_called(base, name)
        if order.index(base) > order.index(ours) and (name := _first_defined(base, _NOT_PASSED_ON)):
            raise ConfigError(
                f"{base.__name__} overrides {name}, which {ours.__name__} hides. "
                f"Put {base.__name__} before {ours.__name__} among the bases of {subclass.__name__}."
            )
    for name in LOOP_ENTRY_METHODS:
        if getattr(subclass.Entry, name) is not getattr(ScheduleEntry, name):
            raise _never_called(subclass, f"Entry.{name}")


def _first_defined(base: type, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in vars(base)), None)


def _never_called(owner: type, name: str) -> ConfigError:
    return ConfigError(
        f"{owner.__name__} overrides {name}, which WheelScheduler never calls. "
        "Put that logic in a custom schedule class, or in apply_entry."
    )
