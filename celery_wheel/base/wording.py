"""Times and counts as commands and pages put them."""

from datetime import datetime

from celery_wheel.base.durations import rough_duration


def relative_time(at: datetime, now: datetime) -> str:
    """Write a time as "in 5m", "5m ago" or "now"."""
    ahead_s = (at - now).total_seconds()
    length = rough_duration(abs(ahead_s))
    return "now" if abs(ahead_s) < 1 else f"in {length}" if ahead_s > 0 else f"{length} ago"


def time_taken(began: datetime | None, ended: datetime | None) -> str | None:
    """Write the rough time between two instants, or return None if either is unknown."""
    return rough_duration(max((ended - began).total_seconds(), 0)) if began and ended else None


def show_count(count: int, noun: str = "", most: int | None = None) -> str:
    """Write a count, as in "3 runs". One that equals `most`, where counting stopped, gets a plus sign."""
    number = f"{count:,}{'+' if count == most else ''}"
    return f"{number} {noun}{'' if count == 1 else 's'}" if noun else number
