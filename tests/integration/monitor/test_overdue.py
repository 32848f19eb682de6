"""`start_within` and `finish_within`."""

from datetime import datetime, timedelta, timezone

import pytest

from celery_wheel import InvalidError, cron
from celery_wheel.base.instants import HELD_US
from celery_wheel.monitor.alerts import sql as alerts
from celery_wheel.node.maintenance.overdue_runs import OverdueReporter
from celery_wheel.runs.rules.incidents import expectations_of
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import firing
from tests.support.checking import app_with, problems


def test_each_limit_is_reported_once_and_stops_nothing(wheel):
    run = wheel.delay(wheel.echo, after="1h", start_within="10m", finish_within="1h")
    wheel.wait("70m")
    assert wheel.survey() == []
    wheel.wait(1)
    assert (wheel.survey(), wheel.survey()) == ([(run.id, "start_within")], [])
    assert wheel.concern("overdue_runs") == "1 run overdue by start_within or finish_within: echo."
    wheel.start(run)
    assert wheel.concern("overdue_runs") is None

    wheel.wait("50m")
    assert (wheel.survey(), wheel.survey()) == ([(run.id, "finish_within")], [])
    wheel.wait("3d")
    wheel.prune()
    assert wheel.concern("overdue_runs").startswith("1 run overdue")
    wheel.end(run)
    assert (wheel.runs.get(run.id).state, wheel.concern("overdue_runs")) == ("succeeded", None)


def test_a_signal_outlives_the_node_that_recorded_it_and_a_slow_receiver_gets_no_second(wheel):
    run, unsent = wheel.delay(wheel.echo, start_within=1), []
    doomed = OverdueReporter(wheel.database, lambda task, send: unsent.append(send))
    for _ in range(2):
        wheel.wait(31)
        doomed.report()
        assert (len(unsent), wheel.survey()) == (1, [])
    wheel.work(run)

    wheel.wait(31)
    assert wheel.survey() == [(run.id, "start_within")]
    wheel.wait(31)
    assert wheel.survey() == []
    assert len(wheel.in_store(alerts.gather, wheel.clock.at_us)) == 1


def test_a_run_that_caught_up_while_no_node_looked_is_still_reported(local):
    prompt, late, cancelled = (local.delay(local.echo, start_within=60, finish_within=90) for _ in range(3))
    local.cancel(cancelled.id)
    local.work(prompt, takes=89)
    local.work(late, takes=2)
    local.wait("1h")
    assert local.survey() == [(late.id, "start_within"), (late.id, "finish_within")]


def test_a_retry_has_started_but_has_not_finished(local):
    run = local.delay(local.echo, retries=1, backoff="1h", start_within=60, finish_within=90)
    local.work(run, "failed")
    local.wait("5m")
    assert local.survey() == [(run.id, "finish_within")]


def test_a_run_that_is_held_or_was_replayed_is_not_reported(local):
    held, replayed = (local.delay(local.echo, finish_within=60) for _ in range(2))
    local.in_store(firing.put_off, [held.id], HELD_US)
    local.runs.replay(local.work(replayed, "failed").id)
    local.wait("5m")
    assert local.survey() == []


def test_an_occurrence_counts_from_its_due_time_and_jitter_however_late_it_is_fired():
    run = RunRecord("id", 0, 0, 0, due_us=10**6, policy='{"start_within":60.0,"jitter":5.0}')
    assert [one.by_us for one in expectations_of(run, now_us=10**9)] == [66 * 10**6]


def test_a_replaced_delay_goes_by_its_new_time_and_keywords(wheel):
    run = wheel.delay(wheel.echo, key="k", start_within=60, finish_within=60)
    wheel.delay(wheel.echo, key="k", replace=True, after="1h", start_within=60)
    wheel.wait("1h")
    assert wheel.survey() == []
    wheel.wait(61)
    assert wheel.survey() == [(run.id, "start_within")]


def test_a_backfill_counts_from_when_it_was_asked_for(local):
    local.schedules.put("daily", "echo", cron("0 0 * * *"), start_within="10m")
    start = datetime(2020, 1, 1, tzinfo=timezone.utc)
    assert local.schedules.backfill("daily", start, start + timedelta(hours=1)) == 1
    local.wait("9m")
    assert local.survey() == []
    local.wait("2m")
    assert [limit for _, limit in local.survey()] == ["start_within"]


def test_a_step_counts_from_when_it_is_ready(local):
    local.workflows.put(
        "w", {"a": "echo", "b": {"task": "echo", "needs": "a", "wait": 30, "start_within": 60}}
    )
    flow = local.workflows.start("w")
    local.work(local.workflows.step_runs(flow.id, "a")[0], takes="1h")
    local.wait(90)
    assert local.survey() == []
    local.wait(1)
    assert local.survey() == [(local.workflows.step_runs(flow.id, "b")[0].id, "start_within")]


@pytest.mark.parametrize("keyword", ["start_within", "finish_within"])
def test_without_wheel_url_the_keywords_are_refused(keyword):
    app = app_with(beat_schedule={"a": {"task": "tick", "args": [1], "schedule": 60, keyword: 5}})
    assert keyword in problems(app)["error entries"]


def test_a_limit_must_be_longer_than_nothing(local):
    with pytest.raises(InvalidError, match="start_within"):
        local.delay(local.echo, start_within=0)
