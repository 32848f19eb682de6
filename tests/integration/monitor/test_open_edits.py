"""A user's open transaction holds up only the runs that it concerns, and never a node's own work."""

import pytest

from celery_wheel.base.instants import SECOND_US
from celery_wheel.node.firing.commit import Commit
from celery_wheel.node.firing.meter import Meter
from celery_wheel.node.firing.planning import CommitContext
from celery_wheel.node.firing.recorder import SendRecorder
from celery_wheel.node.maintenance.dead_workers import DeadWorkerReaper
from celery_wheel.store.transactions import transaction
from tests.support.variants import soaking


@pytest.fixture(params=["postgresql", *soaking("mariadb")])
def wheel(request, stage, redis_url):
    return stage(request.getfixturevalue(f"{request.param}_url"), broker_url=redis_url)


def test_a_dead_workers_other_runs_are_settled_while_a_schedule_or_a_run_is_locked(wheel):
    wheel.schedules.put("edited", "echo", "1d", pause_after_failures=1)
    runs = [wheel.schedules.trigger("edited"), wheel.delay(wheel.echo), wheel.delay(wheel.echo)]
    for run in runs:
        wheel.start(run)
    wheel.wait("1h")
    reaper = DeadWorkerReaper(wheel.context, wheel.database, SECOND_US)

    with wheel.database.connect() as user:
        user.exec_driver_sql("BEGIN")
        user.exec_driver_sql("SELECT name FROM celery_wheel_schedules FOR UPDATE").all()
        user.exec_driver_sql(f"SELECT id FROM celery_wheel_runs WHERE id = '{runs[1].id}' FOR UPDATE").all()
        reaper.reap()
        assert [wheel.runs.get(run.id).state for run in runs] == ["running", "running", "lost"]
        user.exec_driver_sql("ROLLBACK")

    reaper.reap()
    assert {wheel.runs.get(run.id).state for run in runs} == {"lost"}
    assert wheel.schedules.get("edited").paused


def test_a_node_does_not_wait_for_the_schedule_of_a_workflow_whose_step_it_fails(wheel):
    wheel.workflows.put("unanswered", {"only": {"wait_for": "approved", "at_most": "1h"}})
    wheel.workflows.put("unsendable", {"only": "echo"})
    recorder = SendRecorder(wheel.database, Meter())
    context = CommitContext(wheel.database, recorder, None, "", None)

    def commit(ids):
        with wheel.database.connect() as connection, transaction(connection):
            commit = Commit(connection, context, wheel.clock.at_us, wheel.clock.at_us)
            commit.take_runs(ids)
        recorder.open(commit.firings)
        for firing in commit.firings:
            recorder.unsent(firing, "It cannot be built.", is_transient=False)
        recorder.step()

    for name in ("unanswered", "unsendable"):
        wheel.schedules.put(name, schedule="1d", workflow=name, pause_after_failures=1)
    commit(ids := [wheel.schedules.trigger(name).id for name in ("unanswered", "unsendable")])
    steps = [wheel.workflows.step_runs(id, "only")[0].id for id in ids]
    wheel.wait("2h")

    with wheel.database.connect() as user:
        user.exec_driver_sql("BEGIN")
        user.exec_driver_sql("SELECT name FROM celery_wheel_schedules FOR UPDATE").all()
        commit(steps)
        assert [wheel.workflows.get_run(id).state for id in ids] == ["running"] * 2
        user.exec_driver_sql("ROLLBACK")

    wheel.wait("1h")
    commit(steps)
    assert [wheel.workflows.get_run(id).state for id in ids] == ["failed"] * 2
    assert [schedule.paused for schedule in wheel.schedules.list()] == [True] * 2
