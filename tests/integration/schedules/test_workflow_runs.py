"""Workflow runs on every database. The test stands in for the node and the workers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from celery_wheel import ConflictError, NotFoundError
from celery_wheel.node.firing.commit import Commit
from celery_wheel.node.firing.planning import CommitContext
from celery_wheel.node.firing.recorder import SendRecorder
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.runs.sql import firing, sweeping
from celery_wheel.store import schema
from celery_wheel.workflows.rules.calls import signal_id
from celery_wheel.workflows.sql import lifecycle, workflow_runs
from celery_wheel.workflows.sql.advancing import Outbox
from tests.support import fleet, free_port

TASK = {"task": "shop.report"}
DIAMOND = {
    "first": TASK,
    "left": {**TASK, "needs": ["first"], "shards": 3},
    "right": {**TASK, "needs": ["first"]},
    "join": {**TASK, "needs": ["left", "right"]},
}


class Stage:
    def __init__(self, wheel):
        self.wheel, self.flows = wheel, wheel.workflows
        (self.database,) = wheel.context.store.databases
        self.flows.put("diamond", DIAMOND)

    def start(self):
        self.id = self.flows.start("diamond").id
        return self

    def run_of(self, step, shard=0):
        return self.flows.step_runs(self.id, step)[shard]

    def end(self, step, outcome="succeeded", shard=0, claim=True, outbox=None):
        run, database = self.run_of(step, shard), self.database
        if claim:
            assert fleet.claim(database, Ticket(run.id, run.attempt))
        error = None if outcome == "succeeded" else "no good"
        ending = Ending(run.id, outcome, database.now_us(), error, run.attempt, result=str(shard))
        database.transact(lambda c: lifecycle.end(c, database, [ending], database.now_us(), outbox))

    def end_the_middle(self):
        for step, shard in (("left", 0), ("left", 1), ("left", 2), ("right", 0)):
            if self.run_of(step, shard).state != "succeeded":
                self.end(step, shard=shard)

    def commit(self, id):
        """As a node does when an occurrence is due."""
        self.fall_due(id, 0)
        self.id = id

    def fall_due(self, id, after_s, ahead_s=1):
        database, now_us = self.database, self.database.now_us() + after_s * 10**6
        terms = CommitContext(database, SendRecorder(database, None), None, "", None)
        database.transact(lambda c: Commit(c, terms, now_us, now_us + ahead_s * 10**6).take_runs([id]))

    @property
    def states(self):
        run = self.flows.get_run(self.id)
        return " ".join([f"{run.state}:", *(step.state for step in run.steps.values())])


@pytest.fixture
def stage(make_wheel, database_url):
    return Stage(make_wheel(database_url))


def test_a_join_begins_once_however_many_of_its_needs_end_together(stage):
    assert stage.start().states == "running: waiting pending pending pending"
    stage.end("first")
    outboxes = {end: Outbox(bool) for end in (("left", 0), ("left", 1), ("left", 2), ("right", 0))}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda end: stage.end(end[0], shard=end[1], outbox=outboxes[end]), outboxes))
    assert [run.id for outbox in outboxes.values() for run in outbox.runs] == [stage.run_of("join").id]
    assert stage.run_of("join").state == "sending"
    assert stage.flows.result(stage.id, "left") == [0, 1, 2]
    # A worker repeats a report whose commit it did not hear of.
    stage.end("right", claim=False)
    stage.end("join")
    assert stage.states == "succeeded: succeeded succeeded succeeded succeeded"
    for refused in (stage.flows.cancel, stage.flows.resume):
        with pytest.raises(ConflictError):
            refused(stage.id)
    with pytest.raises(ConflictError, match="has succeeded as part of a workflow"):
        stage.wheel.runs.replay(stage.run_of("first").id)


def test_a_failed_run_goes_on_by_resume_by_replay_or_by_a_late_report(stage):
    stage.start().end("first", "lost")
    assert stage.states == "failed: failed skipped skipped skipped"
    stage.end("first", claim=False)
    assert stage.states == "running: succeeded waiting waiting pending"

    stage.end("left", "failed", shard=1)
    stage.end("left", shard=0)
    stage.end("left", shard=2)
    assert stage.states == "running: succeeded failed waiting pending"
    stage.end("right")
    assert stage.flows.get_run(stage.id).error == "Step 'left' failed: no good"
    stage.flows.put("diamond", {"other": TASK})
    resumed = stage.flows.resume(stage.id)
    assert (resumed.version, resumed.error, resumed.steps["left"].error) == (1, None, None)
    assert [run.attempt for run in stage.flows.step_runs(stage.id, "left")] == [0, 1, 0]

    stage.end_the_middle()
    stage.end("join", "failed")
    stage.wheel.runs.replay(stage.run_of("join").id)
    assert stage.states == "running: succeeded succeeded succeeded waiting"
    stage.end("join")
    assert stage.states.startswith("succeeded")


def test_cancelling_a_run_or_one_step_ends_the_run_and_can_be_undone(stage):
    stage.start().end("first")
    assert stage.wheel.cancel(stage.run_of("right").id)
    for shard in range(3):
        stage.end("left", shard=shard)
    assert stage.states == "cancelled: succeeded succeeded cancelled skipped"
    stage.flows.resume(stage.id)
    stage.end("right")
    stage.flows.cancel(stage.id)
    assert stage.states == "cancelled: succeeded succeeded succeeded cancelled"
    assert stage.run_of("join").state == "cancelled"

    stage.start().end("first", "lost")
    stage.flows.resume(stage.id)
    stage.flows.cancel(stage.id)
    stage.end("first", claim=False)
    assert stage.states == "cancelled: cancelled skipped skipped skipped"


def test_an_occurrence_lasts_as_long_as_its_workflow_run_and_its_retry_resumes_it(stage):
    wheel = stage.wheel
    keywords = {"kwargs": {"day": 1}, "retries": 1, "backoff": 0, "pause_after_failures": 1}
    wheel.schedules.put("nightly", workflow="diamond", schedule=3600, **keywords)
    stage.commit(wheel.schedules.trigger("nightly").id)
    assert stage.flows.get_run(stage.id).kwargs == {"day": 1}
    stage.end("first", "failed")
    assert wheel.runs.get(stage.id).state == "waiting"
    stage.commit(stage.id)
    assert (wheel.runs.get(stage.id).state, stage.run_of("first").attempt) == ("running", 1)
    stage.end("first", "failed")
    assert wheel.runs.get(stage.id).error == "Step 'first' failed: no good"
    assert wheel.schedules.get("nightly").state == "paused"

    stage.flows.resume(stage.id)
    assert wheel.cancel(stage.id, force=True)
    assert stage.states == "cancelled: cancelled skipped skipped skipped"
    with pytest.raises(ConflictError, match="started by the schedule 'nightly'"):
        stage.flows.delete("diamond")


def test_a_late_success_of_the_last_step_corrects_the_occurrence_too(stage):
    stage.wheel.schedules.put("nightly", workflow="diamond", schedule=3600)
    stage.commit(stage.wheel.schedules.trigger("nightly").id)
    stage.end("first")
    stage.end_the_middle()
    stage.end("join", "lost")
    assert stage.wheel.runs.get(stage.id).state == "failed"
    stage.end("join", claim=False)
    assert stage.wheel.runs.get(stage.id).state == "succeeded"


def test_a_step_that_was_given_up_for_gone_cannot_start_once_its_run_is_cancelled(stage):
    stage.start().end("first")
    right = stage.run_of("right")
    stage.database.execute(lambda c: firing.commit(c, stage.database, [right.id], 0))
    stage.end("right", "untracked", claim=False)
    stage.flows.cancel(stage.id)
    assert stage.run_of("right").state == "cancelled"


def test_a_key_starts_one_run_and_runs_are_listed_in_pages(stage):
    flows = stage.flows
    with ThreadPoolExecutor(4) as pool:
        (keyed,) = set(pool.map(lambda _: flows.start("diamond", key="video 7").id, range(4)))
    assert len(stage.wheel.runs.list()) == 1
    flows.put("other", {"only": TASK})
    ids = [keyed, flows.start("other", key="video 7").id, flows.start("diamond", key="Video 7").id]
    flows.cancel(keyed)
    assert flows.start("diamond", key="video 7").state == "cancelled"
    first = flows.list_runs(limit=2)
    assert [run.id for run in (*first, *flows.list_runs(after=first.next))] == ids[::-1]
    assert [run.id for run in flows.list_runs("diamond", state="running")] == ids[2:]
    assert [run.id for run in flows.list_runs(until=first[1].created_at, since=first[1].created_at)] == ids[
        1:2
    ]


def test_steps_are_pruned_with_their_run_and_not_before(stage):
    database = stage.database
    stage.start().end("first")
    later_us = database.now_us() + 10**9
    assert not database.execute(lambda c: sweeping.old_runs(c, database, ["succeeded"], later_us))
    stage.flows.cancel(stage.id)
    gone, kept = stage.id, stage.start().id
    database.transact(lambda c: workflow_runs.prune(c, database, ["cancelled"], later_us))
    assert [run.id for run in stage.flows.list_runs()] == [kept]
    assert database.execute(lambda c: c.scalar(select(func.count()).select_from(schema.runs))) == 1
    with pytest.raises(NotFoundError):
        stage.flows.get_run(gone)


APPROVAL = {
    "first": TASK,
    "approval": {"wait_for": "approved", "at_most": "1h", "needs": ["first"]},
    "each": {**TASK, "map": "approval"},
}


def start_approval(stage):
    stage.flows.put("approval", APPROVAL)
    stage.id = stage.flows.start("approval").id


def test_of_signals_that_race_each_other_and_the_wait_one_counts_and_none_is_lost(stage):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            start_approval(stage)
            ending = pool.submit(stage.end, "first")
            firsts = list(
                pool.map(lambda size: stage.flows.signal(stage.id, "approved", [0] * size), (1, 2, 3))
            )
            ending.result()
            assert sorted(firsts) == [False, False, True]
            assert len(stage.flows.step_runs(stage.id, "each")) == firsts.index(True) + 1


def test_a_signal_joins_the_callers_transaction(stage, database_url, closing):
    connection = closing(sa.create_engine(database_url, poolclass=sa.NullPool).connect())
    start_approval(stage)
    stage.end("first")
    id = stage.id
    with Session(connection) as session:
        assert stage.flows.signal(id, "approved", ["undone"], connection=session)
        session.rollback()
        assert stage.flows.signal(id, "approved", ["kept", "too"], connection=session)
        assert not stage.flows.signal(id, "approved", ["repeated"], connection=session)
        assert stage.states == "running: succeeded waiting pending"
        session.commit()
    assert stage.flows.result(id, "approval") == ["kept", "too"]
    # The caller has published them itself.
    assert [run.state for run in stage.flows.step_runs(id, "each")] == ["sent", "sent"]

    # A bare connection tells nobody of its commit, so a node delivers the signal, even as the wait runs out.
    for is_timed_out in (False, True):
        start_approval(stage)
        stage.end("first")
        stage.flows.signal(stage.id, "approved", [1], connection=connection)
        connection.commit()
        if is_timed_out:
            stage.fall_due(stage.run_of("approval").id, 3601)
        else:
            stage.fall_due(signal_id(stage.id, "approved"), 0)
        assert stage.states == "running: succeeded succeeded waiting"


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_an_uncommitted_signal_holds_up_no_worker_and_no_node(make_wheel, request, kind):
    stage = Stage(make_wheel(url := request.getfixturevalue(f"{kind}_url")))
    start_approval(stage)
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        stage.flows.signal(stage.id, "approved", [1], connection=connection)
        stage.end("first")
        # A node takes runs a little ahead of their time.
        stage.fall_due(stage.run_of("approval").id, 3000, ahead_s=1000)
        assert (stage.states, stage.run_of("approval").state) == (
            "running: succeeded waiting pending",
            "waiting",
        )
        stage.fall_due(stage.run_of("approval").id, 3601)
        assert stage.states == "failed: succeeded failed skipped"
        connection.commit()
    stage.fall_due(signal_id(stage.id, "approved"), 0)
    stage.flows.resume(stage.id)
    assert stage.states == "running: succeeded succeeded waiting"


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_signal_leaves_to_a_node_what_it_cannot_publish(wheel, is_eager):
    wheel.app.conf.update(broker_url=f"redis://127.0.0.1:{free_port()}", task_always_eager=is_eager)
    stage, states = Stage(wheel), []
    for _ in range(2):
        start_approval(stage)
        stage.end("first")
        assert stage.flows.signal(stage.id, "approved", [1])
        states.append(stage.run_of("each").state)
    # After one failure the broker is left alone for a while.
    assert states == ["waiting" if is_eager else "sending", "waiting"]


def test_commands_find_signal_and_cancel_by_key(wheel, command):
    wheel.workflows.put("approval", APPROVAL | {"approval": {"wait_for": "approved"}})
    assert "waiting for approved" in command("workflows", "start", "approval", "--key", "7").output
    assert "Nothing was started" in command("workflows", "start", "approval", "--key", "7").output
    assert "wait_for='approved'" in command("workflows", "show", "approval").output
    assert "has the key '8'" in command("workflows", "find", "approval", "8", code=1).output
    id = json.loads(command("workflows", "find", "approval", "7", "--json").output)["id"]
    assert "Signalled" in command("workflows", "signal", id, "approved", "--data", "[1, 2]").output
    assert "Nothing changed" in command("workflows", "signal", id, "approved").output
    cancelled = json.loads(command("workflows", "cancel", "approval", "--key", "7", "--json").output)
    assert (cancelled["state"], cancelled["steps"]["each"]["shards"]) == ("cancelled", 2)


@pytest.mark.parametrize("format", ["yaml", "toml", "json"])
def test_every_kind_of_step_goes_through_a_file_unchanged(wheel, command, format):
    stored = wheel.workflows.put("approval", APPROVAL).steps
    outer = {"inner": {"workflow": "approval"}, "tidy": {**TASK, "needs": ["inner"], "when": "always"}}
    wheel.workflows.put("a first", outer)
    text = command("export", "--format", format).output
    wheel.workflows.delete("a first")
    wheel.workflows.delete("approval")
    command("apply", "-", "--format", format, input=text)
    assert [one.steps for one in wheel.workflows.list()] == [outer, stored]
