"""`celery wheel holds`."""

from datetime import datetime
from functools import partial
from typing import Any

import click

from celery_wheel.base.wording import show_count
from celery_wheel.cli.given import Time, current_wheel, json_option, options
from celery_wheel.cli.output import print_answer, print_json, print_line, print_table, show_time


def _only_one(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> str | None:
    """Refuse a repeated option. click would keep the last, and the others would seem to be held too."""
    if len(given) > 1:
        raise click.BadParameter("a hold is on one thing. Run the command for each.")
    return next(iter(given), None)


_name = partial(click.option, multiple=True, callback=_only_one)
_target = options(
    _name("--group", help="All the work of this group."),
    _name("--task", help="All the runs of this task."),
    _name("--queue", help="All that would be sent to this queue."),
    click.option("--everything", is_flag=True, help="All work that the store sends."),
)


@click.group()
def holds() -> None:
    """Stop the sending of some work for a while, and drop none of it."""


@holds.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the holds that are in force."""
    found = current_wheel().holds()
    if as_json:
        print_json([hold.to_json() for hold in found])
    elif found:
        rows = ((hold.id, hold, hold.created_at, hold.until, hold.note) for hold in found)
        print_table(("Id", "On", "Since", "Until", "Note"), rows)
    else:
        print_line("No holds.", err=True)


@holds.command()
@_target
@click.option(
    "--until", type=Time(ahead=True), help="When it ends by itself: a time, or a duration such as 2h."
)
@click.option("--note", default="", help="Why, for whoever finds it.")
@json_option
def add(until: datetime | None, note: str, as_json: bool, **target: Any) -> None:
    """Hold the work of a group, a task or a queue, or everything."""
    hold = current_wheel().hold(**target, until=until, note=note)
    end = show_time(hold.until) if hold.until else "it is released"
    print_answer(as_json, hold.to_json(), f"Holding {hold} until {end}.")


@holds.command()
@click.argument("id", required=False)
@_target
@json_option
def release(id: str | None, as_json: bool, **target: Any) -> None:
    """End one hold by its id, or all those on one thing. Exits with 1 if there was none."""
    wheel = current_wheel()
    released = wheel.release(id, **target)
    text = f"Released {released[0]}." if released else "There is no such hold."
    if others := len(wheel.holds()):
        text += f" Still in force: {show_count(others, 'hold')}."
    print_answer(as_json, {"released": [hold.to_json() for hold in released]}, text)
    click.get_current_context().exit(0 if released else 1)
