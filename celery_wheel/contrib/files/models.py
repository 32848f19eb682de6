"""Schedules and workflows as people write them in a file, in REST, on the command line or in the editor.

These models only describe. From them come the keys that are accepted, the JSON Schema, the OpenAPI document, the
CLI's options and the editor's boxes. Values are checked by `Drafter`, whose errors say more than a schema's.
"""

from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, WithJsonSchema, create_model

from celery_wheel.base.validation import KIND, Model, PositiveSeconds, Seconds
from celery_wheel.calendars import IfExcluded
from celery_wheel.schedules.rules.policy import Policy, StepPolicyKeywords
from celery_wheel.workflows.rules.graphs import When

Kind = Literal["choice", "count", "duration", "flag", "json", "priority", "text", "time"]
LocalTime = Annotated[str, WithJsonSchema({"type": "string", KIND: "time"})]

# A list, or text with commas.
Names = Annotated[
    list[str] | str, WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}, KIND: "text"})
]

_KINDS_OF_TYPES: dict[str, Kind] = {"integer": "count", "boolean": "flag", "string": "text"}


class CalendarKinds(Model):
    """The kinds of calendar."""

    every: Seconds | None = Field(None, description="An interval, such as 1h30m.", examples=["15m"])
    cron: str | None = Field(None, description="A Unix cron line.", examples=["0 9 * * mon-fri"])
    crontab: str | None = Field(
        None, description="A line that is read as Celery's crontab.", examples=["0 9 * * mon-fri"]
    )
    once: LocalTime | None = Field(None, description="One time.", examples=["2030-01-31 09:00"])
    rrule: str | None = Field(
        None,
        description="An RFC 5545 rule, which counts from start.",
        examples=["FREQ=WEEKLY;INTERVAL=2;BYDAY=TU"],
    )
    any_of: list[dict[str, Any]] | None = Field(
        None,
        description="A list of calendars.",
        examples=[[{"cron": "30 9 * * *"}, {"cron": "0 10-17 * * *"}]],
    )
    solar: dict[str, Any] | None = Field(
        None,
        description="An object with event, lat and lon.",
        examples=[{"event": "sunset", "lat": 48.9, "lon": 2.4}],
    )


class CalendarEntry(CalendarKinds):
    """When a schedule fires. It has exactly one of cron, crontab, every, once, rrule, any_of and solar."""

    tz: str | None = Field(None, description="The zone of lines and times. The default is the app's.")
    start: LocalTime | None = Field(None, description="When an rrule begins. It also gives the time of day.")
    exclude: Names | None = Field(
        None,
        description="What to leave out: weekends, holidays:CODE and blackouts.",
        examples=["weekends, holidays:DE-BY"],
    )
    if_excluded: IfExcluded | None = Field(
        None, description="Skip an excluded occurrence, which is the default, or move it to a free day."
    )
    relative: bool | None = Field(False, description="Round an interval down, as Celery does.")
    after_finish: bool | None = Field(False, description="Count an interval from the end of each run.")


class CallEntry(Model):
    """A task, and what it is called with."""

    task: str | None = Field(None, description="The name of the task.")
    args: list[Any] | None = Field(None, description="A list of the task's arguments.")
    kwargs: dict[str, Any] | None = Field(None, description="An object of its keyword arguments.")
    options: dict[str, Any] | None = Field(None, description="An object of options for apply_async.")


def policy_fields(*names: str) -> dict[str, Any]:
    """Pick fields of the schedule's policy, in the form that `create_model` takes. Null stands for a default."""
    return {
        name: (field.rebuild_annotation() | None, Field(field.default, description=field.description))
        for name, field in Policy.model_fields.items()
        if name in names
    }


_PolicyEntry = create_model("PolicyEntry", __base__=Model, **policy_fields(*Policy.model_fields))


class ScheduleEntry(_PolicyEntry, CallEntry, CalendarEntry):  # type: ignore[valid-type,misc]
    """A schedule. It has a task or a workflow, and a calendar."""

    name: str | None = Field(None, description="Its name, which is unique across all groups.")
    workflow: str | None = Field(None, description="The workflow to start, in place of a task.")
    schedule: CalendarEntry | Seconds | None = Field(
        None, description="The calendar's keys as one object, or an interval."
    )
    group: str | None = Field(None, description="The group that it belongs to.")
    paused: bool | None = Field(None, description="Pause it. Without this, a pause stays as it is.")


StepEntry = create_model(
    "StepEntry",
    __base__=CallEntry,
    __doc__="A step of a workflow. It has one of task, workflow and wait_for.",
    needs=(list[str] | str | None, Field(None, description="The steps that must end before it.")),
    wait=(Seconds | None, Field(None, description="How long it waits once its needs are met.")),
    map=(str | None, Field(None, description="The step whose result is a list. It runs for each element.")),
    when=(When | None, Field(None, description="How its needs must have ended. The default is succeeded.")),
    workflow=(str | None, Field(None, description="The workflow to run, in place of a task.")),
    wait_for=(str | None, Field(None, description="The event to wait for, in place of a task.")),
    at_most=(PositiveSeconds | None, Field(None, description="Fail if the event has not come by then.")),
    **policy_fields(*StepPolicyKeywords.__annotations__),
)
StepEntries = dict[str, StepEntry | str]  # type: ignore[valid-type]


class WorkflowEntry(Model):
    """A workflow."""

    name: str | None = None
    group: str | None = Field(None, description="The group that it belongs to.")
    steps: StepEntries = Field(description="Each step's keywords, or just its task, by the step's name.")


class ScheduleFile(Model):
    """A file of schedules and workflows, for `celery wheel apply`."""

    model_config = ConfigDict(json_schema_extra={"patternProperties": {r"^(x-|\$)": {}}})

    group: str | Literal[False] | None = Field(None, description="The file's group, or false for none.")
    schedules: dict[str, ScheduleEntry] | list[ScheduleEntry] = Field(default_factory=dict)
    workflows: dict[str, WorkflowEntry] | list[WorkflowEntry] = Field(default_factory=dict)


class Keyword(NamedTuple):
    """What an option or a box needs to know of a field."""

    name: str
    kind: Kind
    help: str
    default: object
    choices: list[str]
    example: object


def file_schema() -> dict[str, Any]:
    """Make the JSON Schema of schedule files, for editors and linters."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **ScheduleFile.model_json_schema()}


@cache
def keywords_in(model: type[Model]) -> dict[str, Keyword]:
    """Describe each field of a model, in their order."""
    keywords = {}
    for name, field in model.model_json_schema()["properties"].items():
        forms = [form for form in field.get("anyOf", [field]) if form.get("type") != "null"]
        form = forms[0] if len(forms) == 1 else {}
        kind = form.get(KIND) or (
            "choice" if "enum" in form else _KINDS_OF_TYPES.get(form.get("type", ""), "json")
        )
        example = next(iter(field.get("examples", ())), None)
        keywords[name] = Keyword(
            name, kind, field.get("description", ""), field.get("default"), form.get("enum", []), example
        )
    return keywords


@cache
def keys_of_kind(*kinds: Kind) -> frozenset[str]:
    """Name the keywords of schedules and steps that are of these kinds."""
    keywords = keywords_in(ScheduleEntry) | keywords_in(StepEntry)
    return frozenset(name for name, keyword in keywords.items() if keyword.kind in kinds)
