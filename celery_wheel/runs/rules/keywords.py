"""Reading the keywords that schedules, delays and steps share: the task, its call and the run's policy."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

from celery.canvas import Signature
from typing_extensions import TypedDict

from celery_wheel.base.text import LONGEST_NAME, check_name
from celery_wheel.base.validation import validate
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.runs.rules.record import task_of_workflow

P = TypeVar("P", bound=RunPolicy)

# Only values of these types are sure to mean the same when they are equal. Two datetimes in a repeated hour are not.
PLAIN_TYPES = frozenset((str, int, float, bool, timedelta, type(None)))


class CallKeywords(TypedDict, total=False):
    """What a task is called with."""

    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    options: Mapping[str, Any] | None


def call_of(task: Any, args: object, kwargs: object, options: object) -> tuple[str, Call]:
    """Return the task's name and its checked call. `task` is a name, a task or a signature."""
    call = Call.of(args, kwargs, options)
    if isinstance(task, str):
        return check_name(task, "task"), call
    if isinstance(task, Signature):
        task = task.clone(call.args, call.kwargs, **call.options)
        call = Call.of(task.args, task.kwargs, task.options)
    return check_name(getattr(task, "name", task), "task"), call


def check_policy(model: type[P], fields: Mapping[str, Any]) -> tuple[P, str]:
    """Check those of the fields that are keywords of a policy, and return the policy with its stored text."""
    names = _names(model)
    given = {key: value for key, value in fields.items() if key in names and value is not None}
    is_plain = PLAIN_TYPES.issuperset(map(type, given.values()))
    return _read(model, **given) if is_plain else _read.__wrapped__(model, **given)


def check_workflow_name(name: object, field: str = "name") -> str:
    """Check a workflow's name, which must also fit where a schedule stores it as its task."""
    return check_name(name, field, LONGEST_NAME - len(task_of_workflow("")))


@lru_cache
def _names(model: type[RunPolicy]) -> frozenset[str]:
    return frozenset(model.model_fields)


@lru_cache(maxsize=1024, typed=True)
def _read(model: type[RunPolicy], /, **given: object) -> tuple[Any, str]:
    policy = validate(model, given)
    return policy, policy.to_text()
