"""A task's arguments and options, and the JSON in which they are stored."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kombu.utils import json as kombu_json

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.records import load_for_browsers

LARGEST_CALL_BYTES = 1_000_000
DEEPEST_NESTING = 100
_NOTHING: tuple[object, ...] = (None, (), [], {}, "")
_decode = json.JSONDecoder(object_hook=kombu_json.object_hook).decode
_encode = kombu_json.JSONEncoder(separators=(",", ":")).encode


class Call(NamedTuple):
    """What a task is called with. `options` are those of `apply_async`."""

    args: list[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, args: object = None, kwargs: object = None, options: object = None) -> "Call":
        """Check what a user gave."""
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
        """Write it as JSON, with kombu's markers for datetimes, decimals, UUIDs and bytes."""
        return f"[{to_json(self.args, 'args')},{to_json(self.kwargs, 'kwargs')},{to_json(self.options, 'options')}]"


def to_json(value: list[Any] | dict[str, Any], field: str) -> str:
    """Write arguments as JSON. Raises `InvalidError`, naming `field`, if they cannot be stored."""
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


def plain_json(value: object) -> Any:
    """Return a value as kombu's JSON has it, fit for a browser."""
    return load_for_browsers(_encode(value))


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
