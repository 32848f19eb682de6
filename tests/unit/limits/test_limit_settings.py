"""`wheel_limits`, and the keys that it reads from a call."""

from uuid import UUID

import pytest
from celery import Celery

from celery_wheel import ConfigError, InvalidError
from celery_wheel.limits.rules.needs import TaskLimits, in_order, is_limited, key_text
from celery_wheel.settings import read_settings
from celery_wheel.settings.limits import Limit


def read(limits, url="sqlite://"):
    app = Celery(set_as_current=False)
    app.conf.update(wheel_url=url, wheel_limits=limits)
    return read_settings(app).limits


@pytest.mark.parametrize(
    ("rate", "starts", "period_s"),
    [
        ("5/s", 5, 1),
        (5, 5, 1),
        (" 100 / minute", 100, 60),
        ("300/15m", 300, 900),
        ("0.5/s", 1, 2),
        (2.5, 3, 1.2),
    ],
)
def test_a_rate_is_read_as_whole_starts_in_a_period(rate, starts, period_s):
    assert read({"x": {"tasks": "a", "rate": rate}})["x"].parsed_rate == (starts, period_s * 1e6)


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        *(
            ({"rate": rate}, r"x\.rate: .* is not a rate")
            for rate in ("fast", "5/x", "5/", "-1/s", "5/M", "5")
        ),
        ({"rate": float("nan")}, "is not a rate"),
        ({"rate": True}, r"x\.rate"),
        ({"rate": "0/s"}, "would let nothing start"),
        ({"rate": "5/100ms"}, "between a second and a year"),
        ({"rate": "20000/s"}, "more than 10,000 a second"),
        *(({"concurrency": number}, r"x\.concurrency") for number in (0, 1.5, True)),
        ({"concurency": 1}, r"x\.concurency: there is no such name.*'concurrency'"),
        ({}, "it limits nothing"),
        ({"rate": 1, "tasks": []}, r"x\.tasks"),
        ({"rate": 1, "per": "order.customer"}, r"x\.per: 'order.customer' is not the name of an argument"),
        ({"rate": 1, "per": "tenant", "fair_by": "tenant"}, "nothing to share"),
    ],
)
def test_a_bad_limit_is_refused_by_name(limit, error):
    with pytest.raises(ConfigError, match=error):
        read({"x": {"tasks": "a"} | limit})


def test_limits_need_a_store_and_plain_names():
    with pytest.raises(ConfigError, match="wheel_limits is set but wheel_url is not"):
        read({"x": {"tasks": "a", "rate": 1}}, url=None)
    with pytest.raises(ConfigError, match="'a b' cannot name a limit"):
        read({"a b": {"tasks": "a", "rate": 1}})


def test_a_key_is_found_by_position_keyword_or_default():
    def sync(first, /, customer=None, *rest, tenant="ours"):
        pass

    limits = TaskLimits("sync", sync, {"x": Limit(tasks="*", rate=1, per="customer", fair_by="tenant")})
    assert limits.needs([1, 7, 8], {}) == limits.needs([1], {"customer": "7"}) == (("x", "7", "ours"),)
    assert limits.needs([1], {"tenant": UUID(int=1)}) == (("x", "None", str(UUID(int=1))),)
    with pytest.raises(InvalidError, match="'customer' of sync, but a object cannot be a key"):
        limits.needs([1, object()], {})


def test_keys_that_no_column_holds_are_still_told_apart():
    values = ["x" * 300, "x" * 301, "a\0", "a\ud800", "a\ufffd", [1, 2], {"a": 1}]
    texts = {key_text(value) for value in values}
    assert len(texts) == len(values)
    assert all(len(text) <= 255 and b"\0" not in text.encode() for text in texts)
    assert key_text({"a": 1, "b": 2}) == key_text({"b": 2, "a": 1})


def test_narrow_limits_are_taken_first_and_celerys_own_tasks_are_free():
    limits = {
        "all": Limit(tasks="*", concurrency=2),
        "export": Limit(tasks="crm.export", rate="1/h"),
        "customer": Limit(tasks="*", concurrency=1, per="customer"),
    }
    assert in_order(limits) == ["customer", "export", "all"]
    assert not is_limited("celery.chord_unlock", limits)
