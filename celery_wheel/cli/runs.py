"""`celery wheel runs`."""

from datetime import datetime
from typing import Any

import click

from celery_wheel.base.wording import show_count, time_taken
from celery_wheel.cli.given import current_wheel, json_option, options, page_options, period_options
from celery_wheel.cli.output import print_answer, print_fields, print_json, print_runs
from celery_wheel.runs.rules.states import RUN_STATES, RunState
from celery_wheel.runs.run import Run

_filters = options(
    click.option("--schedule", help="Only the runs of this schedule."),
    click.option("--state", type=click.Choice(RUN_STATES), multiple=True, help="May be repeated."),
    period_options("Due"),
)


@click.group()
def runs() -> None:
    """List, show, cancel and replay runs."""


@runs.command("list")
@_filters
@click.option("--key", help="Only the delays that were given this key.")
@click.option("--oldest-first", is_flag=True)
@page_options
@json_option
def list_(as_json: bool, **filters: Any) -> None:
    """List runs by due time, the latest first."""
    page = current_wheel().runs.list(**filters)
    print_runs(
        page,
        as_json,
        ["id", "state", "task", "schedule or key", "due", "took"],
        lambda run: [run.id, run.state, run.task, run.schedule or run.key, run.due_at, _took(run)],
    )


@runs.command()
@click.argument("id")
@json_option
def show(id: str, as_json: bool) -> None:
    """Show a run, by its id or its task's."""
    run = current_wheel().runs.get(id)
    if as_json:
        print_json(run.to_json())
    else:
        fields = {
            name.removesuffix("_at").replace("_", " ").capitalize(): value
            for name, value in vars(run).items()
        }
        print_fields(fields | {"Took": _took(run)})


@runs.command()
@click.argument("id", required=False)
@click.option("--key", help="The key that the delay was given.")
@click.option(
    "--force", is_flag=True, help="Also if it is being sent, or is running: its task is then stopped."
)
@json_option
def cancel(id: str | None, key: str | None, force: bool, as_json: bool) -> None:
    """Cancel a run, by its id, its task's id or its key. Exits with 1 if it may still run, or has."""
    if (id is None) == (key is None):
        raise click.UsageError("Give either an id or --key.")
    cancelled = current_wheel().cancel(id, key=key, force=force)
    if cancelled:
        text = "Cancelled." if force else "Cancelled. It will never run."
    elif force:
        text = "Not cancelled: no such run is unfinished."
    else:
        text = "Not cancelled: no such run is waiting. For one that is on its way or running, add --force."
    print_answer(as_json, {"cancelled": cancelled}, text)
    click.get_current_context().exit(0 if cancelled else 1)


@runs.command()
@click.argument("ids", nargs=-1)
@click.option(
    "--all", "every", is_flag=True, help="Each run that matches. By default, the failed and lost ones."
)
@_filters
@json_option
def replay(
    ids: tuple[str, ...],
    every: bool,
    schedule: str | None,
    state: tuple[RunState, ...],
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
) -> None:
    """Send finished runs again, with the arguments that they had."""
    if bool(ids) == every or (ids and (schedule or state or since or until)):
        raise click.UsageError("Give either ids, or --all with any filters.")
    api = current_wheel().runs
    if every:
        count = api.replay_all(schedule=schedule, state=state or ("failed", "lost"), since=since, until=until)
    elif len(ids) == 1:
        count = len([api.replay(ids[0])])
    else:
        count = api.replay_many([api.get(id).id for id in ids])
    print_answer(as_json, {"replayed": count}, f"{show_count(count, 'run')} will be sent again.")


def _took(run: Run) -> str | None:
    return time_taken(run.started_at, run.finished_at)
