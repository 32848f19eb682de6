from datetime import datetime, timezone

import pytest

from celery_wheel.contrib.http.retries import retry_after_s, retry_wait_s
from celery_wheel.settings.connections import Connection

NOW = datetime(2027, 1, 1, 12, tzinfo=timezone.utc)
CONNECTION = Connection(base_url="https://api.example.com")


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        ("1.5", 1.5),
        ("Fri, 01 Jan 2027 12:01:30 GMT", 90),
        ("Friday, 01-Jan-27 12:01:30 GMT", 90),
        ("Fri Jan  1 12:01:30 2027", 90),
        ("Fri, 01 Jan 2027 11:00:00 GMT", 0),
        ("Fri, 99 Jan 2027 12:01:30 GMT", 0),
        *((unreadable, 0) for unreadable in ("", "soon", "-5", "nan", "inf")),
    ],
)
def test_retry_after_is_seconds_or_a_date(header, seconds):
    assert retry_after_s(header, NOW) == seconds


def test_the_backoff_doubles_to_its_limit_and_is_spread_over_its_upper_half():
    assert [retry_wait_s(CONNECTION, n, 0, spread=0) for n in (0, 1, 2, 8, 1_000)] == [2, 4, 8, 300, 300]
    assert retry_wait_s(CONNECTION, 2, 0, spread=1) == 4


def test_the_wait_is_never_shorter_than_the_service_asked_up_to_a_limit():
    assert retry_wait_s(CONNECTION, 0, 900, spread=1) == 900
    assert retry_wait_s(CONNECTION, 3, 1, spread=0) == 16
    assert retry_wait_s(CONNECTION, 0, retry_after_s("9" * 400, NOW), spread=0) == 3_600
