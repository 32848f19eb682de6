"""The one definition of a workflow, whether it comes from code, the API or a file."""

from collections.abc import Mapping
from typing import Any

from celery_wheel.base.durations import duration_us
from celery_wheel.base.errors import ConfigError, InvalidError, suggest
from celery_wheel.base.text import check_name
from celery_wheel.broker.canvases import CANVASES
from celery_wheel.context import Context
from celery_wheel.runs.rules.keywords import call_of, check_workflow_name
from celery_wheel.runs.rules.record import workflow_of
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.schedules.rules.keywords import policy_of
from celery_wheel.workflows.rules.graphs import (
    MOST_STEPS,
    Step,
    WorkflowDraft,
    graph_text,
)
from celery_wheel.workflows.rules.keywords import StepKeywords

_KEYWORDS = frozenset(StepKeywords.__annotations__)
_OWN_OPTIONS = {"countdown": "Use wait.", "eta": "Use wait.", "task_id": "Each run has an id of its own."}


def draft_workflow(drafter: Drafter, name: str, steps: object, group: str | None) -> WorkflowDraft:
    """Check a workflow's definition, and put it in the form that is stored."""
    check_workflow_name(name)
    try:
        return WorkflowDraft(name, graph_of(drafter, steps), group)
    except InvalidError as error:
        raise InvalidError(f"Workflow {name!r}: {error}", error.field) from None


def drafts_from_code(context: Context) -> list[WorkflowDraft]:
    """Check the workflows that were given to `wheel.workflow`."""
    if context.workflows:
        require_url(context)
    drafter = Drafter(context)
    return [draft_workflow(drafter, name, steps, CODE_GROUP) for name, steps in context.workflows.items()]


def require_url(context: Context) -> None:
    if not context.settings.url:
        raise ConfigError("Workflows depend on workers reporting how steps end. Set wheel_url.")


def graph_of(drafter: Drafter, steps: object) -> str:
    """Check a workflow's steps, and return them as stored text."""
    if not isinstance(steps, Mapping) or not steps:
        raise InvalidError("steps must be a mapping from each step's name to its keywords.", "steps")
    if len(steps) > MOST_STEPS:
        raise InvalidError(
            f"it has {len(steps):,} steps, and the limit is {MOST_STEPS}. For many alike, use shards.",
            "steps",
        )
    graph = {}
    for name, fields in steps.items():
        try:
            graph[name] = _step(drafter, check_name(name), fields)
        except InvalidError as error:
            raise InvalidError(f"step {name!r}: {error}", f"steps.{name}.{error.field or 'task'}") from None
    return graph_text(graph)


def _step(drafter: Drafter, name: str, fields: Any) -> Step:
    # A signature is a dict too.
    if not isinstance(fields, Mapping) or hasattr(fields, "apply_async"):
        fields = {"task": fields}
    for key in fields:
        if key not in _KEYWORDS:
            raise InvalidError(f"there is no keyword {key!r}.{suggest(str(key), _KEYWORDS)}", str(key))
    if fields.get("task") is None:
        raise InvalidError("task is required.", "task")
    task, call = call_of(fields["task"], fields.get("args"), fields.get("kwargs"), fields.get("options"))
    if task in CANVASES or workflow_of(task):
        raise InvalidError("a step is one task. Make a step of each of its parts.", "task")
    for option in _OWN_OPTIONS.keys() & call.options.keys():
        raise InvalidError(f"options cannot have {option}. {_OWN_OPTIONS[option]}", "options")
    policy, policy_text = policy_of(fields)
    drafter.check_task(task, call, policy.external, is_partial=True)
    wait_us = 0 if fields.get("wait") is None else duration_us(fields["wait"], "wait")
    rank = drafter.rank(task, call, policy)
    return Step(
        name, task, _needs(fields.get("needs")), call.to_text(), policy_text, rank, policy.shards, wait_us
    )


def _needs(given: object) -> tuple[str, ...]:
    needs = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(needs, list | tuple | set) or not all(isinstance(need, str) for need in needs):
        raise InvalidError(f"needs must be a list of the names of steps, not {given!r}.", "needs")
    return tuple(sorted(needs) if isinstance(needs, set) else dict.fromkeys(needs))
