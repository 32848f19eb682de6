"""Printing, for people and for programs."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

import click

from celery_wheel.base.wording import relative_time
from celery_wheel.cli.given import app_zone

if TYPE_CHECKING:
    from celery_wheel.base.page import Page

# Control characters, and those that break a line or turn the direction of what follows.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {
    **dict.fromkeys(("active", "succeeded"), "green"),
    **dict.fromkeys(("paused", "waiting"), "yellow"),
    **dict.fromkeys(("flagged", "failed", "lost"), "red"),
}


def show_time(at: datetime | None) -> str:
    """Write a time in the app's zone, as in "2030-01-31 09:00:00 CET (in 5m)"."""
    if at is None:
        return "-"
    return (
        f"{at.astimezone(app_zone()):%Y-%m-%d %H:%M:%S %Z} ({relative_time(at, datetime.now(timezone.utc))})"
    )


def as_text(value: object) -> str:
    """Write any value on one line, with nothing in it that a terminal would obey."""
    if value is None or isinstance(value, datetime):
        return show_time(value)
    text = f"{value:,}" if type(value) is int else str(value)
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def print_line(text: str, color: str | None = None, err: bool = False) -> None:
    """Print text by way of `as_text`."""
    click.secho(as_text(text), fg=color, err=err)


def print_json(value: object) -> None:
    """Print a value as JSON, with datetimes as ISO 8601 text."""
    # Only without an indent does json use its C encoder, which a long list in a pipe needs.
    click.echo(json.dumps(value, indent=2 if sys.stdout.isatty() else None, default=datetime.isoformat))


def print_answer(as_json: bool, value: object, text: str) -> None:
    """Print `value` under --json, and otherwise `text`."""
    if as_json:
        print_json(value)
    else:
        print_line(text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows by way of `as_text`. A terminal folds long cells and a pipe gets whole lines, so none is cut."""
    _print_columns([heading.upper() for heading in headings], [list(map(as_text, row)) for row in rows])


def print_runs(
    page: "Page[Any]", as_json: bool, headings: Sequence[str], cells: Callable[[Any], Sequence[object]]
) -> None:
    """Print a page of runs or workflow runs, and say how to get the next."""
    if as_json:
        print_json({"runs": [run.to_json() for run in page], "next": page.next})
    elif not page:
        print_line("No run matches.")
    else:
        print_table(headings, map(cells, page))
        if page.next:
            print_line(f"There are more. Add: --after {page.next}", err=True)


def print_fields(fields: Mapping[str, object]) -> None:
    """Print a record, one field on each line. A list takes a line for each item, and an empty field none."""
    rows = [
        ["" if index else as_text(label), as_text(item)]
        for label, value in fields.items()
        if value not in (None, "")
        for index, item in enumerate(value if isinstance(value, list) else [value])
    ]
    _print_columns([], rows)


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    """Show a bar on stderr, if that is a terminal. Call what this yields with each further number done."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        task = bars.add_task(escape(as_text(description)), total=total)
        yield lambda done: bars.advance(task, done)


def _print_columns(headings: list[str], rows: list[list[str]]) -> None:
    # rich takes about a millisecond for each row.
    if sys.stdout.isatty() and 0 < len(rows) <= 1000:
        _print_folded(headings, rows)
    elif lines := [headings, *rows] if headings else rows:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        click.echo("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def _print_folded(headings: list[str], rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=bool(headings))
    for heading in headings or [""] * len(rows[0]):
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
    Console().print(table)
