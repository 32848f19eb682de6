"""Finds which limits a call is under, and its key in each."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

from celery_wheel.base.errors import ConfigError, InvalidError, suggest
from celery_wheel.base.ids import digest_of
from celery_wheel.base.text import LONGEST_NAME, fit_name
from celery_wheel.settings.limits import Limit

# When a producer with `Wheel(app)` sent a limited task, which gives the task its place in line.
SENT_HEADER = "wheel_sent_us"


class Need(NamedTuple):
    """One limit that a call is under, with the text of its `per` and `fair_by` arguments where it has them."""

    limit: str
    key: str | None = None
    tenant: str | None = None


def in_order(limits: Mapping[str, Limit]) -> list[str]:
    """Return the names in the order in which every task takes its shares, so that no two wait for each other.

    A task keeps the shares that it has while it waits for the next. So those that hold up the fewest other tasks
    come first: a key's before a shared one, and a limit's before that of another which covers all its tasks.
    """

    def position(name: str) -> tuple[bool, int, bool, bool, str]:
        limit = limits[name]
        wider = sum(all(map(other.matches, limit.tasks)) for other in limits.values())
        return limit.per is None, -wider, limit.fair_by is None, limit.concurrency is None, name

    return sorted(limits, key=position)


class TaskLimits:
    """The limits of one task. Making it raises `ConfigError` if one names an argument that the task lacks."""

    def __init__(self, task: str, function: Callable[..., Any], limits: Mapping[str, Limit]) -> None:
        self.limits = {name: limits[name] for name in in_order(limits) if limits[name].matches(task)}
        self._task = task
        named = [
            (name, key, argument)
            for name, limit in self.limits.items()
            for key, argument in (("per", limit.per), ("fair_by", limit.fair_by))
            if argument
        ]
        self.reads_arguments = bool(named)
        every = inspect.signature(function).parameters.values() if named else ()
        parameters = [one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self._positional = [one.name for one in parameters if one.kind != one.KEYWORD_ONLY]
        self._defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        names = [one.name for one in parameters]
        for name, key, argument in named:
            if argument not in names and not any(one.kind == one.VAR_KEYWORD for one in every):
                raise ConfigError(
                    f"wheel_limits.{name}.{key} is {argument!r}, but the task {task} takes no such argument."
                    + (suggest(argument, names) or " Add it, or narrow the limit's tasks.")
                )

    def needs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Need, ...]:
        """Return what a call needs, in order. Raises `InvalidError` if a key cannot be read from it."""
        given = {**self._defaults, **dict(zip(self._positional, args, strict=False)), **kwargs}
        return tuple(
            Need(name, self._text(name, limit.per, given), self._text(name, limit.fair_by, given))
            for name, limit in self.limits.items()
        )

    def _text(self, limit: str, argument: str | None, given: Mapping[str, Any]) -> str | None:
        if argument is None:
            return None
        if argument not in given:
            cause = "the call does not give it"
        elif (text := key_text(given[argument])) is not None:
            return text
        else:
            cause = f"a {type(given[argument]).__name__} cannot be a key. Pass text, a number or an id"
        raise InvalidError(
            f"The limit {limit!r} needs the argument {argument!r} of {self._task}, but {cause}.", argument
        )


def limits_by_task(tasks: Mapping[str, Any], limits: Mapping[str, Limit]) -> dict[str, TaskLimits]:
    """Return the limits of each of an app's tasks that has any. Raises `ConfigError` as `TaskLimits` does."""
    return {
        name: TaskLimits(name, task.run, limits)
        for name, task in sorted(tasks.items())
        if is_limited(name, limits)
    }


def is_limited(task: str, limits: Mapping[str, Limit]) -> bool:
    """Whether a limit matches a task. No pattern takes in Celery's own, which join chords and clean up."""
    return not task.startswith("celery.") and any(limit.matches(task) for limit in limits.values())


def key_text(value: object) -> str | None:
    """Return the text that stands for an argument's value, or None if equal values might not give equal text.

    7 and "7" are one key, since an id often comes as either.
    """
    value = value.value if isinstance(value, Enum) else value
    text = None
    if isinstance(value, float) and value.is_integer():
        text = str(int(value))
    elif value is None or isinstance(value, str | int | float | bytes | UUID | Decimal | date | time):
        text = str(value)
    elif isinstance(value, list | tuple | dict):
        with suppress(TypeError, ValueError, RecursionError):
            text = json.dumps(value, sort_keys=True, ensure_ascii=False)
    if text is None or fit_name(text) == text:
        return text
    # What a column cannot hold must still tell two keys apart.
    digest = digest_of(text)
    return f"{fit_name(text[: LONGEST_NAME - len(digest) - 1])}…{digest}"
