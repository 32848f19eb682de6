"""The command `celery wheel migrate`."""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import click

from celery_wheel.base.errors import ConfigError
from celery_wheel.cli.given import json_option
from celery_wheel.cli.output import print_json, print_line, print_table, progress
from celery_wheel.cluster.moving.move import StoreMove
from celery_wheel.cluster.sql import nodes
from celery_wheel.context import Context
from celery_wheel.runs.sql import keys
from celery_wheel.store import migrations
from celery_wheel.store.migrations.indexes import build_missing


@click.command()
@click.option("--adopt", is_flag=True, help="Give the namespace to this app, after it was renamed.")
@click.option("--to", multiple=True, metavar="URL", help="Move the data here. Repeat it for a list.")
@click.option("--to-env", metavar="NAME", help="As --to, with URLs from this variable, parted by spaces.")
@click.option("--cancel", is_flag=True, help="Give up an interrupted move, and open the old list again.")
@json_option
@click.pass_context
def migrate(
    click_context: click.Context,
    adopt: bool,
    to: Sequence[str],
    to_env: str | None,
    cancel: bool,
    as_json: bool,
) -> None:
    """Bring the tables up to date, or move the data to other databases.

    Before a move, stop every node and worker and leave wheel_url as it is. To resume one, run it again.
    """
    if sum(map(bool, (adopt, to, to_env is not None, cancel))) > 1:
        raise click.UsageError("Give only one of --adopt, --to, --to-env and --cancel.")
    if to_env is not None and not (to := os.environ.get(to_env, "").split()):
        raise click.UsageError("--to-env takes the name of an environment variable that holds URLs.")
    context = Context.of(click_context.obj.app)
    if to:
        _move(context, to, as_json)
    elif cancel:
        _cancel(context, as_json)
    else:
        _upgrade(context, adopt, as_json)


def _upgrade(context: Context, adopt: bool, as_json: bool) -> None:
    store, name, namespace = context.store, context.app.main, context.settings.namespace
    if adopt and name in (None, "__main__"):
        raise ConfigError("This app has no name to give the namespace to. Name it, as in Celery('shop').")
    versions = store.gather(lambda connection, _: [migrations.stored_version(connection)])
    for database in store.databases:
        while not database.execute(build_missing):
            time.sleep(1)
    if adopt:
        store.transact(store.databases, partial(nodes.update_namespace, app=name))
    found = [{"url": one.label, "version": v} for one, v in zip(store.databases, versions, strict=True)]
    if as_json:
        print_json({"namespace": namespace, "databases": found, "adopted_by": name if adopt else None})
        return
    for one in found:
        print_line(f"The tables in {one['url']} are up to date, at version {one['version']}.")
    if adopt:
        print_line(f"The namespace {namespace!r} now belongs to the app {name!r}.")


def _move(context: Context, urls: Sequence[str], as_json: bool) -> None:
    with closing(_move_to(context, urls)) as move:
        rows = move.run()
    labels, namespace = [database.label for database in move.new], context.settings.namespace
    if as_json:
        print_json({"namespace": namespace, "moved_to": labels, "rows": rows})
        return
    print_table(("table", "rows"), rows.items())
    print_line(f"The namespace {namespace!r} is now in {', '.join(labels)}.")
    print_line("Set wheel_url to that everywhere, and restart every process that uses it.")


def _cancel(context: Context, as_json: bool) -> None:
    with closing(_move_to(context, ())) as move:
        was_moving = move.cancel()
    if as_json:
        print_json({"namespace": context.settings.namespace, "cancelled": was_moving})
    else:
        print_line(
            "The move is cancelled, and wheel_url is open again." if was_moving else "No move is under way."
        )


def _move_to(context: Context, urls: Sequence[str]) -> StoreMove:
    return StoreMove(context.store, urls, context.settings, progress, keys.index_holders)
