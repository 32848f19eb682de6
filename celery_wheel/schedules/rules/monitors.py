"""Describes a schedule to Sentry Crons, which knows lines of Unix cron and intervals of whole minutes."""

from typing import Any

from celery_wheel.base.instants import SECOND_US
from celery_wheel.calendars import Calendar, Cron, Crontab, Every
from celery_wheel.schedules.rules.policy import Policy

_MINUTE_US = 60 * SECOND_US
# Unless its monitor is edited, Sentry counts a check-in as missed after this long.
_MARGIN_S = 60


def cron_line(calendar: Calendar) -> str | None:
    """Return the five fields of a cron calendar, unless it fires more than once in a minute."""
    if not isinstance(calendar, Cron | Crontab):
        return None
    fields = calendar.line.split()
    return " ".join(fields[-5:]) if len(fields) == 5 or fields[0].isdecimal() else None


def monitor_config(calendar: Calendar) -> dict[str, Any] | None:
    """Return the configuration of a calendar's monitor, or None if Sentry has no way to say it."""
    schedule: dict[str, Any]
    if line := cron_line(calendar):
        schedule = {"type": "crontab", "value": line}
    elif isinstance(calendar, Every) and not calendar.after_finish and not calendar.period_us % _MINUTE_US:
        schedule = {"type": "interval", "value": calendar.period_us // _MINUTE_US, "unit": "minute"}
    else:
        return None
    return {"schedule": schedule, "timezone": calendar.zone or "UTC"}


def monitor_problem(calendar: Calendar, policy: Policy) -> str | None:
    """Say why Sentry Crons cannot watch a schedule rightly, if it cannot."""
    if monitor_config(calendar) is None:
        what = "exclusions" if calendar.base is not calendar else f"the calendar {calendar.describe()!r}"
        return f"Sentry Crons cannot express {what}, so it gets no check-in"
    if isinstance(calendar, Crontab) and "*" not in calendar.line.split()[2::2]:
        return "Sentry Crons expects a run when either day field matches, so it will report runs as missed"
    if policy.jitter > _MARGIN_S:
        return "Sentry Crons has no jitter, so it will report runs as missed unless the monitor's margin covers it"
    return None
