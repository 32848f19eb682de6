"""What unquoted YAML means. Where YAML 1.1 and 1.2 would give a task different arguments, nothing is guessed."""

import re
from collections.abc import Collection
from functools import lru_cache

from celery_wheel.contrib.files.models import keys_of_kind

# Below these keys stand a task's own values, about which nothing is known.
_CALL_KEYS = frozenset(("args", "kwargs", "options"))
_TEXT_KEYS = keys_of_kind("text")
_FLAG_KEYS = keys_of_kind("flag")

_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_FLAGS = {"yes": True, "on": True, "no": False, "off": False}
_NUMBER = re.compile(
    r"(?P<whole>[-+]?(?:0|[1-9][0-9]*)|0x[0-9a-fA-F]+)"
    r"|(?P<fraction>[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+][0-9]+))"
    r"|(?P<special>[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))"
    r"|(?P<unclear>[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?|[0-9]+[eE][0-9]+|0o[0-7]+|0b[01]+))"
)


class UnclearError(Exception):
    """YAML readers disagree on what a value means."""


def read_plain(text: str, key: object, outer_keys: Collection[object]) -> object:
    """Read an unquoted value. Dates and times such as 12:30 stay text, as in YAML 1.2."""
    value = _meaning(text)
    if value is None or isinstance(value, str):
        return value
    if key in _TEXT_KEYS and _CALL_KEYS.isdisjoint(outer_keys):
        return False if value is False and key == "group" else text
    if value is not UnclearError:
        return value
    flag = _FLAGS.get(text.lower())
    if flag is not None and key in _FLAG_KEYS and _CALL_KEYS.isdisjoint(outer_keys):
        return flag
    other = "a plain decimal number" if flag is None else str(flag).lower()
    raise UnclearError(f'is {text}, which YAML readers take in different ways. Write "{text}" or {other}.')


@lru_cache(maxsize=4096)
def _meaning(text: str) -> object:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if (number := _NUMBER.fullmatch(text)) is None:
        return UnclearError if text.lower() in _FLAGS else text
    match number.lastgroup:
        case "whole":
            return int(text, 0)
        case "fraction":
            return float(text)
        case "special":
            return float(text.replace(".", ""))
    return UnclearError
