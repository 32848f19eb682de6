"""`celery wheel import`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from celery_wheel.base.durations import duration_us
from celery_wheel.cli.given import current_wheel, json_option, options
from celery_wheel.cli.output import print_json, print_line, print_table, progress

if TYPE_CHECKING:
    from celery_wheel.contrib.importers.importing import Foreign, Outcome
    from celery_wheel.schedules.rules.stored import StoredSchedule

# Past this many entries, the table leaves out those about which there is nothing to say.
_LONGEST_TABLE = 200

compare_option = click.option(
    "--compare",
    metavar="DURATION",
    help="Store nothing, and list the entries whose firings within this time, such as 30d, would differ here.",
)
_shared_options = options(
    click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing."),
    click.option("--overwrite", is_flag=True, help="Undo edits, pauses and deletions made here."),
    click.option(
        "--prune", is_flag=True, help="Delete what was imported before and is gone from the source."
    ),
    click.option("--force", is_flag=True, help="Do not look whether the old scheduler is running."),
    compare_option,
    json_option,
)


@click.group("import", invoke_without_command=True, no_args_is_help=True)
@compare_option
@json_option
@click.pass_context
def import_(context: click.Context, compare: str | None, as_json: bool) -> None:
    """Take over another scheduler's entries. Stop it first; its entries are left as they are.

    An import can be repeated. It exits with 1 if an entry could not be carried over. With no source, --compare looks
    at the entries in the app's code, such as beat_schedule.
    """
    from celery_wheel.contrib.importers.importing import drafts_from_code
    from celery_wheel.schedules.rules.stored import StoredSchedule

    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"compare": compare, "as_json": as_json}}
    elif compare is None:
        raise click.UsageError("Name a source, or give --compare.")
    else:
        wheel = current_wheel()
        drafts, now_us = drafts_from_code(wheel.app).values(), wheel.context.clock.now_us()
        _compare([StoredSchedule.create(draft, now_us) for draft in drafts], compare, as_json)


@import_.command("django-celery-beat")
@click.option(
    "--database", "alias", metavar="ALIAS", help="An alias in DATABASES. [default: where Django has them]"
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
    alias: str | None, url: str | None, naive_zone: str | None, **shared: Any
) -> None:
    """From its tables."""
    from celery_wheel.calendars.zones import checked_zone
    from celery_wheel.contrib.importers.django_celery_beat.rows import Conventions
    from celery_wheel.contrib.importers.django_celery_beat.tables import Tables
    from celery_wheel.settings import uses_django

    context = current_wheel().context
    if url and alias:
        raise click.UsageError("Give --database or --url, not both.")
    if not url and not uses_django():
        raise click.UsageError("This app has no Django settings. Give the tables' database with --url.")
    if context.settings.follow and not shared["compare"]:
        raise click.UsageError(
            "wheel_follow is set, so the nodes read these tables themselves. Remove it to import."
        )
    tables = (
        Tables(url, {}, Conventions.of_django(None) if uses_django() else Conventions())
        if url
        else Tables.of_django(alias)
    )
    if naive_zone:
        tables.conventions = Conventions(use_tz=False, time_zone=checked_zone(naive_zone), tz_aware=False)
    with closing(tables):
        _import(
            "django-celery-beat",
            tables.entries(context.clock.now_us()),
            tables.scheduler_is_running,
            **shared,
        )


@import_.command("redbeat")
@click.option("--url", help="A Redis URL. [default: from the app's redbeat_* settings]")
@click.option("--prefix", help="What its keys begin with. [default: redbeat_key_prefix, or redbeat:]")
@_shared_options
def from_redbeat(url: str | None, prefix: str | None, **shared: Any) -> None:
    """From its keys in Redis."""
    from celery_wheel.contrib.importers.redbeat import read

    entries, is_locked = read(current_wheel().app, url, prefix)
    if not entries:
        raise click.ClickException("RedBeat has no entries there. Check --url and --prefix.")
    _import("RedBeat", entries, lambda: is_locked, **shared)


def _import(
    source: str,
    entries: "Sequence[Foreign]",
    is_running: Callable[[], bool],
    *,
    compare: str | None,
    force: bool,
    as_json: bool,
    **flags: bool,
) -> None:
    from celery_wheel.contrib.importers.importing import arrivals_of, import_entries, preview

    wheel, dry_run = current_wheel(), flags["dry_run"]
    if compare is not None:
        outcomes = preview(arrivals_of(wheel.app, entries), wheel.context.clock.now_us())
        stored = [one.schedule.stored for one in outcomes if one.schedule]
        _compare(stored, compare, as_json, starts_at_once=source == "django-celery-beat")
        return
    if not (dry_run or force) and is_running():
        raise click.ClickException(
            f"The scheduler of {source} seems to be running, and both would send every entry. Stop it first. "
            "If it was killed a short while ago, use --force."
        )
    with progress("Importing", len(entries)) as progressed:
        outcomes = import_entries(wheel.app, source, entries, progressed=progressed, **flags)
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


def _compare(
    stored: "Sequence[StoredSchedule]", within: str, as_json: bool, starts_at_once: bool = False
) -> None:
    from celery_wheel.contrib.importers.comparing import compare

    if within.strip().isdigit():
        raise click.UsageError(f"--compare {within} has no unit. For days, write {within}d.")
    wheel = current_wheel()
    now_us = wheel.context.clock.now_us()
    found = list(
        compare(
            wheel.app,
            stored,
            now_us,
            now_us + duration_us(within, "--compare"),
            starts_at_once=starts_at_once,
        )
    )
    if as_json:
        print_json({"compared": len(stored), "differences": [one._asdict() for one in found]})
        return
    if found:
        print_table(("name", "old scheduler", "here", "why"), found)
    print_line(f"{len(found):,} of {len(stored):,} would fire differently within {within}.")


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
