"""`celery wheel`. Celery imports this module on every invocation, so commands load only when asked for."""

import gc
from importlib import import_module
from typing import Any

import click

from celery_wheel.base.errors import WheelError
from celery_wheel.base.process.collector import collector_paused
from celery_wheel.compat.purge import after_purge

# Each is the function of that name in that module of `commands`, with "_" appended to a Python keyword.
COMMANDS = (
    "status",
    "check",
    "schedules",
    "blackouts",
    "runs",
    "workflows",
    "groups",
    "holds",
    "apply",
    "export",
    "import",
    "pools",
    "limits",
    "migrate",
)


class LazyGroup(click.Group):
    """A group that imports each command when it is used, and shows our errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = "import_" if cmd_name == "import" else cmd_name
        # Searching what is imported for cycles, now and again at exit, would take longer than most commands.
        with collector_paused():
            command: click.Command = getattr(import_module(f"{__name__}.commands.{name}"), name)
            gc.freeze()
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except WheelError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=LazyGroup)
def wheel() -> None:
    """Inspect and manage schedules, runs, workflows and pools."""


def _mention_stored_tasks(app: Any, queues: list[str]) -> None:
    from celery_wheel.cli.commands.runs import mention_stored_tasks

    mention_stored_tasks(app, queues)


after_purge(_mention_stored_tasks)
