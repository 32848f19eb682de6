"""A schedule's definition in the form that is stored: plain text, which compares and copies cheaply."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from kombu.utils import json as kombu_json

from celery_wheel.base.errors import InvalidError
from celery_wheel.calendars import Calendar, to_calendar

# The group of the entries that are defined in code. Nothing else may use it.
CODE_GROUP = "beat_schedule"
LARGEST_CALL_BYTES = 1_000_000
DEEPEST_NESTING = 100
_NOTHING: tuple[object, ...] = (None, (), [], {}, "")
_decode = json.JSONDecoder(object_hook=kombu_json.object_hook).decode
_encode = kombu_json.JSONEncoder(separators=(",", ":")).encode


class Call(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, args: object = None, kwargs: object = None, options: object = None) -> "Call":
        is_list = type(args) is list or (isinstance(args, Sequence) and not isinstance(args, str | bytes))
        if not is_list and args not in _NOTHING:
            raise InvalidError(
                f"args must be a list, not {args!r}. For one argument, write [{args!r}].", "args"
            )
        return cls(list(args or ()), _keywords(kwargs, "kwargs"), _keywords(options, "options"))  # type: ignore[call-overload]

    @classmethod
    def from_text(cls, text: str) -> "Call":
        return cls(*_decode(text))

    def to_text(self) -> str:
        """JSON, with kombu's markers for datetimes, decimals, UUIDs and bytes."""
        return f"[{to_json(self.args, 'args')},{to_json(self.kwargs, 'kwargs')},{to_json(self.options, 'options')}]"


class Definition(NamedTuple):
    name: str
    task: str
    calendar: str
    policy: str
    call: str
    rank: int
    # The stored calendar or call is only a description: the owner takes the real one from its own app.
    needs_code: bool = False


@lru_cache(maxsize=16_384)
def calendar_text(calendar: Calendar) -> str:
    return json.dumps(calendar.to_spec(), separators=(",", ":"))


@lru_cache(maxsize=16_384)
def read_calendar(text: str) -> Calendar:
    return to_calendar(json.loads(text), "UTC")


def to_json(value: list[Any] | dict[str, Any], field: str) -> str:
    if not value:
        return repr(value)
    try:
        text: str = _encode(value)
        if '"__type__"' in text:
            # A marker that kombu cannot read back would stop the schedule from firing.
            _decode(text)
    except (TypeError, ValueError, ArithmeticError, AttributeError, RecursionError) as error:
        raise InvalidError(f"{field} cannot be stored as JSON: {error}.", field) from None
    if len(text) > LARGEST_CALL_BYTES:
        raise InvalidError(
            f"{field} take {len(text):,} bytes, and the limit is {LARGEST_CALL_BYTES:,}. "
            "Pass an id, and let the task load the data.",
            field,
        )
    if len(text) > 2 * DEEPEST_NESTING and _is_too_deep(value):
        raise InvalidError(f"{field} are nested more than {DEEPEST_NESTING} deep.", field)
    return text


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(DEEPEST_NESTING):
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        if not (level := [item for item in inner if isinstance(item, dict | list | tuple)]):
            return False
    return True


def _keywords(value: object, field: str) -> dict[str, Any]:
    if value in _NOTHING:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InvalidError(f"{field} must be a mapping from names to values, not {value!r}.", field)
    return dict(value)
