"""The keywords of a schedule, and those checks of them that need no app."""

from collections.abc import Mapping
from datetime import timedelta
from functools import lru_cache
from typing import Any

from celery.canvas import Signature
from celery.local import Proxy

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.text import check_name
from celery_wheel.base.validation import validate
from celery_wheel.runs.rules.policy import Policy
from celery_wheel.schedules.rules.definition import CODE_GROUP, Call
from celery_wheel.workflows.rules.graphs import WORKFLOW_PREFIX, check_workflow_name

_OWN_KEYWORDS = (
    "name",
    "task",
    "workflow",
    "schedule",
    "args",
    "kwargs",
    "options",
    "tz",
    "relative",
    "group",
    "paused",
)
KEYWORDS = frozenset((*_OWN_KEYWORDS, *Policy.model_fields))
# Only values of these types are sure to mean the same when they are equal. Two datetimes in a repeated hour are not.
PLAIN_TYPES = frozenset((str, int, float, bool, timedelta, type(None)))


def check_keywords(fields: Mapping[str, Any]) -> None:
    if not KEYWORDS.issuperset(fields):
        unknown = next(str(key) for key in fields if key not in KEYWORDS)
        raise InvalidError(f"there is no keyword {unknown!r}.{suggest(unknown, KEYWORDS)}", unknown)


def check_periodic(schedule: object, keywords: Mapping[str, Any]) -> None:
    """What the decorator can check before the app is configured."""
    if isinstance(schedule, Proxy) or callable(schedule):
        raise InvalidError("@wheel.periodic needs a schedule, as in @wheel.periodic(every(minutes=5)).")
    check_keywords(keywords)
    refuse_group_in_code(keywords)
    policy_of(keywords)


def refuse_group_in_code(fields: Mapping[str, Any]) -> None:
    if "group" in fields:
        raise InvalidError(
            f"an entry in code is always in the group {CODE_GROUP!r}. Remove group, or use schedules.sync.",
            "group",
        )


def with_workflow_as_task(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    if fields.get("workflow") is None:
        return fields
    if fields.get("task") is not None:
        raise InvalidError("give either task or workflow, not both.", "workflow")
    task = WORKFLOW_PREFIX + check_workflow_name(fields["workflow"], "workflow")
    return {**fields, "task": task, "workflow": None}


def check_group(group: object) -> str:
    if group == CODE_GROUP:
        raise InvalidError(f"group is {CODE_GROUP!r}, which is kept for entries defined in code.", "group")
    return check_name(group, "group")


def call_of(task: Any, args: object, kwargs: object, options: object) -> tuple[str, Call]:
    """`task` is a name, a task or a signature."""
    call = Call.of(args, kwargs, options)
    if isinstance(task, str):
        return check_name(task, "task"), call
    if isinstance(task, Signature):
        task = task.clone(call.args, call.kwargs, **call.options)
        call = Call.of(task.args, task.kwargs, task.options)
    return check_name(getattr(task, "name", task), "task"), call


def policy_of(fields: Mapping[str, Any]) -> tuple[Policy, str]:
    given = {key: value for key, value in fields.items() if key not in _OWN_KEYWORDS and value is not None}
    is_plain = PLAIN_TYPES.issuperset(map(type, given.values()))
    return _read_policy(**given) if is_plain else _read_policy.__wrapped__(**given)


@lru_cache(maxsize=1024, typed=True)
def _read_policy(**given: object) -> tuple[Policy, str]:
    policy = validate(Policy, given)
    return policy, policy.to_text()
