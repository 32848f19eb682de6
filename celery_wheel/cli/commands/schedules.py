"""`celery wheel schedules`."""

import json
import sys
from datetime import datetime
from typing import Any

import click

from celery_wheel.base.wording import show_count, time_taken
from celery_wheel.calendars import surprises
from celery_wheel.calendars.zones import load_zone
from celery_wheel.cli.commands.apply import apply_file, file_options
from celery_wheel.cli.given import Time, current_wheel, json_option, keyword_option, options
from celery_wheel.cli.output import print_answer, print_fields, print_json, print_line, print_table, show_time
from celery_wheel.contrib.files.entries import keywords_of
from celery_wheel.contrib.files.models import (
    CalendarEntry,
    ScheduleEntry,
    file_schema,
    keys_of_kind,
    keywords_in,
)
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.stored import SCHEDULE_STATES
from celery_wheel.schedules.schedule import Schedule

# `put` takes these as arguments, or has other options that say the same.
_NOT_OPTIONS = ("name", "task", "workflow", "schedule")

filter_options = options(
    click.option("--state", type=click.Choice(SCHEDULE_STATES), help="Only those in this state."),
    click.option("--group", help="Only those of this group."),
    click.option("--task", help="Only those that send this task."),
    click.option("--prefix", help="Only names that begin with this."),
    click.option("--contains", help="Only names that hold this, in any case."),
)
calendar_options = options(*map(keyword_option, keywords_in(CalendarEntry).values()))
keyword_options = options(
    *(keyword_option(one) for one in keywords_in(ScheduleEntry).values() if one.name not in _NOT_OPTIONS)
)
count_option = click.option(
    "--count", "-n", type=click.IntRange(0, 100_000), default=5, help="How many firings to show."
)


@click.group()
def schedules() -> None:
    """List, define and control schedules."""


@schedules.command("list")
@filter_options
@click.option("--after", metavar="NAME", help="Go on after this name.")
@click.option(
    "--limit", type=click.IntRange(min=1), help="The most to list. The default is all, or 100 on a terminal."
)
@json_option
def list_(as_json: bool, after: str | None, limit: int | None, **filters: Any) -> None:
    """List schedules, in the order of their names."""
    if limit is None and not as_json and sys.stdout.isatty():
        limit = 100
    page = current_wheel().schedules.list(after=after, limit=limit, **filters)
    if as_json:
        print_json([schedule.to_json(upcoming=1) for schedule in page])
    elif page:
        rows = ((one.name, one.task, one.describe(), one.state, one.next_run_at, one.fired) for one in page)
        print_table(("Name", "Task", "When", "State", "Next", "Fired"), rows)
    else:
        print_line("No schedules.", err=True)
    if page.next:
        print_line(f"There are more. Raise --limit, or go on with --after {page.next!r}.", err=True)


@schedules.command()
@click.argument("name")
@count_option
@json_option
def show(name: str, count: int, as_json: bool) -> None:
    """Show a schedule's definition, its state, its next firings and how its latest runs went."""
    schedule, history = current_wheel().schedules.get(name), current_wheel().schedules.history(name)
    known = schedule.to_json(count)
    if as_json:
        print_json({**known, "history": history.to_json()})
        return
    keywords = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in (known["definition"] or {}).items()
        if key not in ("name", "task", "schedule", "group", "paused")
    }
    print_fields(
        {
            "name": name,
            "task": schedule.task,
            "when": schedule.describe(),
            **keywords,
            "group": "(defined in code)" if schedule.in_code else schedule.group,
            "state": schedule.state,
            "note": schedule.note,
            "error": schedule.error or schedule.stored.corruption(),
            "next": schedule.upcoming(count),
            "last": schedule.last_run_at,
            "last success": history.last_succeeded_at,
            "runs take": history.describe_duration(),
            "so far": f"{schedule.fired:,} fired, {schedule.missed:,} missed, {schedule.skipped:,} skipped",
            "changed": schedule.changed_at,
        }
    )
    if history.runs:
        print_line("")
        rows = (
            (run.due_at, run.state, time_taken(run.started_at, run.finished_at), run.id)
            for run in history.runs
        )
        print_table(("Due", "State", "Took", "Run"), rows)


@schedules.command()
@click.argument("name")
@click.argument("task")
@keyword_options
@json_option
def put(name: str, as_json: bool, **given: Any) -> None:
    """Create a schedule, or replace the whole of its definition. A TIME may also be a duration, as +2h."""
    schedule = current_wheel().schedules.put(name, **_keywords(given))
    _report(schedule, "Stored", as_json)
    for surprise in surprises(schedule.calendar):
        print_line(f"Note: {surprise}", err=True)


@schedules.command()
@calendar_options
@click.option("--after", type=Time(), help="Begin from this time, not now.")
@count_option
@json_option
def preview(after: datetime | None, count: int, as_json: bool, **given: Any) -> None:
    """Put a calendar in words, with its next firings. It needs no database."""
    wheel = current_wheel()
    calendar = Drafter(wheel.context).calendar(_keywords(given)["schedule"])
    upcoming, notes = wheel.upcoming(calendar, after, count), list(surprises(calendar))
    if as_json:
        print_json({"when": calendar.describe(), "tz": calendar.zone, "upcoming": upcoming, "notes": notes})
    else:
        print_fields({"when": calendar.describe(), "tz": calendar.zone, "next": upcoming, "note": notes})


@schedules.command()
@click.argument("name")
@click.option("--note", default="", help="Why, for whoever finds it paused.")
@json_option
def pause(name: str, note: str, as_json: bool) -> None:
    """Stop a schedule from firing. The pause outlives edits and deploys."""
    _report(current_wheel().schedules.pause(name, note), "Paused", as_json)


@schedules.command()
@click.argument("name")
@json_option
def resume(name: str, as_json: bool) -> None:
    """Let a schedule fire again. What fell due during the pause is skipped."""
    _report(current_wheel().schedules.resume(name), "Resumed", as_json)


@schedules.command()
@click.argument("name")
@json_option
def trigger(name: str, as_json: bool) -> None:
    """Run a schedule now, without moving its next occurrence."""
    run = current_wheel().schedules.trigger(name)
    print_answer(as_json, run.to_json(), f"Triggered {name!r} as run {run.id}.")


@schedules.command()
@click.argument("name")
@click.option(
    "--start", "--from", type=Time(), required=True, help="As 2030-01-31T09:00, or 2d for two days ago."
)
@click.option("--end", "--to", type=Time(), default="now", help="The default is now.")
@json_option
def backfill(name: str, start: datetime, end: datetime, as_json: bool) -> None:
    """Send a schedule's past occurrences. Any that is still in the history is not sent again."""
    added = current_wheel().schedules.backfill(name, start, end)
    print_answer(as_json, {"name": name, "added": added}, f"Added {show_count(added, 'run')} of {name!r}.")


@schedules.command()
@click.argument("name")
@json_option
def delete(name: str, as_json: bool) -> None:
    """Delete a schedule, and cancel the runs that it has yet to send."""
    current_wheel().schedules.delete(name)
    print_answer(as_json, {"deleted": name}, f"Deleted {name!r}.")


@schedules.command()
@click.argument("group")
@file_options
def sync(**given: Any) -> None:
    """Make GROUP equal to the schedules in FILE. Its others are deleted."""
    apply_file(prune=True, **given)


@schedules.command()
def schema() -> None:
    """Print the JSON Schema of schedule files, for editors and linters."""
    click.echo(json.dumps(file_schema(), indent=2))


def _keywords(given: dict[str, Any]) -> dict[str, Any]:
    entry = {key: value for key, value in given.items() if value is not None and value is not False}
    for key in entry.keys() & keys_of_kind("time"):
        entry[key] = Time(given["tz"], ahead=True).convert(entry[key], None, None)
    if "once" in entry and "tz" in entry:
        # Beside a zone, a time must have that zone's offset.
        entry["once"] = entry["once"].astimezone(load_zone(entry["tz"]))
    return keywords_of(entry)


def _report(schedule: Schedule, done: str, as_json: bool) -> None:
    at = schedule.next_run_at
    outlook = f"It next fires at {show_time(at)}" if at else f"It is {schedule.state}"
    print_answer(as_json, schedule.to_json(), f"{done} {schedule.name!r}: {schedule.describe()}. {outlook}.")
