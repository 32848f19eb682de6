"""`celery wheel import`."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from celery_wheel.cli.given import current_wheel, json_option, options
from celery_wheel.cli.output import print_json, print_line, print_table, progress

if TYPE_CHECKING:
    from celery_wheel.contrib.importers.importing import Foreign, Outcome

# Past this many entries, the table leaves out those about which there is nothing to say.
_LONGEST_TABLE = 200


@click.group("import")
def import_() -> None:
    """Take over another scheduler's entries. Stop it first; its data is left as it is.

    An import can be repeated. It exits with 1 if an entry could not be carried over.
    """


_shared_options = options(
    click.option("--dry-run", is_flag=True, help="Show what would happen, and store nothing."),
    click.option("--overwrite", is_flag=True, help="Undo edits, pauses and deletions made here."),
    json_option,
)


@import_.command("django-celery-beat")
@click.option(
    "--database", "alias", metavar="ALIAS", help="An alias in Django's DATABASES. [default: default]"
)
@click.option("--url", help="A database URL, instead of an alias.")
@click.option(
    "--without-use-tz",
    "naive_zone",
    metavar="TIME_ZONE",
    help="Where Django's settings are not at hand: the project has USE_TZ off, and this TIME_ZONE.",
)
@_shared_options
def from_django_celery_beat(
    alias: str | None, url: str | None, naive_zone: str | None, **shared: bool
) -> None:
    """From its tables."""
    from celery_wheel.calendars.zones import checked_zone
    from celery_wheel.contrib.importers.django_celery_beat import Conventions, read
    from celery_wheel.settings import django_database, uses_django

    if url and alias:
        raise click.UsageError("Give --database or --url, not both.")
    if not url and not uses_django():
        raise click.UsageError("This app has no Django settings. Give the tables' database with --url.")
    now_us = current_wheel().context.store.now_us()
    alias = None if url else alias or "default"
    url, arguments = (url, {}) if url else django_database(alias, "--database")
    conventions = Conventions.of_django(alias) if uses_django() else Conventions()
    if naive_zone:
        conventions = Conventions(use_tz=False, time_zone=checked_zone(naive_zone), tz_aware=False)
    _import("django-celery-beat", read(url, arguments, conventions, now_us), **shared)


@import_.command("redbeat")
@click.option("--url", help="A Redis URL. [default: from the app's redbeat_* settings]")
@click.option("--prefix", help="What its keys begin with. [default: redbeat_key_prefix, or redbeat:]")
@_shared_options
def from_redbeat(url: str | None, prefix: str | None, **shared: bool) -> None:
    """From its keys in Redis."""
    from celery_wheel.contrib.importers.redbeat import read

    entries, is_locked = read(current_wheel().app, url, prefix)
    if not entries:
        raise click.ClickException("RedBeat has no entries there. Check --url and --prefix.")
    if is_locked:
        warning = "RedBeat seems to be running. Stop it and import again before you start a node."
        print_line(warning, "yellow", err=True)
    _import("RedBeat", entries, **shared)


def _import(source: str, entries: "Sequence[Foreign]", dry_run: bool, overwrite: bool, as_json: bool) -> None:
    from celery_wheel.contrib.importers.importing import import_entries

    with progress("Importing", len(entries)) as progressed:
        outcomes = import_entries(
            current_wheel().app, source, entries, dry_run=dry_run, overwrite=overwrite, progressed=progressed
        )
    counts = Counter(one.verdict for one in outcomes)
    if as_json:
        print_json({"dry_run": dry_run, "counts": counts, "entries": list(map(_to_json, outcomes))})
    else:
        if shown := [one for one in outcomes if one.note or len(outcomes) <= _LONGEST_TABLE]:
            print_table(("name", "result", "schedule", "state", "next run", "note"), map(_row, shown))
        summary = (
            ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(counts.items())) or "No entries"
        )
        print_line(f"{summary}.{' This was a dry run, so nothing was stored.' if dry_run else ''}")
    if counts["failed"]:
        raise SystemExit(1)


def _row(outcome: "Outcome") -> Sequence[object]:
    schedule = outcome.schedule
    stored = (schedule.describe(), schedule.state, schedule.next_run_at) if schedule else (None,) * 3
    return outcome.name, outcome.verdict, *stored, outcome.note


def _to_json(outcome: "Outcome") -> dict[str, Any]:
    schedule = outcome.schedule.to_json() if outcome.schedule else None
    return {
        "name": outcome.name,
        "result": outcome.verdict,
        "note": outcome.note or None,
        "schedule": schedule,
    }
