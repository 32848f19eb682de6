"""What is stored for a schedule that only its own code can evaluate."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from celery_wheel.base.errors import InvalidError
from celery_wheel.calendars.base import Calendar
from celery_wheel.calendars.celery_lines import line_of_crontab


@dataclass(frozen=True)
class Custom(Calendar):
    """Stands for a custom schedule. It predicts nothing: the scheduler asks the live object whether it is due."""

    description: str

    def __post_init__(self) -> None:
        if not isinstance(self.description, str):
            raise InvalidError(f"custom is {self.description!r}, but must be text.", "custom")

    @classmethod
    def of(cls, schedule: object) -> "Custom":
        """Name a live schedule in the same way in every process.

        Its own `repr` is never called, since that may hold an address or changing state, or run a query.
        """
        from celery import schedules

        description = f"{type(schedule).__module__}.{type(schedule).__qualname__}"
        for builtin in (schedules.crontab, schedules.schedule, schedules.solar):
            if isinstance(schedule, builtin):
                # A subclass need not call its base's constructor, and then has no such fields to show.
                with suppress(AttributeError, TypeError, ValueError):
                    description += f" {_fields(builtin, schedule)}"
        return cls(description)

    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        return None

    def describe(self) -> str:
        return f"As decided by {self.description}"

    def to_spec(self) -> dict[str, Any]:
        return {"custom": self.description}


def _fields(builtin: Any, schedule: Any) -> str:
    # Only stored attributes are read, because a subclass may compute the others.
    plain = object.__new__(builtin)
    vars(plain).update(vars(schedule))
    return f"<crontab: {line_of_crontab(plain)}>" if builtin.__name__ == "crontab" else repr(plain)
