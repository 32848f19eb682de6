"""Groups: what is in one, finding its runs, and erasing it."""

from datetime import datetime, timedelta, timezone

import pytest
from sqlalchemy import select, update

from celery_wheel import ConflictError, InvalidError, NotFoundError
from celery_wheel.groups import sql as groups
from celery_wheel.groups.api import Group, GroupDeletion
from celery_wheel.runs.searching import search_runs
from celery_wheel.store import schema

STEPS = {"first": {"task": "echo"}, "second": {"task": "echo", "needs": ["first"]}}


def ids(page):
    return {run.id for run in page}


def step(wheel, flow, name):
    return wheel.runs.get(wheel.workflows.get_run(flow.id).steps[name].run_id)


def everything_stored(wheel):
    def read(connection):
        return [row for table in schema.metadata.sorted_tables for row in connection.execute(select(table))]

    return repr(
        [[bytes(v) if isinstance(v, memoryview) else v for v in row] for row in wheel.database.execute(read)]
    )


def test_runs_are_in_the_group_of_their_call_schedule_or_workflow(local):
    assert local.delay(local.echo, group="a").group == "a"
    assert local.delay(local.echo).group is None
    local.delay_many([local.echo.s(), {"signature": local.echo.s(), "group": "c"}], group="b")
    assert [len(local.runs.list(group=group)) for group in "abc"] == [1, 1, 1]
    first = local.delay(local.echo, after="1h", key="k", group="old")
    local.delay(local.echo, after="1h", key="k", group="new", replace=True)
    assert local.runs.get(first.id).group == "new"

    local.schedules.put("hourly", "echo", 3600, group="d", deadline=60)
    assert local.schedules.trigger("hourly").group == "d"
    now = datetime.now(timezone.utc)
    assert local.schedules.backfill("hourly", now - timedelta(hours=2.5), now - timedelta(hours=0.5)) == 2
    assert local.runs.count(group="d") == {"waiting": 3}

    local.workflows.put("flow", STEPS, group="own")
    local.schedules.put("starter", workflow="flow", schedule=3600, group="e")
    local.commit(occurrence := local.schedules.trigger("starter"))
    flows = {
        "own": local.workflows.start("flow"),
        "f": local.workflows.start("flow", group="f"),
        "e": occurrence,
    }
    for group, flow in flows.items():
        local.work(step(local, flow, "first"))
        assert ids(local.workflows.list_runs(group=group)) == {flow.id}
        assert [step(local, flow, name).group for name in STEPS] == [group, group]


def test_runs_are_listed_counted_cancelled_and_replayed_by_group_and_task(wheel):
    other = wheel.app.signature("other")
    made = {
        (group, task.task): [wheel.delay(task, group=group) for _ in range(3)]
        for group in ("a", "A", None)
        for task in (wheel.echo.s(), other)
    }
    for failed, running, _ in made.values():
        wheel.work(failed, "failed")
        assert wheel.claim(running)

    assert ids(wheel.runs.list(group="a")) == ids(made["a", "echo"] + made["a", "other"])
    assert ids(wheel.runs.list(group="a", task="other", state="failed")) == {made["a", "other"][0].id}
    page = wheel.runs.list(task="other", limit=5)
    assert len(ids(page) | ids(wheel.runs.list(task="other", after=page.next))) == 9
    assert wheel.runs.count(task="echo") == {"waiting": 3, "running": 3, "failed": 3}
    assert wheel.runs.count(group="A", state="failed") == {"failed": 2}
    assert wheel.runs.count(group="nobody") == {}
    assert ids(search_runs(wheel.context, text="A")) == ids(wheel.runs.list(group="A"))

    assert wheel.runs.cancel_all(group="a") == 2
    assert wheel.runs.cancel_all(group="a", task="other", force=True) == 1
    assert wheel.runs.count(group="a") == {"running": 1, "failed": 2, "cancelled": 3}
    assert wheel.runs.replay_all(task="other") == 3
    assert wheel.runs.replay_all(group="A") == 1
    assert wheel.runs.count(state="failed") == {"failed": 2}


def test_a_search_finds_a_tasks_runs_behind_any_number_of_others(local):
    rare = local.delay(local.echo, after="9h")
    local.delay_many([local.app.signature("other")] * 30, after="1h")
    assert ids(search_runs(local.context, text="ECH", most_read=10)) == {rare.id}


def test_deleting_a_group_leaves_nothing_of_it_and_touches_no_other(wheel):
    def fill(group):
        secret = {"data": f"secret of {group}"}
        wheel.workflows.put(f"{group}/flow", STEPS, group=group)
        wheel.schedules.sync(group, {f"{group}/task": {"task": "echo", "schedule": 60, "kwargs": secret}})
        wheel.schedules.put(
            f"{group}/start", workflow=f"{group}/flow", schedule=60, kwargs=secret, group=group
        )
        wheel.commit(occurrence := wheel.schedules.trigger(f"{group}/start"))
        wheel.work(step(wheel, occurrence, "first"))
        wheel.work(wheel.schedules.trigger(f"{group}/task"), "failed")
        # The first release gives its runs no group.
        for table in (schema.runs, schema.workflow_runs):
            wheel.in_store(
                lambda sql, _, t=table: sql.execute(update(t).where(t.c.group == group).values(group=None))
            )
        wheel.workflows.start(f"{group}/flow", secret)
        wheel.delay(wheel.echo.s(**secret), after="1h", key=f"{group}/key", group=group)
        sent, running = (wheel.delay(wheel.echo.s(**secret), group=group) for _ in range(2))
        wheel.commit(sent)
        assert wheel.claim(running)
        return sent, running

    (sent, running), _ = fill("leaver"), fill("stayer")
    before = wheel.groups.get("stayer")
    assert before == Group("stayer", 2, 1, {"waiting": 2, "sending": 1, "running": 1}, {"running": 1})

    assert wheel.groups.delete("leaver") == GroupDeletion(schedules=2, workflows=1, runs=8, workflow_runs=2)
    assert "leaver" not in everything_stored(wheel)
    assert "secret of stayer" in everything_stored(wheel)
    assert wheel.groups.get("stayer") == before
    assert wheel.groups.delete("leaver") == GroupDeletion()
    with pytest.raises(NotFoundError):
        wheel.runs.get(sent.id)
    # Its worker has yet to read that it must stop the task.
    assert wheel.state(running) == "cancelled"


def test_a_deletion_that_is_interrupted_is_finished_by_the_next(local, monkeypatch):
    local.delay_many([local.echo.s()] * 1100, after="1h", group="big")
    erase, batches = groups.erase_runs, []

    def erase_once(connection, **given):
        if batches:
            raise KeyboardInterrupt
        batches.append(erase(connection, **given))
        return batches[0]

    monkeypatch.setattr(groups, "erase_runs", erase_once)
    with pytest.raises(KeyboardInterrupt):
        local.groups.delete("big")
    monkeypatch.undo()
    assert local.runs.count() == {"cancelled": 100}
    assert local.groups.delete("big").runs == 100
    assert local.runs.count() == {}


def test_bad_calls_are_refused_and_change_nothing(local):
    local.workflows.put("flow", STEPS, group="a")
    local.schedules.put("inside", "echo", 60, group="a")
    local.schedules.put("outside", workflow="flow", schedule=60)
    with pytest.raises(ConflictError, match="'outside', which is not in the group"):
        local.groups.delete("a")
    for call in (
        lambda: local.groups.delete("beat_schedule"),
        lambda: local.groups.delete(None),
        lambda: local.delay(local.echo, group=7),
        lambda: local.delay_many([local.echo], group=""),
        lambda: local.workflows.start("flow", group="x" * 300),
        local.runs.cancel_all,
    ):
        with pytest.raises(InvalidError, match="group"):
            call()
    assert (local.groups.get("a").schedules, local.runs.count()) == (1, {})
