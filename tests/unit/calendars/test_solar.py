import random
import sys
from datetime import timezone
from itertools import pairwise

import pytest
from celery.schedules import solar

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_datetime
from celery_wheel.calendars import Solar, to_calendar, upcoming
from tests.unit.calendars.moments import HOUR_US, at, check_against, firings

# Older Celery raises TypeError on a day without the event.
ARCTIC = pytest.param((69.65, 18.96), marks=pytest.mark.newest)


@pytest.mark.parametrize("event", sorted(solar._all_events))
@pytest.mark.parametrize("place", [(48.85, 2.35), (-37.81, 144.96), (23.8, 90.4), ARCTIC])
def test_a_solar_calendar_agrees_with_celery_to_the_second(event, place):
    calendar = to_calendar(solar(event, *place), "UTC")
    celerys = solar(event, *place, nowfun=lambda: to_datetime(0))
    celerys.tz = timezone.utc
    found_us = upcoming(calendar, at("2026-03-01"), 90)
    for last_us, next_us in pairwise(found_us):
        expected = celerys.remaining_estimate(to_datetime(last_us + HOUR_US))
        assert next_us / 1e6 == pytest.approx(expected.total_seconds(), abs=1)
    check_against(calendar, found_us, random.Random(0))


@pytest.mark.oldest
def test_sunrise_waits_out_the_polar_night():
    assert firings(Solar("sunrise", 78.22, 15.65), "2026-11-15", 1)[0].startswith("2027-02-1")


def test_the_extra_is_named_when_ephem_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "ephem", None)
    with pytest.raises(InvalidError, match=r"celery-wheel\[solar\]"):
        Solar("sunrise", 0, 0)
