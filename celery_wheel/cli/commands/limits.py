"""`celery wheel limits`."""

from dataclasses import asdict

import click

from celery_wheel.base.durations import rough_duration
from celery_wheel.cli.given import current_wheel, json_option
from celery_wheel.cli.output import print_json, print_line, print_table, show_time
from celery_wheel.limits.api import LimitUse


@click.group()
def limits() -> None:
    """Show how each of wheel_limits is used."""


@limits.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the limits, with how many tasks run under each and wait for it."""
    found = current_wheel().limits.list()
    if as_json:
        print_json([asdict(use) for use in found])
    elif found:
        _print_uses(found)
    else:
        print_line("No limits. They are defined in wheel_limits.", err=True)


@limits.command()
@click.argument("name")
@click.option("--limit", type=click.IntRange(1), default=20, help="How many keys and tasks to show.")
@json_option
def show(name: str, limit: int, as_json: bool) -> None:
    """Show a limit's busiest keys, and the tasks that have waited longest for it."""
    calls = current_wheel().limits
    use, keys, waiting = calls.get(name), calls.keys(name, limit=limit), calls.waiting(name, limit=limit)
    if as_json:
        print_json({"limit": asdict(use), "keys": [*map(asdict, keys)], "waiting": [*map(asdict, waiting)]})
        return
    _print_uses([use])
    if use.per and keys:
        print_line("")
        print_table((use.per, "Running", "Waiting"), ((one.key, one.running, one.waiting) for one in keys))
    if waiting:
        print_line("")
        rows = ((one.task_id, one.task, one.key, one.tenant, show_time(one.since)) for one in waiting)
        print_table(("Waiting", "Task", "Key", "Tenant", "Since"), rows)


def _print_uses(uses: list[LimitUse]) -> None:
    print_table(
        ("Name", "Allows", "Running", "Reserved", "Waiting", "Longest wait"),
        (
            (
                *(use.name, use.allows, use.running if use.concurrency else None, use.reserved, use.waiting),
                rough_duration(use.longest_wait_s) if use.waiting else None,
            )
            for use in uses
        ),
    )
