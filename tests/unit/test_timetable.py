"""The policies of a schedule, with the time as an argument."""

from datetime import datetime, timedelta, timezone
from itertools import pairwise

import pytest
from celery.schedules import crontab
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_wheel import cron, every, once
from celery_wheel.base.instants import SECOND_US, to_datetime, to_us
from celery_wheel.calendars import to_calendar
from celery_wheel.schedules.rules.definition import calendar_text
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.schedules.rules.timetable import CATCH_UP_RUNS, Previous, Progress, read_timetable

HOURLY = cron("0 * * * *")
LEAD_US = 100_000
IDLE, BUSY = Previous(), Previous(unfinished=True)


def when(clock, day=1):
    return datetime.fromisoformat(f"2026-06-{day:02}T{clock}+00:00")


def at(clock, day=1):
    return to_us(when(clock, day))


def timetable(schedule, crontab_deadline_s=None, **policy):
    text = calendar_text(to_calendar(schedule, "UTC"))
    return read_timetable(text, Policy(**policy).to_text(), crontab_deadline_s)


class Owner:
    """Looks at one schedule whenever its plan asks, as a node does."""

    def __init__(self, table, created_us):
        self.table, self.progress = table, table.begin(Progress(), created_us)
        self.next_check_us = table.next_check_us("s", self.progress)
        self.fired = []

    def run(self, from_us, until_us, previous=lambda now_us: IDLE):
        now_us = from_us - 1
        while self.next_check_us is not None and max(self.next_check_us, now_us) <= until_us:
            now_us = max(self.next_check_us - LEAD_US, now_us + (50_000 if now_us >= from_us else 1))
            plan = self.table.plan("s", self.progress, previous(now_us), now_us, now_us + LEAD_US)
            self.fired += [(one.due_us, max(one.fire_us, now_us)) for one in plan.occurrences]
            self.progress, self.next_check_us = plan.progress, plan.next_check_us
        return self

    @property
    def dues(self):
        return [due_us for due_us, _ in self.fired]


def test_a_start_before_creation_does_not_bring_the_first_run_forward():
    table = timetable(cron("0 15 * * *"), start_at=when("13:58"))
    assert table.begin(Progress(), at("14:00")).due_us == at("15:00")


def test_an_interval_with_a_start_first_fires_then():
    owner = Owner(timetable(every(hours=24), start_at=when("14:30")), at("14:00"))
    assert owner.run(at("14:00"), at("15:00", day=2)).dues == [at("14:30"), at("14:30", day=2)]


def test_an_interval_keeps_the_phase_of_a_start_in_the_past():
    table = timetable(every(hours=1), start_at=when("09:15"))
    assert table.begin(Progress(), at("14:00")).due_us == at("14:15")


def test_a_schedule_fires_only_between_its_start_and_its_end():
    table = timetable(cron("* * * * *"), start_at=when("12:00:30"), end_at=when("12:03:30"))
    owner = Owner(table, at("11:00")).run(at("11:00"), at("13:00"))
    assert owner.dues == [at("12:01"), at("12:02"), at("12:03")]
    assert table.is_over(owner.progress, at("13:00"))


@pytest.mark.parametrize(
    ("policy", "dues", "missed"),
    [
        ({}, ["03:00", "04:00"], 2),
        ({"deadline": 1800}, ["04:00"], 3),
        ({"missed": "all"}, ["01:00", "02:00", "03:00", "04:00"], 0),
        ({"missed": "all", "deadline": 7200}, ["02:00", "03:00", "04:00"], 1),
        ({"end_at": when("02:30")}, ["02:00"], 1),
        ({"missed": "all", "max_runs": 2}, ["01:00", "02:00"], 0),
    ],
)
def test_an_hourly_schedule_that_was_down_until_five_to_four(policy, dues, missed):
    owner = Owner(timetable(HOURLY, **policy), at("00:00")).run(at("03:55"), at("04:30"))
    assert owner.dues == [at(due) for due in dues]
    assert owner.progress.missed == missed


@pytest.mark.parametrize(("schedule", "first"), [(crontab(minute=0), "04:00"), (timedelta(hours=1), "03:00")])
def test_the_starting_deadline_of_beat_applies_to_crontabs_alone(schedule, first):
    owner = Owner(timetable(schedule, crontab_deadline_s=60), at("00:00")).run(at("03:55"), at("04:30"))
    assert owner.dues[0] == at(first)


def test_catching_up_is_paced():
    table = timetable(every(seconds=1), missed="all")
    plan = table.plan("s", Progress(at("00:00")), IDLE, at("01:00"), at("01:00") + LEAD_US)
    assert len(plan.occurrences) == CATCH_UP_RUNS
    assert plan.next_check_us > at("01:00") + LEAD_US


def test_an_interval_shorter_than_the_lead_misses_nothing():
    owner = Owner(timetable(every(milliseconds=10)), at("00:00")).run(at("00:00"), at("00:00:02"))
    assert {later - earlier for earlier, later in pairwise(owner.dues)} == {10_000}


def test_what_fell_due_during_a_pause_is_skipped():
    table = timetable(HOURLY)
    assert table.resume(Progress(at("01:00")), at("01:55")) == Progress(at("02:00"), skipped=1)


def test_a_run_of_150_seconds_makes_a_minutely_schedule_skip_two_in_three():
    owner = Owner(timetable(every(seconds=60), overlap="skip"), at("11:59"))
    owner.run(at("11:59"), at("12:06:30"), lambda now_us: Previous(is_running(owner, now_us, 150)))
    assert owner.dues == [at("12:00"), at("12:03"), at("12:06")]
    assert (owner.progress.skipped, owner.progress.missed) == (4, 0)


def test_a_run_that_ends_just_before_the_next_is_due_causes_no_skip():
    owner = Owner(timetable(every(seconds=60), overlap="skip"), at("11:59"))
    owner.run(at("11:59"), at("12:01:30"), lambda now_us: Previous(is_running(owner, now_us, 59.99)))
    assert owner.dues == [at("12:00"), at("12:01")]


def test_a_queue_holds_one_occurrence_until_the_previous_run_ends():
    owner = Owner(timetable(every(seconds=60), overlap="queue"), at("11:59"))
    owner.run(at("11:59"), at("12:02:50"), lambda now_us: previous_of(owner, now_us, 150))
    assert owner.dues == [at("12:00"), at("12:02")]
    assert at("12:02:30") <= owner.fired[1][1] <= at("12:02:32")
    assert (owner.progress.skipped, owner.progress.missed) == (1, 0)


def test_an_interval_after_finish_counts_from_the_end_of_each_run():
    owner = Owner(timetable(every(seconds=60, after_finish=True)), at("11:59"))
    owner.run(at("11:59"), at("12:07:30"), lambda now_us: previous_of(owner, now_us, 150))
    assert owner.dues == [at("12:00"), at("12:03:30"), at("12:07")]


def is_running(owner, now_us, runtime_s):
    return bool(owner.fired) and now_us < owner.fired[-1][1] + runtime_s * SECOND_US


def previous_of(owner, now_us, runtime_s):
    if not owner.fired or is_running(owner, now_us, runtime_s):
        return BUSY if owner.fired else IDLE
    return Previous(finished_us=owner.fired[-1][1] + runtime_s * SECOND_US)


def test_jitter_spreads_schedules_but_is_the_same_on_every_node():
    table = timetable(HOURLY, jitter=30)
    offsets = [table.fire_us(f"name {number}", at("01:00")) - at("01:00") for number in range(300)]
    assert 0 <= min(offsets) < SECOND_US
    assert 29 * SECOND_US < max(offsets) < 30 * SECOND_US
    assert offsets[0] == 5_047_517


def test_jitter_longer_than_the_period_drops_and_reorders_nothing():
    owner = Owner(timetable(cron("* * * * *"), jitter=3600), at("00:00")).run(at("00:00"), at("01:00"))
    assert owner.dues[:59] == [at("00:01") + minute * 60 * SECOND_US for minute in range(59)]
    assert sorted(owner.fired, key=lambda one: one[1]) == owner.fired


def test_an_edit_to_anything_but_the_calendar_keeps_the_phase():
    old, new = timetable(every(days=7)), timetable(every(days=7), priority="high")
    assert new.revise(old, Progress(at("00:00", day=8)), at("05:00", day=3)).due_us == at("00:00", day=8)


@pytest.mark.parametrize(("days", "due"), [(5, at("00:00", day=6)), (1, at("05:00", day=3))])
def test_a_new_period_counts_the_time_already_waited(days, due):
    old, new = timetable(every(days=7)), timetable(every(days=days))
    assert new.revise(old, Progress(at("00:00", day=8)), at("05:00", day=3)).due_us == due


def test_an_edit_does_not_repeat_an_occurrence_that_was_committed_ahead():
    committed = Progress(at("02:00"), last_us=at("01:00"), fired=1)
    revised = timetable(cron("*/30 * * * *")).revise(timetable(HOURLY), committed, at("01:00") - LEAD_US)
    assert revised.due_us == at("01:30")


def test_raising_max_runs_revives_a_finished_schedule():
    finished = Progress(None, last_us=at("01:00"), fired=1)
    revised = timetable(HOURLY, max_runs=2).revise(timetable(HOURLY, max_runs=1), finished, at("05:10"))
    assert revised.due_us == at("06:00")


@pytest.mark.parametrize(
    "spent", [Progress(last_us=at("12:00"), fired=1), Progress(skipped=1), Progress(missed=1)]
)
def test_an_edit_does_not_revive_a_one_off(spent):
    old, new = timetable(once(when("12:00"))), timetable(once(when("12:00")), priority="low")
    assert new.revise(old, spent, at("13:00")).due_us is None


def test_a_one_off_whose_time_has_passed_is_late_and_not_void():
    assert Owner(timetable(once(when("12:00"))), at("12:00:01")).run(at("12:00:01"), at("13:00")).dues == [
        at("12:00")
    ]


def test_a_30_day_interval_that_last_ran_29_days_ago_fires_in_one_day():
    now = datetime(2026, 6, 1, tzinfo=timezone.utc)
    progress = timetable(every(days=30)).follow(Progress(), to_us(now - timedelta(days=29)))
    assert to_datetime(progress.due_us) == now + timedelta(days=1)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    period_s=st.integers(1, 90),
    policy=st.fixed_dictionaries(
        {},
        optional={
            "missed": st.just("all"),
            "deadline": st.integers(1, 200),
            "jitter": st.integers(1, 200),
            "overlap": st.sampled_from(["skip", "queue", "replace"]),
        },
    ),
    looks=st.lists(st.tuples(st.integers(0, 300_000_000), st.booleans()), max_size=30),
)
def test_every_occurrence_is_fired_missed_or_skipped_exactly_once(period_s, policy, looks):
    table, period_us = timetable(every(seconds=period_s), **policy), period_s * SECOND_US
    now_us = began_us = at("00:00")
    progress, fired = table.begin(Progress(), now_us), []
    for gap_us, is_busy in looks:
        now_us += gap_us
        occurrences, progress, _ = table.plan("s", progress, Previous(is_busy), now_us, now_us + LEAD_US)
        assert all(one.due_us <= one.fire_us <= now_us + LEAD_US for one in occurrences)
        fired += [one.due_us for one in occurrences]
        assert (
            progress.fired + progress.missed + progress.skipped
            == (progress.due_us - began_us) // period_us - 1
        )

    assert fired == sorted(set(fired))
    assert len(fired) == progress.fired
    assert all((due_us - began_us) % period_us == 0 for due_us in fired)
