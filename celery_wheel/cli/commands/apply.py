"""`celery wheel apply`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from celery_wheel.base.errors import ConflictError, InvalidError
from celery_wheel.base.process.collector import collector_paused
from celery_wheel.cli.given import current_wheel, json_option, options
from celery_wheel.cli.output import as_text, print_json, print_line, progress
from celery_wheel.contrib import files
from celery_wheel.schedules.schedule import Changes, Schedule
from celery_wheel.workflows.applying import WorkflowChanges

format_option = click.option(
    "--format",
    type=click.Choice(files.FORMATS),
    help="The default is what the file's name ends in, or for - YAML.",
)


file_options = options(
    click.argument("file", type=click.File("rb")),
    click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing."),
    click.option("--adopt", is_flag=True, help="Take over schedules of these names from other groups."),
    format_option,
    json_option,
)


@click.command()
@file_options
@click.option("--prune", is_flag=True, help="Also delete what is in the file's group and not in the file.")
@click.option(
    "--group", help="The group of the file's schedules. The default is the one it names, or its path."
)
def apply(**given: Any) -> None:
    """Store the schedules and workflows of a YAML, TOML or JSON file, all or none. FILE may be - for stdin."""
    apply_file(**given)


@collector_paused()
def apply_file(
    file: BinaryIO,
    *,
    group: str | None,
    prune: bool,
    dry_run: bool,
    adopt: bool,
    format: files.Format | None,
    as_json: bool,
) -> None:
    wheel = current_wheel()
    wheel.context.store  # noqa: B018 - without one, that is the error to report
    name = getattr(file, "name", "<stdin>")
    is_piped = name == "<stdin>"
    data = file.read(files.LARGEST_FILE_BYTES + 1)
    format = format or ("yaml" if is_piped else files.format_of(name))
    default_group = None if is_piped else _group_of(Path(name))
    try:
        with progress(f"Reading {name}"):
            contents = files.read_file(wheel.context, data, name, format, group, default_group)
    except files.FileError as error:
        raise click.ClickException("\n".join(map(as_text, error.lines))) from None
    if prune and contents.group is None:
        raise InvalidError(f"{name} forms no group, so there is none to prune. Name one with its key group.")
    pruned = contents.group if prune else None
    workflows = WorkflowChanges(wheel.context, contents.workflows, pruned, adopt, dry_run)
    try:
        with progress("Comparing" if dry_run else "Storing", len(contents.schedules)) as progressed:
            changes = wheel.schedules.apply(
                contents.schedules,
                prune=pruned,
                adopt=adopt,
                dry_run=dry_run,
                progressed=progressed,
                also=workflows.apply if contents.workflows or pruned else None,
            )
    except ConflictError as error:
        raise ConflictError(f"{name}: {error}") from None
    if as_json:
        print_json(
            {
                "group": contents.group,
                "dry_run": dry_run,
                **_changes_json(changes),
                "workflows": workflows.names,
            }
        )
    else:
        _print_workflows(workflows)
        _print_changes(changes, dry_run)


def _group_of(path: Path) -> str:
    """Name a file's group after its path from where the app is imported, which is the same in each checkout."""
    app_name = click.get_current_context().find_root().params.get("app")
    module = sys.modules.get(str(app_name).replace(":", ".").partition(".")[0])
    home = next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None))
    root = (Path(home).parent if home else Path.cwd()).resolve()
    # The file's own link is not followed: in a Kubernetes volume its target changes with each edit.
    path = path.parent.resolve() / path.name
    return f"file:{(path.relative_to(root) if path.is_relative_to(root) else path).as_posix()}"


def _changes_json(changes: Changes) -> dict[str, Any]:
    return {
        **changes.names(),
        "differences": {
            new.name: {key: {"old": was, "new": now} for key, was, now in _differences(old, new)}
            for old, new in changes.updated
        },
    }


def _print_workflows(changes: WorkflowChanges) -> None:
    for kind, sign, color in (("created", "+", "green"), ("updated", "~", "yellow"), ("deleted", "-", "red")):
        for name in changes.names[kind]:
            version = f": version {changes.stored[name].version}" if name in changes.stored else ""
            print_line(f"{sign} workflow {name}{version}", color)
    if any(changes.names.values()):
        print_line(
            f"Workflows: {', '.join(f'{len(some):,} {kind}' for kind, some in changes.names.items())}."
        )


def _print_changes(changes: Changes, dry_run: bool) -> None:
    """Print what changed. A dry run lists it all, but otherwise a long list would only hide the last line."""
    most = None if dry_run else 50
    for schedule in changes.created[:most]:
        print_line(f"+ {schedule.name}: {schedule.task}, {schedule.describe()}", "green")
    for old, new in changes.updated[:most]:
        print_line(f"~ {new.name}", "yellow")
        for key, was, now in _differences(old, new):
            print_line(f"    {key}: {_shown(was)} -> {_shown(now)}")
    for schedule in changes.deleted[:most]:
        print_line(f"- {schedule.name}", "red")
    if most and max(len(changes.created), len(changes.updated), len(changes.deleted)) > most:
        print_line(f"Only the first {most} of each kind are listed.")
    counts = ", ".join(f"{len(some):,} {kind}" for kind, some in vars(changes).items())
    print_line(f"Dry run, so nothing was changed. There would be {counts}." if dry_run else f"{counts}.")


def _differences(old: Schedule, new: Schedule) -> Iterator[tuple[str, Any, Any]]:
    was, now = {} if old.stored.corruption() else files.file_entry(old), files.file_entry(new)
    for key in was | now:
        if _shown(was.get(key)) != _shown(now.get(key)):
            yield key, was.get(key), now.get(key)


def _shown(value: object) -> str:
    return "(unset)" if value is None else json.dumps(value, ensure_ascii=False)
