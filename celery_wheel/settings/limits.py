"""`wheel_limits`: how often, and how many at once, the tasks that match may start across all workers."""

import re
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field, field_validator, model_validator

from celery_wheel.base.durations import duration_us
from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import DAY_US, SECOND_US
from celery_wheel.base.validation import Model, OneOrMany, check_short_names

_RATE = re.compile(r"\s*(\d{1,9}(?:\.\d{1,6})?)\s*/\s*(\d?)(.+)")
_MOST_PER_SECOND = 10_000
_LONGEST_PERIOD_US = 366 * DAY_US


class Rate(NamedTuple):
    """A whole number of starts in a period of at least a second."""

    starts: int
    period_us: int


def read_rate(text: str) -> Rate:
    """Read a rate such as "5/s", "0.5/m" or "300/15m", or raise `ValueError`."""
    unreadable = ValueError(f"{text!r} is not a rate. Write it like '5/s', '100/m' or '300/15m'.")
    if not (found := _RATE.fullmatch(text)):
        raise unreadable
    try:
        count, period_us = float(found[1]), duration_us((found[2] or "1") + found[3])
    except InvalidError:
        raise unreadable from None
    if not count:
        raise ValueError(f"{text!r} would let nothing start. To stop work for a while, use wheel.hold.")
    if not SECOND_US <= period_us <= min(count, 1) * _LONGEST_PERIOD_US:
        raise ValueError(f"the period of {text!r} must be between a second and a year.")
    if count * SECOND_US / period_us > _MOST_PER_SECOND:
        raise ValueError(f"{text!r} is more than {_MOST_PER_SECOND:,} a second, which no limit can count.")
    starts = -int(-count // 1)
    return Rate(starts, round(period_us * starts / count))


class Limit(Model):
    """One entry of `wheel_limits`."""

    tasks: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=255)], ...], Field(min_length=1), OneOrMany
    ]
    rate: str | None = None
    concurrency: Annotated[int, Field(ge=1, le=1_000_000, strict=True)] | None = None
    per: str | None = None
    fair_by: str | None = None

    @cached_property
    def parsed_rate(self) -> Rate | None:
        return None if self.rate is None else read_rate(self.rate)

    def matches(self, task: str) -> bool:
        return any(fnmatchcase(task, pattern) for pattern in self.tasks)

    @field_validator("rate", mode="before")
    @classmethod
    def _is_a_rate(cls, rate: object) -> object:
        # As in Celery's `rate_limit`, a bare number counts starts in a second.
        rate = f"{rate}/s" if type(rate) in (int, float) else rate
        if isinstance(rate, str):
            read_rate(rate)
        return rate

    @field_validator("per", "fair_by")
    @classmethod
    def _names_an_argument(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError(f"{name!r} is not the name of an argument.")
        return name

    @model_validator(mode="after")
    def _keys_agree(self) -> "Limit":
        if self.rate is None and self.concurrency is None:
            raise ValueError("it limits nothing. Give it a rate, a concurrency or both.")
        if self.per is not None and self.per == self.fair_by:
            raise ValueError(
                f"per gives each {self.per} a limit of its own, so fair_by has nothing to share. Keep one."
            )
        return self


def _check_names(limits: dict[str, Limit]) -> dict[str, Limit]:
    check_short_names(limits, "limit")
    return limits


Limits = Annotated[dict[str, Limit], AfterValidator(_check_names)]
