"""`celery wheel export`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from celery_wheel.cli.apply import format_option
from celery_wheel.cli.output import current_wheel, print_line, progress, show_count
from celery_wheel.cli.schedules import filter_options
from celery_wheel.client.schedule import Schedule
from celery_wheel.contrib import files
from celery_wheel.core.definition import CODE_GROUP
from celery_wheel.process.collector import collector_paused


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True), default="-")
@filter_options
@format_option
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@collector_paused()
def export(file: str, format: files.Format | None, as_json: bool, **filters: Any) -> None:
    """Write stored schedules to FILE, or to stdout, in the form that `apply` reads."""
    format = "json" if as_json else format or ("yaml" if file == "-" else files.format_of(file))
    entries, left_out = {}, Counter[str]()
    with progress("Exporting") as progressed:
        for schedule in current_wheel().schedules.scan(**filters):
            if reason := _why_left_out(schedule, filters["state"]):
                left_out[reason] += 1
            else:
                entries[schedule.name] = files.file_entry(schedule)
            progressed(1)

    # Only a file with the whole of a group may name it, or applying it with --prune would delete the rest.
    group = filters.pop("group")
    groups = {entry.get("group") for entry in entries.values()} or {group}
    is_whole = len(groups) == 1 and not any(filters.values()) and group != CODE_GROUP
    group = groups.pop() if is_whole else None
    if group is not None:
        for entry in entries.values():
            del entry["group"]

    data = files.write_file({"schedules": entries}, format, group).encode()
    if file == "-":
        click.echo(data, nl=False)
    else:
        try:
            Path(file).write_bytes(data)
        except OSError as error:
            raise click.FileError(file, error.strerror) from None
        print_line(f"Wrote {show_count(len(entries), 'schedule')} to {file}.", err=True)
    for reason, count in left_out.items():
        print_line(f"Left out {show_count(count, 'schedule')}: {reason}.", err=True)


def _why_left_out(schedule: Schedule, wanted_state: str | None) -> str | None:
    if schedule.group == CODE_GROUP:
        return "defined in code"
    if schedule.stored.spoilage():
        return "unreadable (see `schedules list --state flagged`)"
    if schedule.state == "finished" != wanted_state:
        return "finished, and would run again in another store (--state finished writes them)"
    return None
