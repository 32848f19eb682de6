"""The keywords of a schedule, and those checks of them that need no app."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import Any

from celery.local import Proxy
from typing_extensions import TypedDict

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.text import check_name
from celery_wheel.calendars import IfExcluded
from celery_wheel.runs.rules.keywords import CallKeywords, check_policy, check_workflow_name
from celery_wheel.runs.rules.record import task_of_workflow
from celery_wheel.schedules.rules.definition import CODE_GROUP, FOLLOWED_GROUP
from celery_wheel.schedules.rules.policy import Policy, PolicyKeywords


class CalendarKeywords(TypedDict, total=False):
    """What may stand beside a calendar."""

    tz: str | tzinfo | None
    exclude: Sequence[str] | None
    if_excluded: IfExcluded | None


class _CommonKeywords(CallKeywords, CalendarKeywords, PolicyKeywords, total=False):
    relative: bool
    paused: bool | None


class PeriodicKeywords(_CommonKeywords, total=False):
    """The keywords of `@wheel.periodic`."""

    name: str


class ScheduleKeywords(_CommonKeywords, total=False):
    """The keywords of `wheel.schedules.put` and `create`."""

    workflow: str | None
    group: str | None


class UpdateKeywords(ScheduleKeywords, total=False):
    """The keywords of `wheel.schedules.update`."""

    task: Any
    schedule: Any


KEYWORDS = frozenset(("name", *UpdateKeywords.__annotations__))


def check_keywords(fields: Mapping[str, Any]) -> None:
    """Refuse a keyword that a schedule does not have."""
    if not KEYWORDS.issuperset(fields):
        unknown = next(str(key) for key in fields if key not in KEYWORDS)
        raise InvalidError(f"there is no keyword {unknown!r}.{suggest(unknown, KEYWORDS)}", unknown)


def check_periodic(schedule: object, keywords: Mapping[str, Any]) -> None:
    """Check as much of a `@wheel.periodic` entry as can be checked before the app is configured."""
    if isinstance(schedule, Proxy) or callable(schedule):
        raise InvalidError("@wheel.periodic needs a schedule, as in @wheel.periodic(every(minutes=5)).")
    check_keywords(keywords)
    refuse_group_in_code(keywords)
    policy_of(keywords)


def refuse_group_in_code(fields: Mapping[str, Any]) -> None:
    """Refuse the keyword `group` in an entry that is defined in code."""
    if "group" in fields:
        raise InvalidError(
            f"an entry in code is always in the group {CODE_GROUP!r}. Remove group, or use schedules.sync.",
            "group",
        )


def with_workflow_as_task(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn the keyword `workflow` into the task name under which such a schedule is stored."""
    if fields.get("workflow") is None:
        return fields
    if fields.get("task") is not None:
        raise InvalidError("give either task or workflow, not both.", "workflow")
    task = task_of_workflow(check_workflow_name(fields["workflow"], "workflow"))
    return {**fields, "task": task, "workflow": None}


def check_group(group: object) -> str:
    """Check the name of a group that a user chose."""
    if group == CODE_GROUP:
        raise InvalidError(f"group is {CODE_GROUP!r}, which is kept for entries defined in code.", "group")
    if group == FOLLOWED_GROUP:
        raise InvalidError(
            f"group is {FOLLOWED_GROUP!r}, which is kept for what wheel_follow follows.", "group"
        )
    return check_name(group, "group")


def policy_of(fields: Mapping[str, Any]) -> tuple[Policy, str]:
    """Check the policy keywords among the fields, and return the policy with its stored text."""
    return check_policy(Policy, fields)
