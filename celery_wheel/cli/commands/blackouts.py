"""`celery wheel blackouts`."""

import click

from celery_wheel.cli.given import current_wheel, json_option
from celery_wheel.cli.output import print_answer, print_json, print_line, print_table


@click.group()
def blackouts() -> None:
    """List and edit the named periods that schedules exclude."""


@blackouts.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the blackouts, with their periods."""
    found = [blackout.to_json() for blackout in current_wheel().blackouts.list()]
    if as_json:
        print_json(found)
    elif found:
        rows = ((one["name"], *period) for one in found for period in one["periods"] or [["", ""]])
        print_table(("Name", "From", "To"), rows)
    else:
        print_line("No blackouts.", err=True)


@blackouts.command()
@click.argument("name")
@click.argument("periods", nargs=-1)
@json_option
def put(name: str, periods: tuple[str, ...], as_json: bool) -> None:
    """Create a blackout, or replace all of its periods.

    A period is a date, or START/END with two dates, as 2030-12-24/2030-12-26, or with two times that have offsets.
    """
    blackout = current_wheel().blackouts.put(name, list(periods))
    print_answer(as_json, blackout.to_json(), f"Stored the blackout {name!r}.")


@blackouts.command()
@click.argument("name")
@json_option
def delete(name: str, as_json: bool) -> None:
    """Delete a blackout that no schedule excludes."""
    current_wheel().blackouts.delete(name)
    print_answer(as_json, {"deleted": name}, f"Deleted the blackout {name!r}.")
