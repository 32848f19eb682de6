"""Durations as people write them: seconds, a `timedelta`, or text such as "20m" and "1h30m"."""

import re
from datetime import timedelta

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import SECOND_US

Duration = float | timedelta | str

LONGEST_S = 100 * 366 * 86_400
_SPELLINGS = {
    604_800: "w week weeks",
    86_400: "d day days",
    3_600: "h hr hrs hour hours",
    60: "m min mins minute minutes",
    1: "s sec secs second seconds",
    0.001: "ms millisecond milliseconds",
}
_UNIT_S = {word: size_s for size_s, words in _SPELLINGS.items() for word in words.split()}
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-zA-Z]+)[\s,]*")


def duration_us(value: object, field: str = "duration") -> int:
    """Read a duration that is zero or longer."""
    seconds = _seconds(value)
    if seconds is None:
        raise InvalidError(
            f"{field} is {value!r}, which is not a duration. "
            "Give seconds, a timedelta, or text such as '20m' or '1h30m'.",
            field,
        )
    if not 0 <= seconds <= LONGEST_S:
        raise InvalidError(f"{field} is {value!r}, but must be between zero and 100 years.", field)
    return round(seconds * SECOND_US)


def format_duration(length_us: int) -> str:
    """Write the shortest text that `duration_us` reads back exactly."""
    parts = []
    for unit in "dhm":
        count, length_us = divmod(length_us, int(_UNIT_S[unit]) * SECOND_US)
        if count:
            parts.append(f"{count}{unit}")
    if length_us or not parts:
        parts.append(f"{length_us / SECOND_US:.6f}".rstrip("0").rstrip(".") + "s")
    return "".join(parts)


def rough_duration(length_s: float) -> str:
    """Write a duration rounded to at most two units, as in "3h20m"."""
    if length_s < 0.9995:
        return f"{length_s * 1000:.0f}ms"
    steps_s = ((864_000, 86_400), (86_400, 3600), (600, 60), (0, 1))
    step_s = next(step_s for from_s, step_s in steps_s if length_s >= from_s)
    return format_duration(round(length_s / step_s) * step_s * SECOND_US)


def _seconds(value: object) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if not isinstance(value, str) or not 0 < len(text := value.strip()) <= 100:
        return None
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = _PART.findall(text)
    # A capital M means months to many people, so it is refused rather than read as minutes.
    if _PART.sub("", text) or any(unit == "M" or unit.lower() not in _UNIT_S for _, unit in parts):
        return None
    return sum(float(number) * _UNIT_S[unit.lower()] for number, unit in parts)
