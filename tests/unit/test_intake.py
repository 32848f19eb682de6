from datetime import datetime, timezone

import pytest

from celery_wheel.base.resources import Resources
from celery_wheel.compat.intake.gate import Ask
from celery_wheel.pools.rules.helping import Order, TimeLimits, asks, order_of_help, time_limits
from celery_wheel.pools.rules.intake import expected_starts, lookahead, wanted
from celery_wheel.pools.rules.overload import Load, next_load, overload_reason, usable_slots
from celery_wheel.pools.worker.member import Member
from celery_wheel.settings.pools import Pool

FULL = Load("memory")


def test_a_worker_is_overloaded_above_either_threshold_and_resumes_a_little_below():
    pool = Pool(cpu_threshold=80, memory_threshold="50%")
    assert overload_reason(pool, Resources(cpu=0.79, memory=0.49), Load()) is None
    assert overload_reason(pool, Resources(cpu=0.9), Load()) == "CPU is 90% in use, and the threshold is 80%"
    assert overload_reason(pool, Resources(memory=0.6), Load()).startswith("memory is 60%")
    assert overload_reason(pool, Resources(cpu=0.79), FULL)
    assert overload_reason(pool, Resources(cpu=0.75), FULL) is None
    assert overload_reason(Pool(), Resources(cpu=1, memory=1), Load()) is None


def test_an_overloaded_worker_lends_one_slot_while_a_backlog_lasts():
    load, usable = Load(), []
    for now_s, has_backlog in [(0, False), (9, True), (13, True), (14, True), (99, True), (100, False)]:
        load = next_load(load, "memory", has_backlog, now_s)
        usable.append(usable_slots(8, load))
    assert usable == [0, 0, 0, 1, 1, 0]
    assert usable_slots(8, next_load(load, None, False, 101)) == 8


@pytest.mark.parametrize(
    ("ends_s", "expected"),
    [
        ([], 0),
        ([9.999] * 2, 0),
        ([9.999] * 20, 20),
        ([9.999] * 1000, 128),
        ([9.9] * 100 + [9.99] * 12, 12),
        ([9.9] * 100, 0),
    ],
)
def test_a_worker_fetches_ahead_only_what_it_has_just_run(ends_s, expected):
    assert lookahead(expected_starts(ends_s, now_s=10), slots=2, limit=1000) == expected


def test_messages_are_asked_for_in_batches():
    assert [wanted(0, 100, held) for held in (100, 51, 50, 0)] == [0, 0, 50, 100]
    assert [wanted(room, 0, 0) for room in (-2, 0, 3)] == [0, 0, 3]
    assert wanted(room=3, ahead=0, held=1) == 2


def test_helped_pools_are_ranked_against_the_helper_and_numbers_as_the_broker_ranks_them():
    helped = {
        "a": Pool(priority="low"),
        "b": Pool(priority="high"),
        "c": Pool(),
        "d": Pool(priority="critical"),
    }
    assert order_of_help(Pool(), helped, low_numbers_first=False) == Order(("d", "b"), ("c",), ("a",))
    numbered = Pool(priority=5), {"a": Pool(priority=2)}
    assert order_of_help(*numbered, low_numbers_first=True).higher == ("a",)
    assert order_of_help(*numbered, low_numbers_first=False).lower == ("a",)


def test_help_never_takes_a_workers_last_slot_from_its_own_queue():
    order = Order(higher=("high",), equal=(), lower=("low",))
    assert asks(order, 3, 3, None, has_own_task=True) == [Ask("high", 3), Ask(None, 3), Ask("low", 2)]
    assert asks(order, 1, 1, None, has_own_task=False) == [Ask(None, 1), Ask("high", 1), Ask(None, 1)]


def test_a_helper_fetches_ahead_only_from_the_queue_whose_tasks_are_quick():
    order = Order(higher=("high",), equal=(), lower=("low",))
    assert asks(order, 40, -20, "high", has_own_task=True) == [Ask("high", 40)]
    assert asks(order, 40, -20, None, has_own_task=True) == [Ask("high", 1), Ask(None, 40)]
    assert asks(order, 40, 0, "low", has_own_task=True) == []


def test_a_helped_tasks_limits_are_the_calls_then_the_tasks_then_its_pools():
    assert time_limits(TimeLimits(1, None), TimeLimits(2, None), TimeLimits(3, 4)) == (1, 4)
    assert time_limits(TimeLimits(None, None), TimeLimits(2, None), TimeLimits(3, None)) == (2, None)


def test_waiting_counts_from_the_later_of_building_and_falling_due(monkeypatch):
    member = Member("a", Pool(), "a", helped={})
    monkeypatch.setattr("time.time", lambda: 1000)
    assert member.recent_wait_s() is None
    due = datetime.fromtimestamp(998, timezone.utc).isoformat().replace("+00:00", "Z")
    member.note_start({"wheel_queued_at": 900, "wheel_due_at": due})
    member.note_start({"wheel_queued_at": 996, "wheel_due_at": "1970-01-01T00:00:00+00:00"})
    member.note_start({"wheel_queued_at": "junk"})
    member.note_start({})
    assert member.recent_wait_s() == 3
    monkeypatch.setattr("time.time", lambda: 1100)
    assert member.recent_wait_s() is None
