"""What commands are given: the app, and the options and types that several of them share."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from celery_wheel.base.durations import duration_us
from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import read_local_instant
from celery_wheel.calendars.zones import checked_zone, load_zone

if TYPE_CHECKING:
    from celery_wheel.api import Wheel
    from celery_wheel.contrib.files.models import Keyword


def options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Join several of click's options into one decorator, for commands to share."""
    return lambda command: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def current_wheel() -> "Wheel":
    """Return the `Wheel` of the app that `celery -A` named."""
    from celery_wheel.api import Wheel

    return Wheel(click.get_current_context().obj.app)


def app_zone() -> tzinfo:
    zone: tzinfo = click.get_current_context().obj.app.timezone
    return zone


class Time(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """An aware datetime from ISO 8601 text, "now", a duration ago ("2h") or a duration ahead ("+2h")."""

    name = "time"

    def __init__(self, zone: str | None = None, ahead: bool = False) -> None:
        """Text without an offset is in `zone`, or else in the app's. With `ahead`, "2h" means "+2h"."""
        self._zone, self._ahead = zone, ahead

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        text, now = str(value).strip(), datetime.now(timezone.utc)
        if text == "now":
            return now
        if text.isdigit():
            self.fail(f"{text} has no unit. Write a duration such as 2h, or a date such as 2030-01-31.")
        with suppress(InvalidError):
            length = timedelta(microseconds=duration_us(text.removeprefix("+").removesuffix("ago")))
            is_ahead = text.startswith("+") or (self._ahead and not text.endswith("ago"))
            return now + length if is_ahead else now - length
        try:
            return read_local_instant(
                text, load_zone(checked_zone(self._zone)) if self._zone else app_zone(), "the time"
            )
        except InvalidError as error:
            self.fail(str(error))


def keyword_option(keyword: "Keyword") -> Callable[[Any], Any]:
    """Make the option for a keyword. The command gets None for one that was not given."""
    of_kind: dict[str, dict[str, Any]] = {
        "choice": {"type": click.Choice(keyword.choices)},
        "count": {"type": int},
        "flag": {"is_flag": True},
        "json": {"type": read_json, "metavar": "JSON"},
    }
    details = of_kind.get(keyword.kind, {"metavar": keyword.kind.upper()})
    if keyword.name == "exclude":
        # Of a repeated option, click would keep only the last.
        details |= {"multiple": True, "callback": lambda _context, _option, names: ",".join(names) or None}
    return click.option(f"--{keyword.name.replace('_', '-')}", default=None, help=keyword.help, **details)


def read_json(text: str) -> Any:
    """Read the value of an option. kombu's markers stay as they are, since that is how they are stored."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"this is not JSON: {error}.") from None


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
page_options = options(
    click.option("--limit", type=click.IntRange(1), default=50, show_default=True, help="The most to list."),
    click.option("--after", help="Go on from an earlier page."),
)


def period_options(verb: str) -> Callable[[Any], Any]:
    return options(
        click.option(
            "--since", type=Time(), help=f"{verb} at this time or later, or within a duration such as 2h."
        ),
        click.option("--until", type=Time(), help=f"{verb} at this time or earlier."),
    )
