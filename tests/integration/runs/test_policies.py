"""A schedule's and a run's policies hold however the run was made."""

from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery

from celery_wheel import ConflictError, Wheel, cron, every
from celery_wheel.base.instants import SECOND_US, to_us
from celery_wheel.runs.building import stored_message
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.sql import firing, rows
from celery_wheel.schedules import turns
from celery_wheel.testing import Timeline
from celery_wheel.workflows.sql import definitions, lifecycle
from celery_wheel.workflows.sql.advancing import Outbox
from celery_wheel.workflows.steps import StepBuilder

HOUR = timedelta(hours=1)
ECHO = {"task": "echo"}


def now():
    return datetime.now(timezone.utc)


def is_due(wheel, run):
    return wheel.runs.get(run.id).send_at <= now() + timedelta(seconds=0.1)


def previous(wheel, name):
    return wheel.in_store(turns.previous_runs, [name], wheel.database.now_us())[0][name]


@pytest.mark.parametrize("overlap", ["skip", "queue", "replace"])
def test_a_second_trigger_waits_for_the_first(wheel, overlap):
    wheel.schedules.put("a", "echo", 3600, overlap=overlap)
    first, second = wheel.schedules.trigger("a"), wheel.schedules.trigger("a")

    assert wheel.commit(second, first) == [first.id]
    assert wheel.claim(first)
    assert wheel.commit(second) == []
    wheel.end(first)

    assert is_due(wheel, second)
    assert wheel.commit(second) == [second.id]


def test_triggers_overlap_where_the_policy_allows(local):
    local.schedules.put("a", "echo", 3600)
    assert len(local.commit(local.schedules.trigger("a"), local.schedules.trigger("a"))) == 2


def test_a_backfill_runs_one_occurrence_at_a_time_with_all_its_shards(wheel):
    wheel.schedules.put("a", "echo", cron("0 * * * *"), overlap="skip", shards=2)
    assert wheel.schedules.backfill("a", now() - 4 * HOUR, now()) == 8
    every_run = list(wheel.runs.list(oldest_first=True))

    for first in range(0, 8, 2):
        shards = every_run[first : first + 2]
        assert set(wheel.commit(*every_run)) == {run.id for run in shards}
        # Only the next in line is looked at again soon.
        assert sum(run.send_at < now() + HOUR / 60 for run in wheel.runs.list(state="waiting")) <= 2
        wheel.work(shards[0])
        assert wheel.commit(*every_run[first + 2 :]) == []
        wheel.work(shards[1])


def test_a_replay_of_an_old_occurrence_waits_and_then_holds_back_the_next_firing(wheel):
    wheel.schedules.put("a", "echo", cron("0 * * * *"), overlap="skip")
    wheel.schedules.backfill("a", now() - HOUR, now())
    (old,) = wheel.runs.list()
    wheel.commit(old)
    wheel.work(old, "failed")
    wheel.commit(later := wheel.schedules.trigger("a"))
    fired = f"UPDATE celery_wheel_schedules SET last_us = {to_us(later.due_at)}"
    wheel.database.execute(lambda connection: connection.exec_driver_sql(fired))

    wheel.runs.replay(old.id)
    assert wheel.commit(old) == []
    wheel.work(later)
    assert not previous(wheel, "a").unfinished
    assert wheel.commit(old) == [old.id]
    assert previous(wheel, "a").unfinished


def test_a_cancelled_task_keeps_the_turn_until_it_has_stopped(local):
    local.schedules.put("a", "echo", 3600, overlap="replace")
    local.commit(first := local.schedules.trigger("a"))
    local.claim(first)
    assert local.cancel(first.id, force=True)

    assert local.commit(second := local.schedules.trigger("a")) == []
    local.end(first, "failed")
    assert (local.state(first), local.commit(second)) == ("cancelled", [second.id])


def test_a_resume_waits_for_the_occurrence_that_is_running(wheel):
    flows = wheel.workflows
    flows.put("f", {"only": ECHO})
    wheel.schedules.put("a", workflow="f", schedule=3600, overlap="skip")
    wheel.commit(first := wheel.schedules.trigger("a"))
    wheel.work(flows.step_runs(first.id, "only")[0], "failed")
    wheel.commit(second := wheel.schedules.trigger("a"))

    assert flows.resume(first.id).state == "failed"
    assert wheel.commit(first) == []
    wheel.work(flows.step_runs(second.id, "only")[0])

    assert wheel.commit(first) == [first.id]
    assert flows.get_run(first.id).steps["only"].state == "waiting"


def test_a_bulk_replay_leaves_a_cancelled_workflow_run_cancelled(wheel):
    flows = wheel.workflows
    flows.put("f", {"bad": ECHO, "slow": ECHO, "last": {**ECHO, "needs": ["bad"]}})
    cancelled, failing = flows.start("f"), flows.start("f")
    for run in (cancelled, failing):
        wheel.work(flows.step_runs(run.id, "bad")[0], "failed")
    flows.cancel(cancelled.id)

    assert wheel.runs.replay_all() == 1
    assert wheel.runs.replay_all(state="cancelled") == 0

    assert flows.get_run(cancelled.id).state == "cancelled"
    assert flows.get_run(failing.id).steps["bad"].state == "waiting"


def test_a_replay_passes_over_a_run_that_has_changed_since_it_was_read(local):
    local.work(run := local.delay(local.echo), "failed")
    seen = local.runs.get(run.id)
    assert local.runs.replay_many([seen]) == 1
    local.work(run)
    assert local.runs.replay_many([seen]) == 0


def test_a_replay_forgets_the_old_result(client, sqlite_url):
    wheel = client(sqlite_url, result_backend="cache+memory://")
    wheel.work(run := wheel.delay(wheel.echo))
    wheel.app.backend.mark_as_done(run.task_id, "old")
    wheel.runs.replay(run.id)
    assert wheel.app.AsyncResult(run.task_id).state == "PENDING"


def test_a_resume_does_not_shorten_a_wait(local):
    local.workflows.put("f", {"later": {**ECHO, "wait": "2h"}})
    run = local.workflows.start("f")
    local.workflows.cancel(run.id)
    local.workflows.resume(run.id)
    assert local.workflows.step_runs(run.id, "later")[0].send_at == run.created_at + 2 * HOUR


def test_a_deadline_is_stored_for_the_worker_but_not_for_a_trigger():
    app = Celery(set_as_current=False)
    app.conf.beat_schedule = {}
    start = datetime(2030, 1, 1, tzinfo=timezone.utc)
    with Timeline(app, start) as timeline:
        wheel = Wheel(app)
        wheel.schedules.put("a", "elsewhere", every(hours=1), deadline="3s", external=True)
        triggered = wheel.schedules.trigger("a")
        timeline.advance(hours=1)
        fired = wheel.runs.list(schedule="a")[0]
        (database,) = wheel.context.store.databases
        found = database.execute(lambda connection: rows.read(connection, database, [fired.id, triggered.id]))
    assert found[fired.id].start_by_us == to_us(start + HOUR) + 3 * SECOND_US
    assert found[triggered.id].start_by_us is None


@pytest.mark.parametrize("calendar", [cron("0 9 * * *", tz="UTC"), every(days=1)])
def test_a_backfill_stays_within_its_schedules_start_and_end(local, calendar):
    def day(number, hour=0):
        return datetime(2020, 12, 1, hour, tzinfo=timezone.utc) + timedelta(days=number - 1)

    local.schedules.put("a", "echo", calendar, start_at=day(29, 9), end_at=day(31))
    assert local.schedules.backfill("a", day(26), day(33)) == 2
    assert [run.due_at for run in local.runs.list()] == [day(30, 9), day(29, 9)]


@pytest.mark.parametrize(
    ("expires", "after_retry", "after_replay"),
    [(1, "renewed", "renewed"), (datetime(2020, 1, 1, tzinfo=timezone.utc), "past", None)],
)
def test_expires_counts_again_for_a_retry_or_replay(local, expires, after_retry, after_replay):
    later_us = local.database.now_us() + 100 * SECOND_US

    def expiry():
        (due,) = local.in_store(firing.lock_due_runs, [run.id], later_us)
        if (header := stored_message(due, later_us).headers["expires"]) is None:
            return None
        left_s = (to_us(datetime.fromisoformat(header)) - later_us) / SECOND_US
        return "renewed" if left_s == pytest.approx(1) else "past" if left_s < 0 else left_s

    run = local.delay(local.echo.s().set(expires=expires), retries=1)
    assert expiry() == "past"
    local.work(run, "failed")
    assert expiry() == after_retry
    local.work(run, "failed")
    local.runs.replay(run.id)
    assert expiry() == after_replay


def test_a_workflow_from_another_processs_code_changes_only_by_a_deploy(client, sqlite_url):
    deployed, other = client(sqlite_url), client(sqlite_url)
    deployed.workflow("f", {"only": ECHO})
    deployed.workflows.start("f")

    for change in (lambda: other.workflows.put("f", {"else": ECHO}), lambda: other.workflows.delete("f")):
        with pytest.raises(ConflictError, match="defined in code"):
            change()

    other.in_store(definitions.save_from_code, [], 0)
    assert other.workflows.put("f", {"else": ECHO}).version == 2


def test_a_step_that_is_claimed_again_reopens_its_workflow_run(local):
    local.workflows.put("f", {"only": ECHO})
    run = local.workflows.start("f")
    local.work(step := local.workflows.step_runs(run.id, "only")[0], "lost")
    assert local.workflows.get_run(run.id).state == "failed"

    local.in_store(lifecycle.reopen, [step.id], local.database.now_us())

    assert local.workflows.get_run(run.id).state == "running"


def test_a_worker_hands_a_result_to_the_next_step_without_reading_or_storing_it_again(local):
    @local.app.task(name="then", shared=False)
    def then(first):
        pass

    local.workflows.put("f", {"first": ECHO, "then": {"task": then, "needs": ["first"]}})
    local.claim(first := local.workflows.step_runs(local.workflows.start("f").id, "first")[0])
    outbox, now_us = Outbox(bool), local.database.now_us()
    local.in_store(lifecycle.end, [Ending(first.id, "succeeded", now_us, result='"seven"')], now_us, outbox)
    (handed,) = outbox.runs
    (stored,) = local.in_store(firing.lock_due_runs, [handed.id], now_us + 10**9)
    builder = StepBuilder(local.context)

    assert "known" not in stored.call
    assert builder.build(stored).headers["kwargsrepr"] == "{'first': 'seven'}"
    local.database.execute(lambda connection: connection.exec_driver_sql("DELETE FROM celery_wheel_runs"))
    assert builder.build(handed).headers["kwargsrepr"] == "{'first': 'seven'}"
