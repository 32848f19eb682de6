"""A schedule's definition in the form that is stored: plain text, which compares and copies cheaply."""

import json
from functools import lru_cache
from typing import NamedTuple

from celery_wheel.calendars import Calendar, to_calendar
from celery_wheel.runs.rules.call import DEEPEST_NESTING as DEEPEST_NESTING
from celery_wheel.runs.rules.call import Call as Call
from celery_wheel.runs.rules.call import to_json as to_json
from celery_wheel.runs.rules.record import workflow_of

# The group of the entries that are defined in code. Nothing else may use it.
CODE_GROUP = "beat_schedule"


class Definition(NamedTuple):
    """What a schedule sends, and when."""

    name: str
    task: str
    calendar: str
    policy: str
    call: str
    rank: int
    # The stored calendar or call is only a description: the owner takes the real one from its own app.
    needs_code: bool = False

    @property
    def workflow(self) -> str | None:
        """The workflow that each occurrence starts, in place of sending a task."""
        return workflow_of(self.task)


@lru_cache(maxsize=16_384)
def calendar_text(calendar: Calendar) -> str:
    return json.dumps(calendar.to_spec(), separators=(",", ":"))


@lru_cache(maxsize=16_384)
def read_calendar(text: str) -> Calendar:
    return to_calendar(json.loads(text), "UTC")
