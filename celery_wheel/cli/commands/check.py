"""The command `celery wheel check`."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from celery_wheel.base.errors import WheelError
from celery_wheel.cli.given import json_option
from celery_wheel.cli.output import print_json, print_line
from celery_wheel.context import Context
from celery_wheel.monitor import checks
from celery_wheel.node.beat.chosen import scheduler_class_of
from celery_wheel.schedules.rules.definition import Definition
from celery_wheel.settings import has_django_celery_beat

_COLORS = {"ok": None, "warning": "yellow", "error": "red"}


@click.command()
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@json_option
@click.pass_context
def check(context: click.Context, strict: bool, as_json: bool) -> None:
    """Test the settings, entries, connections and clocks, and say what to mend.

    It changes nothing. It exits with 1 if it finds an error.
    """
    app = context.obj.app
    app.loader.import_default_modules()
    logging.getLogger("kazoo").addHandler(logging.NullHandler())
    findings = []
    for finding in _findings(app):
        findings.append(finding)
        if not as_json:
            print_line(f"{finding.level:8} {finding.subject:11} {finding.text}", _COLORS[finding.level])
    has_failed = any(one.level == "error" or (strict and one.level == "warning") for one in findings)
    if as_json:
        print_json({"ok": not has_failed, "findings": [asdict(finding) for finding in findings]})
    context.exit(int(has_failed))


def _findings(app: Any) -> Iterator[checks.Finding]:
    context, subjects = Context.of(app), set()
    for finding in checks.check(context, partial(_entries_of, app)):
        subjects.add(finding.subject)
        yield finding
    # The nodes are looked at only if the store can be read.
    if "nodes" in subjects and (context.settings.follow or has_django_celery_beat()):
        from celery_wheel.contrib.importers.django_celery_beat.drift import findings

        yield from findings(context)


def _entries_of(app: Any) -> list[Definition | WheelError]:
    """Return the definition of each entry from code, and the error of each that is refused."""
    app.finalize()
    scheduler, refusals = scheduler_class_of(app)(app, lazy=True), {}
    # A node stops at the first bad entry, so each is also tried alone.
    written = app.conf.beat_schedule if isinstance(app.conf.beat_schedule, dict) else {}
    steps: list[Callable[[], None]] = [
        partial(scheduler.update_from_dict, {name: fields}) for name, fields in written.items()
    ]
    for step in (*steps, scheduler.setup_schedule):
        try:
            step()
        except WheelError as error:
            refusals[str(error)] = error
    return [*refusals.values(), *(local.draft.definition for local in scheduler.schedule.locals())]
