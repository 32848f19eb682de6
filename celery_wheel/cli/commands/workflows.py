"""`celery wheel workflows`."""

from typing import Any

import click

from celery_wheel.base.secrets import hide_in_json
from celery_wheel.cli.given import current_wheel, json_option, page_options, period_options, read_json
from celery_wheel.cli.output import (
    print_answer,
    print_fields,
    print_json,
    print_line,
    print_runs,
    print_table,
)
from celery_wheel.runs.rules.call import plain_json
from celery_wheel.workflows.rules.progress import WORKFLOW_STATES
from celery_wheel.workflows.steps import no_run_with_key
from celery_wheel.workflows.workflow import StepRun, WorkflowRun


@click.group()
def workflows() -> None:
    """Start workflows, and follow, signal, cancel and resume their runs. `apply` defines them."""


@workflows.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the workflows."""
    found = current_wheel().workflows.list()
    if as_json:
        print_json({"workflows": [one.to_json() for one in found]})
    elif not found:
        print_line("There is no workflow.")
    else:
        rows = ([one.name, one.version, len(one.steps), one.group, one.changed_at] for one in found)
        print_table(["name", "version", "steps", "group", "changed"], rows)


@workflows.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Show a workflow's steps."""
    found = current_wheel().workflows.get(name)
    if as_json:
        print_json(found.to_json())
        return
    print_fields({"Name": name, "Version": found.version, "Group": found.group, "Changed": found.changed_at})
    rows = []
    for step, keywords in found.steps.items():
        rest = (f"{key}={value!r}" for key, value in keywords.items() if key not in ("task", "needs"))
        rows.append([step, keywords.get("task"), ", ".join(keywords.get("needs", ())), " ".join(rest)])
    print_line("")
    print_table(["step", "task", "needs", "keywords"], rows)


@workflows.command()
@click.argument("name")
@json_option
def delete(name: str, as_json: bool) -> None:
    """Delete a workflow. Its runs go on."""
    current_wheel().workflows.delete(name)
    print_answer(as_json, {"deleted": name}, f"Deleted {name}.")


@workflows.command()
@click.argument("name")
@click.option("--kwargs", type=read_json, metavar="JSON", help="The run's input, as a JSON object.")
@click.option("--key", help="If a run of this workflow has this key, show that one and start nothing.")
@click.option("--group", help="The group of the run and its steps. By default, the workflow's.")
@json_option
def start(name: str, kwargs: Any, key: str | None, group: str | None, as_json: bool) -> None:
    """Start a run."""
    run = current_wheel().workflows.start(name, kwargs, key=key, group=group)
    if not run.began and not as_json:
        print_line("Nothing was started, since this run has the key.", "yellow")
    _print_run(run, as_json)


@workflows.command()
@click.argument("name")
@click.argument("key")
@json_option
def find(name: str, key: str, as_json: bool) -> None:
    """Show the run of a workflow that has a key. It starts nothing, and fails if there is none."""
    if (run := current_wheel().workflows.find(name, key)) is None:
        raise no_run_with_key(name, key)
    _print_run(run, as_json)


@workflows.command()
@click.argument("id")
@click.argument("event")
@click.option("--data", type=read_json, metavar="JSON", help="The result of the step that waits.")
@json_option
def signal(id: str, event: str, data: Any, as_json: bool) -> None:
    """Give a run the event that one of its steps waits for."""
    is_first = current_wheel().workflows.signal(id, event, data)
    said = f"Signalled {event}." if is_first else f"Nothing changed, since the run has had {event} already."
    print_answer(as_json, {"signalled": is_first}, said)


@workflows.command()
@click.argument("workflow", required=False)
@click.option("--state", type=click.Choice(WORKFLOW_STATES), multiple=True, help="May be repeated.")
@click.option("--group", help="Only the runs of this group.")
@period_options("Created")
@page_options
@json_option
def runs(as_json: bool, **filters: Any) -> None:
    """List the runs of one workflow or of all, the latest first."""
    page = current_wheel().workflows.list_runs(**filters)
    print_runs(
        page,
        as_json,
        ["id", "state", "workflow", "steps", "schedule or key", "created"],
        lambda run: [
            run.id,
            run.state,
            run.workflow,
            _steps_done(run),
            run.schedule or run.key,
            run.created_at,
        ],
    )


@workflows.command()
@click.argument("id")
@json_option
def status(id: str, as_json: bool) -> None:
    """Show a run, with the state of each step."""
    _print_run(current_wheel().workflows.get_run(id), as_json)


@workflows.command()
@click.argument("id")
@click.argument("step")
@json_option
def result(id: str, step: str, as_json: bool) -> None:
    """Show what a step of a run returned."""
    value = current_wheel().workflows.result(id, step)
    print_answer(as_json, {"result": plain_json(value)}, repr(value))


@workflows.command()
@click.argument("id")
@click.option("--key", help="Cancel the run that has this key. Give the workflow's name in place of the id.")
@json_option
def cancel(id: str, key: str | None, as_json: bool) -> None:
    """Cancel a run, and stop its running steps."""
    _print_run(current_wheel().workflows.cancel(id, key=key), as_json)


@workflows.command()
@click.argument("id")
@json_option
def resume(id: str, as_json: bool) -> None:
    """Go on with a run from the steps that failed or were cancelled."""
    _print_run(current_wheel().workflows.resume(id), as_json)


def _print_run(run: WorkflowRun, as_json: bool) -> None:
    shown = run.to_json()
    shown["kwargs"] = hide_in_json(shown["kwargs"])
    if as_json:
        print_json(shown)
        return
    print_fields(
        {
            "Id": run.id,
            "Workflow": f"{run.workflow}, version {run.version}",
            "State": run.state,
            "Input": shown["kwargs"] or None,
            "Key": run.key,
            "Schedule": run.schedule,
            "Group": run.group,
            "Step of": run.parent,
            "Created": run.created_at,
            "Finished": run.finished_at,
            "Error": run.error,
        }
    )
    rows = (
        [one.name, one.state_in_words, _shards_done(one), one.started_at, one.error]
        for one in run.steps.values()
    )
    print_line("")
    print_table(["step", "state", "shards", "started", "error"], rows)


def _steps_done(run: WorkflowRun) -> str:
    return f"{sum(step.state == 'succeeded' for step in run.steps.values())} of {len(run.steps)}"


def _shards_done(step: StepRun) -> str | None:
    return None if step.shards is None else f"{step.succeeded:,} of {step.shards:,}"
