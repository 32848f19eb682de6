"""`celery wheel export`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from celery_wheel.base.process.collector import collector_paused
from celery_wheel.base.wording import show_count
from celery_wheel.cli.commands.apply import format_option
from celery_wheel.cli.commands.schedules import filter_options
from celery_wheel.cli.given import current_wheel
from celery_wheel.cli.output import print_line, progress
from celery_wheel.contrib import files
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.schedules.schedule import Schedule


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True), default="-")
@filter_options
@format_option
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@collector_paused()
def export(file: str, format: files.Format | None, as_json: bool, **filters: Any) -> None:
    """Write stored schedules and workflows to FILE, or to stdout, in the form that `apply` reads."""
    format = "json" if as_json else format or ("yaml" if file == "-" else files.format_of(file))
    entries, left_out = {}, Counter[str]()
    with progress("Exporting") as progressed:
        for schedule in current_wheel().schedules.scan(**filters):
            if reason := _why_left_out(schedule, filters["state"]):
                left_out[reason] += 1
            else:
                entries[schedule.name] = files.file_entry(schedule)
            progressed(1)

    workflows = _workflows(entries, filters)
    everything = [*entries.values(), *workflows.values()]

    # Only a file with the whole of a group may name it, or applying it with --prune would delete the rest.
    group = filters.pop("group")
    groups = {entry.get("group") for entry in everything} or {group}
    is_whole = len(groups) == 1 and not any(filters.values()) and group != CODE_GROUP
    group = groups.pop() if is_whole else None
    if group is not None:
        for entry in everything:
            del entry["group"]

    data = files.write_file(
        {"schedules": entries} | ({"workflows": workflows} if workflows else {}), format, group
    ).encode()
    if file == "-":
        click.echo(data, nl=False)
    else:
        try:
            Path(file).write_bytes(data)
        except OSError as error:
            raise click.FileError(file, error.strerror) from None
        besides = f" and {show_count(len(workflows), 'workflow')}" if workflows else ""
        print_line(f"Wrote {show_count(len(entries), 'schedule')}{besides} to {file}.", err=True)
    for reason, count in left_out.items():
        print_line(f"Left out {show_count(count, 'schedule')}: {reason}.", err=True)


def _workflows(schedules: dict[str, Any], filters: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Export all workflows, those of the group, or with any other filter those that the exported schedules start."""
    wheel, started = current_wheel(), {entry.get("workflow") for entry in schedules.values()}
    is_narrowed = any(value for name, value in filters.items() if name != "group")
    return {
        one.name: ({"group": one.group} if one.group else {}) | {"steps": one.steps}
        for one in (wheel.workflows.list() if wheel.context.settings.url else ())
        if one.group != CODE_GROUP
        and (one.name in started if is_narrowed else filters["group"] in (None, one.group))
    }


def _why_left_out(schedule: Schedule, wanted_state: str | None) -> str | None:
    if schedule.group == CODE_GROUP:
        return "defined in code"
    if schedule.is_followed:
        return "followed from django-celery-beat"
    if schedule.stored.corruption():
        return "unreadable (see `schedules list --state flagged`)"
    if schedule.state == "finished" != wanted_state:
        return "finished, and would run again in another store (--state finished writes them)"
    return None
