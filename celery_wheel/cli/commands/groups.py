"""`celery wheel groups`."""

from collections.abc import Mapping
from typing import Any

import click

from celery_wheel.base.wording import show_count
from celery_wheel.cli.given import current_wheel, json_option
from celery_wheel.cli.output import print_answer, print_fields, print_json
from celery_wheel.groups.api import Group


@click.group()
def groups() -> None:
    """Count and erase all that a group has."""


@groups.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Count a group's schedules, workflows and runs."""
    group = current_wheel().groups.get(name)
    if as_json:
        print_json(group.to_json())
    else:
        _print_group(group)


@groups.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def delete(name: str, yes: bool, as_json: bool) -> None:
    """Delete a group's schedules and workflows, cancel its unfinished work, and erase its history."""
    api = current_wheel().groups
    if not yes:
        if as_json:
            raise click.UsageError("With --json nothing can be asked, so add --yes.")
        _print_group(api.get(name))
        click.confirm("Erase all of this? It cannot be undone.", abort=True)
    done = api.delete(name).to_json()
    counts = (show_count(count, noun.removesuffix("s").replace("_", " ")) for noun, count in done.items())
    print_answer(as_json, done, f"Erased {', '.join(counts)}.")


def _print_group(group: Group) -> None:
    print_fields(
        {
            "Group": group.name,
            "Schedules": group.schedules,
            "Workflows": group.workflows,
            "Runs": _by_state(group.runs),
            "Workflow runs": _by_state(group.workflow_runs),
        }
    )


def _by_state(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items()) or "0"
