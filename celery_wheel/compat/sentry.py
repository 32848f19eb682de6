"""What we rely on inside Sentry's integration with Celery. Nothing here imports Sentry unless the app has."""

import sys
from datetime import tzinfo
from typing import Any

from celery.schedules import crontab

_FIELDS = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")


def integration() -> Any:
    """Return the integration if it is switched on in this process, and otherwise None."""
    if "sentry_sdk.integrations.celery" not in sys.modules:
        return None
    return sys.modules["sentry_sdk"].get_client().get_integration("celery")


def has_crons() -> bool:
    """Whether Sentry Crons is told of beat's entries."""
    return bool((found := integration()) and found.monitor_beat_tasks)


def monitors(schedule: str) -> bool:
    """Whether Sentry Crons is on, and `exclude_beat_tasks` does not name this schedule."""
    if not has_crons():
        return False
    from sentry_sdk.utils import match_regex_list

    return not match_regex_list(schedule, integration().exclude_beat_tasks)


class _UnixCrontab(crontab):  # type: ignore[misc]
    """Shows Sentry a line that Celery's `crontab` could not parse. Another schedule says when it is due."""

    def __init__(self, line: str, zone: tzinfo, real: Any) -> None:
        super().__init__(app=real.app)
        for name, text in zip(_FIELDS, line.split(), strict=True):
            setattr(self, f"_orig_{name}", text)
        self.tz, self.is_due, self.remaining_estimate = zone, real.is_due, real.remaining_estimate


def as_crontab(line: str, zone: tzinfo, real: Any) -> Any:
    """Return a stand-in for a schedule, which the integration reports as this line of Unix cron."""
    return _UnixCrontab(line, zone, real)
