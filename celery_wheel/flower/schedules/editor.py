"""The editor of a schedule. It has a box for each keyword of the model, and saves only those that were changed."""

from collections.abc import Collection, Mapping
from datetime import tzinfo
from functools import cache
from typing import Any
from zoneinfo import available_timezones

from celery_wheel.api import Wheel
from celery_wheel.base.durations import duration_us, format_duration
from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError
from celery_wheel.base.instants import read_local_instant, to_datetime
from celery_wheel.base.priority import PRIORITY_NAMES
from celery_wheel.base.wording import relative_time
from celery_wheel.calendars import surprises, zone_name
from celery_wheel.calendars.zones import load_zone
from celery_wheel.contrib.files import file_entry
from celery_wheel.contrib.files.entries import CALENDAR_KINDS, keywords_of
from celery_wheel.contrib.files.models import CalendarEntry, Keyword, ScheduleEntry, keywords_in
from celery_wheel.flower.web.dialogs import Box, Done, Fragment, ask, read_json
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.flower.web.view import readable_json
from celery_wheel.runs.rules.record import task_of_workflow
from celery_wheel.schedules.applying import refuse_if_read_only
from celery_wheel.schedules.blackouts.lookup import with_stored_blackouts
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import calendar_text, read_calendar
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.schedules.schedule import Schedule

routes = Routes()

# The text of each box, by its name.
Typed = Mapping[str, str]

_KEYWORDS = keywords_in(ScheduleEntry)
_CALENDAR_OPTIONS = [name for name in CalendarEntry.model_fields if name not in CALENDAR_KINDS]
# The boxes `kind` and `when` stand for whichever of the calendar's kinds is chosen.
_CALENDAR_BOXES = ("kind", "when", *_CALENDAR_OPTIONS)
_OTHER_BOXES = ("task", "args", "kwargs", "options", *Policy.model_fields)


@routes.page("/new-schedule", "/schedules/{name}/edit")
def editor(wheel: Wheel, name: str | None = None) -> Json:
    found = None if name is None else wheel.schedules.get(name)
    if found:
        refuse_if_read_only(found.stored)
    texts = _texts(entry_of(found) if found else {})
    boxes = {key: _box(_KEYWORDS[key], texts[key]) for key in (*_CALENDAR_OPTIONS, *_OTHER_BOXES)}
    tasks = sorted(task for task in wheel.app.tasks if not task.startswith("celery."))
    tasks += [task_of_workflow(one.name) for one in wheel.workflows.list()]
    examples = "; ".join(
        f"{kind}: {_text(_KEYWORDS[kind], _KEYWORDS[kind].example)}" for kind in CALENDAR_KINDS
    )
    first = [
        *([] if found else [Box("name", "Name", help=_KEYWORDS["name"].help)]),
        boxes.pop("task")._replace(choices=tasks),
        Box("kind", "Calendar", texts["kind"], "select", choices=CALENDAR_KINDS),
        Box("when", "When", texts["when"], help=examples),
        boxes.pop("tz")._replace(
            label="Time zone", placeholder=zone_name(wheel.app.timezone), choices=_zones()
        ),
    ]
    values = {"name": name, "version": found.version, "was": texts} if found else {}
    return {"name": name, "boxes": [*first, *boxes.values()], "values": values}


@routes.action("/schedules/preview", changes=False)
def preview(
    wheel: Wheel,
    /,
    name: str = "",
    version: str | None = None,
    was: dict[str, str] | None = None,
    **boxes: Any,
) -> Fragment:
    """Show when the schedule would fire if it were saved now."""
    typed = _normalised(boxes)
    found = None if version is None else wheel.schedules.get(name)
    outcome = _outcome(wheel, name.strip(), found, typed, was) if typed["when"].strip() else None
    shown = {
        "schedule": outcome,
        "zone": _zone(wheel, typed),
        "notes": outcome and surprises(outcome.calendar),
    }
    return Fragment("schedules/preview", shown)


@routes.action("/schedules/save")
def save(
    wheel: Wheel,
    /,
    name: str = "",
    version: str | None = None,
    was: dict[str, str] | None = None,
    agreed_overdue: bool = False,
    confirmed: bool = False,
    **boxes: Any,
) -> Done | Fragment:
    """Create a schedule, or with the `version` and the boxes as they `was` opened, change what was edited."""
    typed = _normalised(boxes)
    again = {**typed, "name": name, "version": version, "was": was}
    try:
        found = None if version is None else wheel.schedules.get(name)
        changed = _changed(typed, was)
        if found and found.version != version:
            return _ask_about_conflict(found, changed, was, again)
        name = name if found else name.strip()
        outcome = _outcome(wheel, name, found, typed, was)
        first, now = outcome.next_run_at, to_datetime(outcome.read_us)
        if first and first < now and not agreed_overdue and not changed.isdisjoint(_CALENDAR_BOXES):
            lines = [f"It was due {relative_time(first, now)}, so it would run at once."]
            return ask(f"Run {name} at once?", lines, "Save", again | {"agreed_overdue": True})
        keywords = _keywords(wheel, typed, changed)
        if found:
            wheel.schedules.update(name, if_version=version, **keywords)
        else:
            wheel.schedules.create(name, **keywords)
    except NotFoundError:
        raise ConflictError(f"Nothing was saved: {name} has been deleted since you opened it.") from None
    except (InvalidError, ConflictError) as error:
        field = getattr(error, "field", "name")
        is_calendar = field in (*CALENDAR_KINDS, "schedule")
        raise InvalidError(
            str(error), "when" if is_calendar else "task" if field == "workflow" else field
        ) from None
    return Done(f"Saved {name}." if changed else f"Nothing of {name} was changed.", go_to=("schedules", name))


def entry_of(found: Schedule) -> Json:
    """Give a schedule's keys as a file has them. Of a corrupt row only the task is known, and an edit mends it."""
    return ({} if found.stored.corruption() else file_entry(found)) | {"task": found.task}


def _ask_about_conflict(found: Schedule, mine: Collection[str], was: Typed | None, again: Json) -> Fragment:
    theirs = _changed(_normalised(_texts(entry_of(found))), was)
    lines = [
        f"Since you opened it, someone else has changed {', '.join(sorted(theirs)) or 'it'}. Nothing was saved.",
        f"You changed {', '.join(sorted(mine)) or 'nothing'}. Saving puts only that on top of their version.",
    ]
    return ask(f"Conflict: {found.name}", lines, "Save my changes", again | {"version": found.version})


def _outcome(wheel: Wheel, name: str, found: Schedule | None, typed: Typed, was: Typed | None) -> Schedule:
    """Work out, without storing it, a schedule that fires just as the saved one would."""
    timing = {*_CALENDAR_BOXES, *Policy.model_fields}
    keywords = found.to_dict() if found and not found.stored.corruption() else {}
    keywords = {key: value for key, value in keywords.items() if key in (*timing, "schedule")}
    keywords |= _keywords(wheel, typed, _changed(typed, was) & timing)
    name = name or "unnamed"
    # The task has no bearing on the times, and may not have been typed yet.
    draft = Drafter(wheel.context).draft_named(name, keywords | {"task": "any", "external": True})
    calendar = with_stored_blackouts(wheel.context, read_calendar(draft.definition.calendar))
    draft = draft._replace(definition=draft.definition._replace(calendar=calendar_text(calendar)))
    now_us = wheel.context.store.now_us()
    return Schedule(
        found.stored.edit(draft, now_us) if found else StoredSchedule.create(draft, now_us), now_us
    )


def _keywords(wheel: Wheel, typed: Typed, names: Collection[str]) -> Json:
    """Read these boxes into keywords of `put`. An empty box gives None, and the calendar is read as a whole."""
    zone = _zone(wheel, typed)
    entry = {name: _value(_KEYWORDS[name], typed[name], zone) for name in _OTHER_BOXES if name in names}
    keywords = entry | keywords_of(entry)
    del keywords["schedule"]
    if any(name in names for name in _CALENDAR_BOXES):
        if (kind := typed["kind"]) not in CALENDAR_KINDS or not typed["when"].strip():
            raise InvalidError("Say when it should fire.", "when")
        spec = {name: _value(_KEYWORDS[name], typed[name], zone) for name in _CALENDAR_OPTIONS}
        if kind in ("once", "solar", "every") and not (spec["relative"] or spec["exclude"]):
            # These have no zone of their own. The box still says how times are typed and shown.
            del spec["tz"]
        keywords["schedule"] = spec | {kind: _value(_KEYWORDS[kind], typed["when"], zone)}
    return keywords


def _value(keyword: Keyword, text: str, zone: tzinfo) -> object:
    if not text.strip():
        return None
    match keyword.kind:
        case "flag":
            return True
        case "json":
            return read_json(text, keyword.name)
        case "time":
            if ":" not in text:
                raise InvalidError("Give a date and a time of day, such as 2030-01-31 09:00.", keyword.name)
            return read_local_instant(text, zone, keyword.name).astimezone(zone)
    return text.strip()


def _texts(entry: Json) -> dict[str, str]:
    kind = next((kind for kind in CALENDAR_KINDS if kind in entry), CALENDAR_KINDS[0])
    texts = {name: _text(_KEYWORDS[name], entry.get(name)) for name in (*_CALENDAR_OPTIONS, *_OTHER_BOXES)}
    return texts | {"kind": kind, "when": _text(_KEYWORDS[kind], entry.get(kind))}


def _text(keyword: Keyword, value: object) -> str:
    if keyword.kind == "choice":
        return str(value or keyword.default or keyword.choices[0])
    if value is None or value is False:
        return ""
    if keyword.kind == "flag":
        return "on"
    if keyword.kind == "text" and isinstance(value, list):
        return ", ".join(value)
    if keyword.kind == "duration":
        return format_duration(duration_us(value))
    return value if isinstance(value, str) else readable_json(value)


def _box(keyword: Keyword, text: str) -> Box:
    controls: Json = {"choice": "select", "flag": "checkbox", "json": "json"}
    return Box(
        keyword.name,
        keyword.name.replace("_", " ").capitalize(),
        text,
        "lines" if keyword.name == "description" else controls.get(keyword.kind, "line"),
        keyword.help,
        _text(keyword, keyword.example or keyword.default),
        PRIORITY_NAMES if keyword.kind == "priority" else keyword.choices,
    )


def _changed(typed: Typed, was: Typed | None) -> set[str]:
    before = _normalised(was or {})
    return {name for name, text in typed.items() if was is None or text != before[name]}


def _normalised(boxes: Mapping[str, object]) -> dict[str, str]:
    """Give the text of every box, with the line ends that a browser makes of it."""
    names = (*_CALENDAR_BOXES, *_OTHER_BOXES)
    return {name: str(boxes.get(name, "")).replace("\r\n", "\n").replace("\r", "\n") for name in names}


def _zone(wheel: Wheel, typed: Typed) -> tzinfo:
    return load_zone(typed["tz"].strip() or zone_name(wheel.app.timezone))


@cache
def _zones() -> list[str]:
    return sorted(available_timezones())
