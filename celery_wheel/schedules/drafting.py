"""The one definition of a schedule, whether it comes from code, the API, a file or a page."""

import inspect
from collections.abc import Hashable, Mapping
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from celery.schedules import crontab

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import optional_us
from celery_wheel.base.priority import Priority, rank_of
from celery_wheel.base.text import check_name, clip
from celery_wheel.base.validation import check_priority
from celery_wheel.broker.canvases import CANVASES
from celery_wheel.broker.routing import named_priority
from celery_wheel.calendars import Calendar, Custom, Every, Excluding, excluding, to_calendar, zone_name
from celery_wheel.calendars.zones import checked_zone
from celery_wheel.compat.tasks import argument_check_of
from celery_wheel.context import Context
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.keywords import PLAIN_TYPES, call_of
from celery_wheel.runs.rules.record import workflow_of
from celery_wheel.schedules.rules.definition import CODE_GROUP, Definition, calendar_text
from celery_wheel.schedules.rules.keywords import (
    check_group,
    check_keywords,
    policy_of,
    with_workflow_as_task,
)
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.schedules.rules.stored import Draft
from celery_wheel.settings.connections import HTTP_TASK, check_call

# These differ from one schedule of a batch to the next. The rest make its rule.
_OWN_KEYWORDS = frozenset(("name", "task", "workflow", "args", "kwargs", "options"))
_MOST_REMEMBERED = 20_000


class _Rule(NamedTuple):
    """The calendar and policy of a schedule, which many in a batch share."""

    calendar: str
    is_custom: bool
    policy: Policy
    policy_text: str
    group: str | None
    paused: bool | None
    # Kept alive, so that its id goes to no other object.
    schedule: object


class Drafter:
    """Checks definitions against an app. It remembers what it has looked up, so make one for each batch."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._app = context.app
        self._rank = lru_cache(maxsize=1024)(self._find_rank)
        self._imported = False
        # The workflows that a schedule may name without the store being asked.
        self.workflows = set(context.workflows)
        self._rules: dict[Hashable, _Rule] = {}

    def draft(self, fields: Mapping[str, Any], *, from_code: bool = False) -> Draft:
        """Check a definition. One from code may hold what cannot be stored, and its task is not looked up."""
        if not isinstance(fields, Mapping):
            raise InvalidError(f"A schedule must be a mapping with name, task and schedule, not {fields!r}.")
        name = check_name(fields.get("name"))
        try:
            return self.draft_named(name, fields, from_code)
        except InvalidError as error:
            raise InvalidError(f"Schedule {name!r}: {error}", error.field) from None

    def draft_named(self, name: str, fields: Mapping[str, Any], from_code: bool = False) -> Draft:
        """Check a definition for a caller that has checked the name, and itself adds it to any error."""
        rule = self._rule(fields) if from_code else self._storable_rule(fields)
        if (task := with_workflow_as_task(fields).get("task")) is None:
            raise InvalidError("task is required.", "task")
        task, call = call_of(task, fields.get("args"), fields.get("kwargs"), fields.get("options"))
        call_text, needs_code = _describe(call) if from_code else (call.to_text(), False)
        if workflow := workflow_of(task):
            self._check_start(workflow, call, rule.policy, needs_code, from_code)
        elif not from_code or (task == HTTP_TASK and not needs_code):
            self.check_task(task, call, rule.policy.external)
        rank = self.rank(task, call, rule.policy)
        definition = Definition(
            name, task, rule.calendar, rule.policy_text, call_text, rank, needs_code or rule.is_custom
        )
        return Draft(definition, CODE_GROUP if from_code else rule.group, rule.paused)

    def calendar(self, schedule: object, beside: Mapping[str, Any] = MappingProxyType({})) -> Calendar:
        """Read a calendar, with the keywords beside it. It is in the app's zone unless it or `tz` names another."""
        tz = None if beside.get("tz") is None else checked_zone(beside["tz"])
        calendar = to_calendar(schedule, tz or self._zone, beside.get("relative", False))
        calendar = excluding(calendar, beside.get("exclude"), beside.get("if_excluded"), tz or self._zone)
        if tz is not None and calendar.zone != tz:
            has = "has no time zone" if calendar.zone is None else f"is in {calendar.zone}"
            raise InvalidError(f"tz is {tz!r}, but the schedule {has}. Remove tz.", "tz")
        calendar.check(self._context.clock.now_us())
        return calendar

    def check_task(self, task: str, call: Call, external: bool = False, is_partial: bool = False) -> None:
        """Refuse a call that no worker of this app could run. A partial one gets more arguments later."""
        if task == HTTP_TASK:
            check_call(self._context.settings.connections, call.args, call.kwargs)
            return
        known = self._tasks.get(task)
        if known is None and not external and not self._imported:
            self._imported = True
            self._app.loader.import_default_modules()
            known = self._tasks.get(task)
        if known is None and not external:
            raise InvalidError(
                f"the app has no task {task!r}.{suggest(task, self._tasks)} "
                "If the task lives in another app, set external to true.",
                "task",
            )
        if known is not None and task not in CANVASES and (check := argument_check_of(known)):
            try:
                bind = inspect.signature(known.run).bind_partial if is_partial else check
                bind(*call.args, **call.kwargs)
            except TypeError as error:
                raise InvalidError(
                    f"the arguments do not fit the task: {error}.", _misfit(known, call)
                ) from None

    def rank(self, task: str, call: Call, policy: Policy) -> int:
        """Find where a call stands in the order in which due runs are sent."""
        return self._rank(task, _priority_in(call) if policy.priority is None else policy.priority)

    def _check_start(
        self, workflow: str, call: Call, policy: Policy, needs_code: bool, from_code: bool
    ) -> None:
        """Check a schedule that starts a workflow."""
        of_steps = {
            "args": call.args,
            "options": call.options,
            "shards": policy.shards,
            "timeout": policy.timeout,
        }
        for keyword in (keyword for keyword, value in of_steps.items() if value):
            raise InvalidError(f"{keyword} does not go with workflow. Give it to a step.", keyword)
        if needs_code and Call.from_text(call.to_text()) != call:
            raise InvalidError("the kwargs of a workflow must be values that JSON can hold.", "kwargs")
        if not self._context.settings.url:
            raise InvalidError(
                "workflow depends on workers reporting how steps end. Set wheel_url.", "workflow"
            )
        if not from_code and workflow not in self.workflows:
            # Defining an app imports this module, and must not wait for SQLAlchemy.
            from celery_wheel.store.schema import workflows

            database = self._context.store.of_name(workflow)
            names = workflows.select().with_only_columns(workflows.c.name).where(database.rows_of(workflows))
            self.workflows.update(database.execute(lambda connection: connection.scalars(names).all()))
            if workflow not in self.workflows:
                mend = suggest(workflow, self.workflows) or " Define it first."
                raise InvalidError(f"there is no workflow {workflow!r}.{mend}", "workflow")

    @cached_property
    def _zone(self) -> str:
        return zone_name(self._app.timezone)

    @cached_property
    def _tasks(self) -> Any:
        return self._app.tasks

    def _rule(self, fields: Mapping[str, Any]) -> _Rule:
        check_keywords(fields)
        schedule, group, paused = map(fields.get, ("schedule", "group", "paused"))
        if schedule is None:
            raise InvalidError("schedule is required.", "schedule")
        if paused is not None and not isinstance(paused, bool):
            raise InvalidError(f"paused is {paused!r}, but must be true or false.", "paused")
        calendar = self.calendar(schedule, fields)
        policy, policy_text = policy_of(fields)
        self._check_tracking(calendar, policy)
        if isinstance(calendar, Excluding):
            calendar.check_interval(optional_us(policy.start_at))
        when = calendar_text(calendar), isinstance(calendar, Custom)
        return _Rule(*when, policy, policy_text, group, paused, schedule)

    def _storable_rule(self, fields: Mapping[str, Any]) -> _Rule:
        key = _rule_key(fields)
        if (rule := self._rules.get(key)) is not None:
            return rule
        rule = self._rule(fields)
        if rule.is_custom:
            raise InvalidError(
                "a custom schedule class cannot be stored. Define the entry in beat_schedule, "
                "or use cron(...), every(...) or once(...).",
                "schedule",
            )
        if rule.group is not None:
            check_group(rule.group)
        if key is not None and len(self._rules) < _MOST_REMEMBERED:
            self._rules[key] = rule
        return rule

    def _find_rank(self, task: str, priority: Priority | None) -> int:
        return rank_of(named_priority(self._app, self._context.settings, task, priority))

    def _check_tracking(self, calendar: Calendar, policy: Policy) -> None:
        if self._context.settings.url:
            return
        after_finish = isinstance(calendar, Every) and calendar.after_finish
        for keyword in ["after_finish"] if after_finish else policy.needs_tracking():
            raise InvalidError(
                f"{keyword} depends on workers reporting how runs end, and they do so only with wheel_url set.",
                keyword,
            )


def _misfit(task: Any, call: Call) -> str:
    """Name the keyword at fault, for a call that does not fit its task. For a missing argument it is `args`."""
    for keyword, kwargs in (("args", {}), ("kwargs", call.kwargs)):
        try:
            inspect.signature(task.run).bind_partial(*call.args, **kwargs)
        except TypeError:
            return keyword
    return "args"


def _rule_key(fields: Mapping[str, Any]) -> Hashable:
    """Make a key that is equal only for fields with the same rule, or None if there is no quick way."""
    key: list[object] = []
    for keyword, value in fields.items():
        if keyword in _OWN_KEYWORDS:
            continue
        if (kind := type(value)) in PLAIN_TYPES:
            key += keyword, kind, value
        elif keyword == "exclude" and kind in (list, tuple) and PLAIN_TYPES.issuperset(map(type, value)):
            key += keyword, tuple(value)
        elif keyword != "schedule":
            return None
        elif kind is crontab or isinstance(value, Calendar):
            key += keyword, kind, id(value)
        elif kind is dict and PLAIN_TYPES.issuperset(kinds := tuple(map(type, value.values()))):
            key += keyword, kinds, tuple(value.items())
        else:
            return None
    return tuple(key)


def _priority_in(call: Call) -> Priority | None:
    """Read the priority among a call's options, where Celery takes any number, also as text."""
    priority = call.options.get("priority")
    if priority is None:
        return None
    return (
        int(priority) if isinstance(priority, int) or str(priority).isdecimal() else check_priority(priority)
    )


def _describe(call: Call) -> tuple[str, bool]:
    """Return the call as text, and whether that text falls short of it."""
    try:
        text = call.to_text()
    except InvalidError:
        shown = Call(
            [clip(repr(value)) for value in call.args[:100]],
            *({key: clip(repr(value)) for key, value in list(values.items())[:100]} for values in call[1:]),
        )
        return shown.to_text(), True
    return text, Call.from_text(text) != call
