"""The one definition of a workflow, whether it comes from code, the API or a file."""

from collections.abc import Mapping
from typing import Any

from celery_wheel.base.durations import duration_us
from celery_wheel.base.errors import ConfigError, InvalidError, suggest
from celery_wheel.base.text import LONGEST_NAME, check_name
from celery_wheel.broker.canvases import CANVASES
from celery_wheel.context import Context
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.keywords import call_of, check_workflow_name
from celery_wheel.runs.rules.record import task_of_workflow, workflow_of
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.schedules.rules.keywords import policy_of
from celery_wheel.settings.connections import HTTP_TASK
from celery_wheel.workflows.rules.calls import SIGNAL_PREFIX, WAIT_PREFIX
from celery_wheel.workflows.rules.graphs import (
    ITEM,
    MOST_STEPS,
    WHENS,
    Step,
    When,
    WorkflowDraft,
    graph_text,
)
from celery_wheel.workflows.rules.keywords import StepKeywords
from celery_wheel.workflows.rules.nesting import check_nesting

_KEYWORDS = frozenset(StepKeywords.__annotations__)
_OF_EVERY_STEP = frozenset(("needs", "when", "description"))
_OF_RUNS = frozenset(("wait", "priority", "retries", "backoff", "start_within", "finish_within"))
_KEYWORDS_OF = {
    "task": _KEYWORDS - {"workflow", "wait_for", "at_most"},
    "workflow": _OF_EVERY_STEP | _OF_RUNS | {"workflow", "kwargs", "map"},
    "wait_for": _OF_EVERY_STEP | {"wait_for", "at_most"},
}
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
    drafts = [draft_workflow(drafter, name, steps, CODE_GROUP) for name, steps in context.workflows.items()]
    check_nesting({draft.name: draft.graph for draft in drafts}, ())
    return drafts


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
    kind = _kind_of(fields)
    policy, policy_text = policy_of(fields)
    if kind == "task":
        task, call = _task_call(drafter, fields, policy.external)
    elif kind == "workflow":
        task = task_of_workflow(check_workflow_name(fields["workflow"], "workflow"))
        call = Call.of(kwargs=fields.get("kwargs"))
    else:
        event = check_name(fields["wait_for"], "wait_for", LONGEST_NAME - len(WAIT_PREFIX))
        task, call = WAIT_PREFIX + event, Call.of()
    needs = _needs(fields.get("needs"))
    if (source := fields.get("map")) is not None:
        needs = _with_source(needs, source, policy.shards, call)
        if task == HTTP_TASK:
            raise InvalidError(
                "map does not go with the HTTP task, whose call cannot depend on a result.", "map"
            )
    return Step(
        *(name, task, needs, call.to_text(), policy_text, drafter.rank(task, call, policy), policy.shards),
        wait_us=0 if fields.get("wait") is None else duration_us(fields["wait"], "wait"),
        map=source,
        when=_when(fields.get("when"), needs),
        workflow=fields.get("workflow"),
        wait_for=fields.get("wait_for"),
        at_most_us=_at_most_us(fields.get("at_most")),
    )


def _kind_of(fields: Mapping[str, Any]) -> str:
    """Return the keyword that says what a step does, and refuse those that do not go with it."""
    for key in fields:
        if key not in _KEYWORDS:
            raise InvalidError(f"there is no keyword {key!r}.{suggest(str(key), _KEYWORDS)}", str(key))
    given = [key for key, value in fields.items() if value is not None]
    if (kind := next((one for one in _KEYWORDS_OF if one in given), None)) is None:
        raise InvalidError("task is required, unless it has workflow or wait_for.", "task")
    for key in given:
        if key not in _KEYWORDS_OF[kind]:
            raise InvalidError(f"{key} does not go with {kind}.", key)
    return kind


def _task_call(drafter: Drafter, fields: Mapping[str, Any], external: bool) -> tuple[str, Call]:
    task, call = call_of(fields["task"], fields.get("args"), fields.get("kwargs"), fields.get("options"))
    if task in CANVASES:
        raise InvalidError("a step is one task. Make a step of each of its parts.", "task")
    if workflow_of(task) or task.startswith((WAIT_PREFIX, SIGNAL_PREFIX)):
        raise InvalidError(f"{task!r} is not a task. Use the keyword workflow or wait_for.", "task")
    for option in _OWN_OPTIONS.keys() & call.options.keys():
        raise InvalidError(f"options cannot have {option}. {_OWN_OPTIONS[option]}", "options")
    drafter.check_task(task, call, external, is_partial=True)
    return task, call


def _at_most_us(given: Any) -> int | None:
    if given is None:
        return None
    if not (at_most_us := duration_us(given, "at_most")):
        raise InvalidError("at_most must be longer than 0. Leave it out to wait for ever.", "at_most")
    return at_most_us


def _with_source(needs: tuple[str, ...], source: object, shards: int | None, call: Call) -> tuple[str, ...]:
    """Check a mapped step, and add the step that makes its list to its needs."""
    if not isinstance(source, str):
        raise InvalidError(f"map must be the name of the step that returns the list, not {source!r}.", "map")
    if shards:
        raise InvalidError("shards does not go with map, which makes a run for each element.", "shards")
    if ITEM in call.kwargs:
        raise InvalidError(f"kwargs cannot have {ITEM}, since map gives each run its own.", "kwargs")
    return needs if source in needs else (source, *needs)


def _when(given: Any, needs: tuple[str, ...]) -> When:
    if given is None:
        return "succeeded"
    if given not in WHENS:
        raise InvalidError(f"when is {given!r}, but must be 'succeeded', 'failed' or 'always'.", "when")
    if not needs:
        raise InvalidError(
            "when tells how its needs must have ended, and it has none. Give it needs.", "when"
        )
    return WHENS[WHENS.index(given)]


def _needs(given: object) -> tuple[str, ...]:
    needs = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(needs, list | tuple | set) or not all(isinstance(need, str) for need in needs):
        raise InvalidError(f"needs must be a list of the names of steps, not {given!r}.", "needs")
    return tuple(sorted(needs) if isinstance(needs, set) else dict.fromkeys(needs))
