from datetime import datetime, timezone

import pytest

from celery_wheel.base.resources import Resources
from celery_wheel.pools.rules.intake import (
    Load,
    Pace,
    lookahead,
    must_give_back,
    next_load,
    next_pace,
    overload_reason,
    usable_slots,
    wanted,
)
from celery_wheel.pools.worker.member import Member
from celery_wheel.settings.pools import Pool

FULL = Load("memory")


def pace_after(*runtimes_s):
    pace = Pace()
    for runtime_s in runtimes_s:
        pace = next_pace(pace, runtime_s, now_s=10)
    return pace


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
    ("runtimes_s", "now_s", "expected"),
    [
        ([], 10, 0),
        ([0.0001], 10, 0),
        ([0.0001] * 20, 10, 20),
        ([0.0001] * 1000, 10, 128),
        ([0.0001] * 1000 + [0.004] * 30, 10, 12),
        ([0.0001] * 1000 + [0.1], 10, 0),
        ([0.0001] * 1000, 10.1, 0),
    ],
)
def test_a_worker_fetches_ahead_only_during_a_run_of_quick_tasks(runtimes_s, now_s, expected):
    assert lookahead(Pool(), 2, Load(), pace_after(*runtimes_s), now_s) == expected


def test_messages_go_back_when_quick_tasks_stop_ending_unless_prefetch_was_asked_for():
    pace = pace_after(0.001)
    assert not must_give_back(Pool(), Load(), pace, held_since_s=9, now_s=10.01)
    assert must_give_back(Pool(), Load(), pace, held_since_s=9, now_s=10.1)
    assert not must_give_back(Pool(prefetch=4), Load(), pace, held_since_s=9, now_s=99)
    assert lookahead(Pool(prefetch=4), 2, Load(), Pace(), 99) == 8


def test_an_overloaded_worker_holds_nothing():
    assert must_give_back(Pool(prefetch=4), FULL, pace_after(0.001), held_since_s=10, now_s=10)
    assert lookahead(Pool(prefetch=4), 2, FULL, Pace(), 10) == 0


def test_messages_are_asked_for_in_batches():
    assert [wanted(0, 100, held) for held in (100, 26, 25, 0)] == [0, 0, 75, 100]
    assert [wanted(free, 0, 0) for free in (-2, 0, 3)] == [0, 0, 3]


def test_waiting_counts_from_the_later_of_building_and_falling_due(monkeypatch):
    member = Member("a", Pool(), "a")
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
