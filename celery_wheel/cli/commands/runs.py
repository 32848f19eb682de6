"""`celery wheel runs`."""

import shlex
from typing import Any

import click

from celery_wheel.base.errors import WheelError
from celery_wheel.base.records import public_fields
from celery_wheel.base.wording import show_count, time_taken
from celery_wheel.cli.given import current_wheel, json_option, options, page_options, period_options
from celery_wheel.cli.output import print_answer, print_fields, print_json, print_line, print_runs
from celery_wheel.context import Context
from celery_wheel.interception import canceller
from celery_wheel.runs.details import RunDetails
from celery_wheel.runs.rules.states import RUN_STATES, RunState
from celery_wheel.runs.run import Attempt, Run
from celery_wheel.runs.sql import delays

_owners = options(
    click.option("--schedule", help="Only the runs of this schedule."),
    click.option("--group", help="Only the runs of this group."),
    click.option("--task", help="Only the runs of this task."),
)
_filters = options(
    _owners,
    click.option("--state", type=click.Choice(RUN_STATES), multiple=True, help="May be repeated."),
    period_options("Due"),
)


@click.group()
def runs() -> None:
    """List, count, show, cancel and replay runs."""


@runs.command("list")
@_filters
@click.option("--key", help="Only the delays that were given this key.")
@click.option("--oldest-first", is_flag=True, help="Begin with the run that was due first.")
@page_options
@json_option
def list_(as_json: bool, **filters: Any) -> None:
    """List runs by due time, the latest first."""
    page = current_wheel().runs.list(**filters)
    print_runs(
        page,
        as_json,
        ["id", "state", "task", "schedule or key", "due", "took"],
        lambda run: [
            run.id,
            "held" if run.is_held else run.state,
            run.task,
            run.schedule or run.key,
            run.due_at,
            _took(run),
        ],
    )


@runs.command()
@_filters
@json_option
def count(as_json: bool, **filters: Any) -> None:
    """Count runs, by state."""
    counts = current_wheel().runs.count(**filters)
    text = ", ".join(f"{number:,} {state}" for state, number in counts.items())
    print_answer(as_json, {"counts": counts}, text or "There are no such runs.")


@runs.command()
@click.argument("id")
@json_option
def show(id: str, as_json: bool) -> None:
    """Show a run with its arguments and attempts, by its id or its task's."""
    wheel = current_wheel()
    details = RunDetails.of(wheel.context, wheel.runs.get(id))
    if as_json:
        print_json(details.to_json())
        return
    arguments = {"Args": details.args, "Kwargs": details.kwargs}
    print_fields(_labelled(details.run) | {label: str(value) for label, value in arguments.items() if value})
    for attempt in details.attempts:
        fields = _labelled(attempt)
        lines = str(fields.pop("Traceback") or "").splitlines()
        print_line("")
        print_fields({"Attempt": fields.pop("Number"), **fields, "Traceback": lines})


@runs.command()
@click.argument("id", required=False)
@click.option("--key", help="The key that the delay was given.")
@click.option(
    "--force", is_flag=True, help="Also if it is being sent, or is running: its task is then stopped."
)
@click.option("--waiting", is_flag=True, help="Every delay and countdown that waits in the store.")
@click.option("--queue", "queues", multiple=True, help="With --waiting, only this queue. May be repeated.")
@_owners
@json_option
def cancel(
    id: str | None,
    key: str | None,
    force: bool,
    waiting: bool,
    queues: tuple[str, ...],
    as_json: bool,
    **owners: Any,
) -> None:
    """Cancel a run by its id, its task's id or its key, or all those of a schedule, group or task.

    For one run, exits with 1 if it may still run, or has.
    """
    by_owner = any(name is not None for name in owners.values())
    if (id is not None) + (key is not None) + waiting + by_owner != 1:
        raise click.UsageError(
            "Give either an id or --key, or --waiting, or any of --schedule, --group and --task."
        )
    if force if waiting else queues:
        raise click.UsageError("--queue goes only with --waiting, and --force only without it.")
    if waiting or by_owner:
        wheel = current_wheel()
        count = (
            canceller(wheel.context).cancel_waiting(queues)
            if waiting
            else wheel.runs.cancel_all(force=force, **owners)
        )
        print_answer(as_json, {"cancelled": count}, f"Cancelled {show_count(count, 'run')}.")
        return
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
    ids: tuple[str, ...], every: bool, state: tuple[RunState, ...], as_json: bool, **filters: Any
) -> None:
    """Send finished runs again, with the arguments that they had."""
    if bool(ids) == every or (ids and (state or any(filters.values()))):
        raise click.UsageError("Give either ids, or --all with any filters.")
    api = current_wheel().runs
    if every:
        count = api.replay_all(state=state or ("failed", "lost"), **filters)
    elif len(ids) == 1:
        count = len([api.replay(ids[0])])
    else:
        count = api.replay_many([api.get(id).id for id in ids])
    print_answer(as_json, {"replayed": count}, f"{show_count(count, 'run')} will be sent again.")


def mention_stored_tasks(app: Any, purged: list[str]) -> None:
    """Say what `celery purge` has left in the store, as it leaves the countdowns that a worker holds."""
    context = Context.of(app)
    try:
        if not purged or not context.settings.url:
            return
        counts = context.store.gather(delays.count_waiting, queues=purged)
    except WheelError as error:
        click.echo(
            f"Countdowns that wait in the store were not purged, and cannot be counted. {error}", err=True
        )
        return
    if count := sum(number for _, number in counts):
        queues = [word for queue in sorted({queue for queue, _ in counts}) for word in ("--queue", queue)]
        click.echo(
            f"Not purged: {show_count(count, 'task')} with a countdown or delay, waiting in the store. To cancel:\n"
            f"  celery -A APP wheel runs cancel --waiting {shlex.join(queues)}"
        )


def _labelled(record: Run | Attempt) -> dict[str, object]:
    values = public_fields(record).items()
    fields = {
        name.removesuffix("_at").replace("_", " ").capitalize(): value
        for name, value in values
        if value is not False
    }
    return fields | {"Took": _took(record)}


def _took(run: Run | Attempt) -> str | None:
    return time_taken(run.started_at, run.finished_at)
