"""The command `celery wheel pools`, which runs or prints a worker for each pool."""

import os
import shlex
import shutil
import sys

import click
from celery.bin.base import LOG_LEVEL

from celery_wheel.base.errors import ConfigError, NotFoundError, suggest
from celery_wheel.broker.routing import check_claims
from celery_wheel.cli.output import print_json
from celery_wheel.pools import launcher
from celery_wheel.pools.rules.commands import command_prefix, worker_arguments
from celery_wheel.pools.supervisor import supervise
from celery_wheel.settings import read_settings
from celery_wheel.settings.pools import Pool, pool_named, pool_queues


@click.command()
@click.argument("names", nargs=-1, metavar="[POOL]...")
@click.option(
    "--print", "only_print", is_flag=True, help="Print each pool's `celery worker` command instead."
)
@click.option("--json", "as_json", is_flag=True, help="Print the commands as JSON.")
@click.option(
    "--host", default="%h", help="What follows 'pool@' in workers' names. The default is the host's name."
)
@click.option(
    "-l",
    "--loglevel",
    type=click.Choice(LOG_LEVEL.choices, case_sensitive=False),
    help="Workers' logging level.",
)
@click.pass_context
def pools(
    context: click.Context,
    names: tuple[str, ...],
    only_print: bool,
    as_json: bool,
    host: str,
    loglevel: str | None,
) -> None:
    """Run a worker for each pool in wheel_pools and for the default pool, or only for those named.

    SIGTERM or Ctrl-C lets running tasks finish. A second one stops them.
    """
    app = context.obj.app
    settings = read_settings(app)
    queues = _chosen(pool_queues(settings.pools, app.conf.task_default_queue), names)
    app.loader.import_default_modules()
    check_claims(app, settings)

    app_name = context.find_root().params.get("app")
    rows, commands = [], {}
    for name, queue in queues.items():
        pool = pool_named(settings.pools, name)
        arguments = [
            *(["-A", app_name] if app_name else []),
            *(["--quiet"] if context.obj.quiet else []),
            *worker_arguments(name, pool, queue, host),
            *([f"--loglevel={loglevel.upper()}"] if loglevel else []),
        ]
        before = command_prefix(pool, os.environ)
        rows.append({"pool": name, "queue": queue, "command": [*before, "celery", *arguments]})
        commands[name] = [*before, _python(pool), "-u", "-c", launcher.PROGRAM, *arguments]

    if as_json:
        print_json(rows)
    elif only_print:
        click.echo("\n".join(f"# {row['pool']}\n{shlex.join(row['command'])}" for row in rows))
    else:
        for name, (program, *_) in commands.items():
            if shutil.which(program) is None:
                raise ConfigError(
                    f"Pool {name!r} runs under {program!r}, which is not installed or not on PATH."
                )
        supervise(commands)


def _chosen(queues: dict[str, str], names: tuple[str, ...]) -> dict[str, str]:
    if not queues:
        raise ConfigError(
            "wheel_pools is not set, so there is no pool to run. Set it, or use `celery worker`."
        )
    for name in names:
        if name not in queues:
            raise NotFoundError(
                f"There is no pool {name!r}, only {', '.join(queues)}.{suggest(name, queues)}"
            )
    return {name: queues[name] for name in names or queues}


def _python(pool: Pool) -> str:
    return "python" if pool.image else sys.executable
