"""Sets of schedules. A contender's process rebuilds one from its repr, so this module imports little."""

import struct
import zoneinfo
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import cache

from celery.schedules import crontab

TASK = "noop"
SHIFTED_ZONE = "Shifted"


def shift_zone(folder, instant_s):
    """Define a time zone in which a minute begins at `instant_s`. Returns the environment that finds it.

    A crontab is due only at the start of a minute. In a zone that is some seconds off UTC, as real zones once
    were, that can be whenever we are ready, with no scheduler and no clock tampered with.
    """
    header = struct.pack(">4s16x6l", b"TZif", 0, 0, 0, 0, 1, 4)
    (folder / SHIFTED_ZONE).write_bytes(header + struct.pack(">l2B4s", -instant_s % 60, 0, 0, b"SHF"))
    return {"PYTHONTZPATH": ":".join([str(folder), *zoneinfo.TZPATH])}


def _entry(name, schedule, *args, **options):
    return {"name": name, "task": TASK, "schedule": schedule, "args": list(args), **options}


@cache
def _places_at_work(day):
    import holidays

    return [
        place
        for place in ("DE", "FR", "US", "GB", "JP", "BR", "IN", "AU")
        if day not in holidays.country_holidays(place)
    ]


@dataclass(frozen=True)
class Burst:
    """Daily entries that are all due at `due_s`. The app must be in the shifted zone."""

    count: int
    due_s: int
    argument_bytes: int = 0
    zones: int = 0  # If set, each entry has a cron line of its own, in one of so many real zones.
    rules: bool = False  # With `zones`: a recurrence rule that excludes holidays, in place of each line.

    def entries(self):
        local = datetime.fromtimestamp(self.due_s, zoneinfo.ZoneInfo(SHIFTED_ZONE))
        zones = sorted(name for name in zoneinfo.available_timezones() if "/" in name) if self.zones else []
        for n in range(self.count):
            if self.zones:
                zone = zones[n % self.zones * len(zones) // self.zones]
                schedule = self._own_rule(n, zone) if self.rules else self._own_line(n, zone)
            else:
                schedule = crontab(local.minute, local.hour)
            yield _entry(f"burst-{n}", schedule, n, "x" * self.argument_bytes)

    def _own_rule(self, n, zone):
        at = datetime.fromtimestamp(self.due_s, zoneinfo.ZoneInfo(zone))
        places = _places_at_work(at.date())
        interval, kind = divmod(n // self.zones, 4)
        days = ("DAILY", f"WEEKLY;BYDAY={f'{at:%a}'[:2]},WE", f"MONTHLY;BYMONTHDAY={at.day},-1", "MONTHLY")[
            kind
        ]
        spec = {"rrule": f"FREQ={days};INTERVAL={interval + 1}", "start": at, "tz": zone}
        return spec | {
            "exclude": [f"holidays:{places[n % len(places)]}"],
            "if_excluded": ("skip", "next")[n % 2],
        }

    def _own_line(self, n, zone):
        from celery_wheel import cron

        at = datetime.fromtimestamp(self.due_s, zoneinfo.ZoneInfo(zone))
        # Each field also names another value, and the other minute is far enough away not to come up.
        n, hour = divmod(n, 24)
        n, day = divmod(n, 28)
        n, month = divmod(n, 12)
        minute = (at.minute + 20 + n % 20) % 60
        line = (
            f"{at.second} {at.minute},{minute} {at.hour},{hour} {at.day},{day + 1} {at.month},{month + 1} *"
        )
        return cron(line, tz=zone)


@dataclass(frozen=True)
class Steady:
    """Intervals whose phases are spread evenly: firing number k is due k / `rate` seconds after `start_s`."""

    rate: int
    period_s: int
    start_s: int
    argument_bytes: int = 0

    @property
    def count(self):
        return self.rate * self.period_s

    def entries(self):
        start = datetime.fromtimestamp(self.start_s, timezone.utc)
        for n in range(self.count):
            start_at = start + timedelta(seconds=n / self.rate)
            yield _entry(f"steady-{n}", self.period_s, n, "x" * self.argument_bytes, start_at=start_at)


@dataclass(frozen=True)
class Dormant:
    """Daily entries that are due between 3 and 21 hours from now. The app must be in UTC."""

    count: int

    def entries(self):
        hour = datetime.now(timezone.utc).hour
        times = [crontab(minute, (hour + ahead) % 24) for ahead in range(4, 21) for minute in range(60)]
        for n in range(self.count):
            yield _entry(f"dormant-{n}", times[n % len(times)], n)


@dataclass(frozen=True)
class Single:
    due_s: float

    def entries(self):
        from celery_wheel import once

        yield _entry("single", once(datetime.fromtimestamp(self.due_s, timezone.utc)))
