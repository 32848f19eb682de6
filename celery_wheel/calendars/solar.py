"""Sunrise, sunset and other solar events, computed by ephem with the observer of Celery's `solar`."""

from dataclasses import dataclass
from datetime import timezone
from functools import lru_cache
from typing import Any

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import SECOND_US, to_datetime, to_us
from celery_wheel.calendars.base import END_US, Calendar
from celery_wheel.calendars.zones import DAY_S

_EVENTS = {
    "dawn_astronomical": "astronomical dawn",
    "dawn_nautical": "nautical dawn",
    "dawn_civil": "civil dawn",
    "sunrise": "sunrise",
    "solar_noon": "solar noon",
    "sunset": "sunset",
    "dusk_civil": "civil dusk",
    "dusk_nautical": "nautical dusk",
    "dusk_astronomical": "astronomical dusk",
}
_MARGIN_S = 60
_LONGEST_SEARCH_DAYS = 366


@dataclass(frozen=True)
class Solar(Calendar):
    """A calendar that is due at one solar event, at one place."""

    event: str
    lat: float
    lon: float

    def __post_init__(self) -> None:
        if not isinstance(self.event, str) or self.event not in _EVENTS:
            raise InvalidError(
                f"solar.event is {self.event!r}, which is not one of {', '.join(_EVENTS)}."
                + suggest(str(self.event), _EVENTS),
                "solar.event",
            )
        for name, limit in (("lat", 90), ("lon", 180)):
            degrees = getattr(self, name)
            if isinstance(degrees, bool) or not hasattr(degrees, "__float__") or not abs(degrees) <= limit:
                raise InvalidError(
                    f"solar.{name} is {degrees!r}, but must be degrees from -{limit} to {limit}.",
                    f"solar.{name}",
                )
            # Adding zero turns -0.0 into 0.0, so that equal calendars have equal specs.
            object.__setattr__(self, name, float(degrees) + 0.0)
        try:
            import ephem  # noqa: F401
        except ImportError:
            raise InvalidError(
                "A solar schedule needs the ephem package. Install celery-wheel[solar].", "solar"
            ) from None

    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        day = after_us // SECOND_US // DAY_S
        while day * DAY_S * SECOND_US < END_US:
            events_s, day = _events_on(self, day)
            for event_s in events_s:
                if event_s * SECOND_US > after_us:
                    return event_s * SECOND_US
        return None

    def describe(self) -> str:
        return f"At {_EVENTS[self.event]} at latitude {self.lat:g}, longitude {self.lon:g}"

    def to_spec(self) -> dict[str, Any]:
        return {"solar": {"event": self.event, "lat": self.lat, "lon": self.lon}}

    def to_celery(self, app: Any) -> Any:
        from celery.schedules import solar

        return solar(self.event, self.lat, self.lon, app=app)


@lru_cache(maxsize=8192)
def _events_on(calendar: Solar, day: int) -> tuple[tuple[int, ...], int]:
    """Return the events of a UTC day, to the second, and the next day that has one.

    ephem's answer varies a little with where its search starts. Always starting from the same point makes
    an event the same instant on every node, so that it cannot fire twice.
    """
    sun = calendar.to_celery(None)
    events_s: list[int] = []
    start_s = day * DAY_S - _MARGIN_S
    while True:
        event_s = _next_event_s(sun, start_s)
        if event_s // DAY_S > day:
            return tuple(events_s), event_s // DAY_S
        if event_s // DAY_S == day:
            events_s.append(event_s)
        start_s = max(start_s, event_s) + _MARGIN_S


def _next_event_s(sun: Any, start_s: int) -> int:
    """Search on past days without the event, as in a polar night, on which Celery's own search fails before 5.7."""
    body, found = sun.ephem.Sun(), sun.ephem.Date(to_datetime(start_s * SECOND_US))
    options = {"use_center": True} if sun.use_center else {}
    for _ in range(_LONGEST_SEARCH_DAYS):
        try:
            found = getattr(sun.cal, sun.method)(body, start=found, **options)
        except sun.ephem.CircumpolarError:
            found = sun.cal.next_antitransit(body, start=found)
        else:
            break
    return round(to_us(found.datetime().replace(tzinfo=timezone.utc)) / SECOND_US)
