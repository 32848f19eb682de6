"""A prepared burst on each database. The test moves the clock and steps the committer, so nothing rests on speed."""

import threading
import time
from datetime import datetime

import pytest
import sqlalchemy as sa
from celery import Celery, signals

from celery_wheel import Wheel, WheelScheduler, every
from celery_wheel.base.instants import SECOND_US, to_datetime
from celery_wheel.cluster.sql import partitions
from celery_wheel.context import Context
from celery_wheel.db.due import Scope
from celery_wheel.holds.api import Holds
from celery_wheel.node.firing.bursts import sql as burst_sql
from celery_wheel.node.firing.probe import probe
from celery_wheel.schedules import sql as schedule_rows
from celery_wheel.testing.driver import Driver
from celery_wheel.testing.sandbox import StoppedClock
from tests.support import wait_for

NAMES = [f"entry {number:03}" for number in range(210)]


class Stage:
    """One node, four seconds before its burst."""

    def __init__(self, app, watcher):
        self.due_us = (int(time.time()) + 4) * SECOND_US
        self.clock = Context.of(app).clock = StoppedClock(self.due_us - 4 * SECOND_US)
        self.app, self.wheel, self.watcher = app, Wheel(app), watcher
        self.node = WheelScheduler(app).node
        self.services = self.node.per_database[0]
        self.database = self.services.database
        self._threads = [*self.node.sending, self.services.recorder]
        self._keep_alives = 0
        sa.event.listen(self.database.engine, "before_cursor_execute", self._note)
        Driver(self.node, self.clock, None).announce()
        for service in self._threads:
            service.start()
        wait_for(lambda: self.node.dispatcher.has_begun)

    def close(self):
        for service in (self.services.preparer, *self._threads):
            service.stop()
        self.node.publisher.close()
        self.node.store.close()

    def put(self, *names, **keywords):
        hourly = {
            "task": "t",
            "schedule": every(hours=1),
            "start_at": to_datetime(self.due_us),
            "external": True,
        }
        self.wheel.schedules.put_many({name: {**hourly, "args": [name], **keywords} for name in names})

    def move_to(self, seconds):
        self.clock.at_us = self.due_us + round(seconds * SECOND_US)
        self.node.dispatcher.wake()

    def prepare(self):
        """Go to just before the last second, when the rows have been inserted."""
        while self.services.preparer.step() == 0:
            continue
        self.move_to(-1.01)
        wait_for(lambda: self._keep_alives > 2 or self.database.engine.name == "sqlite")

    def commit(self):
        """Let the burst end, and return the names of the schedules that have a committed run."""
        self.move_to(-0.9)
        wait_for(lambda: self.services.preparer.reserved(self.due_us) is None)
        return sorted(run.schedule for run in self.wheel.runs.list(state="sending", limit=1000))

    def send(self, count):
        """Go to the due time, and return the messages once all that the committer finds has been recorded."""
        self.move_to(0)
        wait_for(lambda: (self.services.committer.step(), len(self.watcher.messages) >= count)[1])
        self.move_to(1)
        wait_for(lambda: self.services.recorder.is_empty)
        assert not self.wheel.runs.list(state="sending")
        return self.watcher.messages

    def _note(self, _connection, _cursor, statement, *_):
        is_burst = threading.current_thread().name == "wheel-burst"
        self._keep_alives += is_burst and "celery_wheel_partitions" in statement


@pytest.fixture
def stage_on(redis_url, watch):
    stages = []

    def stage_on(url):
        app = Celery("bursts", broker=redis_url, set_as_current=False)
        app.conf.update(wheel_url=url, result_expires=None, wheel_session_timeout=60)
        stages.append(Stage(app, watch(redis_url)))
        return stages[-1]

    yield stage_on
    for stage in stages:
        stage.close()
        stage.app.wheel_context.store.close()
        stage.app.close()


@pytest.fixture
def stage(stage_on, database_url):
    return stage_on(database_url)


def test_a_prepared_burst_is_unseen_and_obeys_every_edit_before_its_last_second(stage):
    schedules = stage.wheel.schedules
    edited, deleted, paused, remade = NAMES[0], NAMES[1], NAMES[150], NAMES[151]
    stage.put(*NAMES)
    stage.prepare()
    assert not stage.wheel.runs.list()
    assert schedules.get(NAMES[2]).next_run_at == to_datetime(stage.due_us)

    stage.put(edited, args=["edited"])
    schedules.delete(deleted)
    schedules.pause(paused)
    schedules.delete(remade)
    stage.put(remade, args=["remade"])
    stage.put("entry 002 and a half")

    untouched = sorted(set(NAMES) - {edited, deleted, paused, remade})
    assert stage.commit() == untouched
    assert not stage.watcher.messages
    expected = sorted([*untouched, "edited", "remade", "entry 002 and a half"])
    assert sorted(message.args[0] for message in stage.send(len(expected))) == expected
    assert len(stage.wheel.runs.list(limit=1000)) == len(expected)
    after = {(one.fired, one.next_run_at) for one in schedules.list() if one.name != paused}
    assert after == {(1, to_datetime(stage.due_us + 3600 * SECOND_US))}


def test_a_schedule_that_fires_its_way_into_a_burst_does_not_hide_a_pause(stage):
    frequent = "entry 002 and a half"
    stage.put(*NAMES)
    stage.put(frequent, schedule=every(seconds=2), start_at=to_datetime(stage.due_us - 2 * SECOND_US))
    stage.prepare()

    stage.services.committer.step()
    assert stage.wheel.schedules.get(frequent).next_run_at == to_datetime(stage.due_us)
    stage.wheel.schedules.pause(NAMES[1])

    assert NAMES[1] not in stage.commit()


@pytest.mark.parametrize("server", ["mariadb_url", "postgresql_url"])
def test_an_edit_that_is_still_open_holds_back_only_its_own_schedule(stage_on, request, server):
    stage = stage_on(request.getfixturevalue(server))
    stage.put(*NAMES)
    stage.prepare()

    with sa.create_engine(stage.database.url, poolclass=sa.NullPool).begin() as editing:
        space = stage.database.namespace
        where = f"namespace = '{space}' AND name = '{NAMES[7]}'"
        editing.exec_driver_sql(f"UPDATE celery_wheel_schedules SET failures = 1 WHERE {where}")
        assert stage.commit() == [name for name in NAMES if name != NAMES[7]]

    assert sorted(message.args[0] for message in stage.send(len(NAMES))) == NAMES


@pytest.mark.parametrize("server", ["mariadb_url", "postgresql_url"])
def test_transactions_on_neighbouring_pages_and_partitions_lock_nothing_in_common(stage_on, request, server):
    stage = stage_on(request.getfixturevalue(server))
    stage.put(*NAMES)
    database, epochs = stage.database, stage.services.ownership.held.epochs
    (crowd,) = database.call(burst_sql.find_crowds, Scope(), 0, stage.due_us, 1)
    checksums = database.call(burst_sql.names_after, crowd, "", len(NAMES))
    changed_us = {one.name: one.changed_us for one in database.call(schedule_rows.load, NAMES)}

    def lock(connection, names, some):
        page, checksum = {name: changed_us[name] for name in names}, sum(map(checksums.get, names))
        assert not burst_sql.lock_unchanged(connection, database, crowd, page, checksum)
        assert not partitions.fence(connection, database, {one: epochs[one] for one in some}).lost

    def lock_both(connection):
        lock(connection, NAMES[:100], range(128))
        database.transact(lambda other: lock(other, NAMES[100:], range(128, 256)))

    database.transact(lock_both)


def test_recording_waits_for_a_burst_that_is_still_being_committed_but_not_for_long(stage_on, sqlite_url):
    stage = stage_on(sqlite_url)
    stage.put(*NAMES)
    stage.put("urgent", priority="high")
    # The burst has loaded a page, and goes no further while the test does not step it.
    stage.services.preparer.step()
    recorder = stage.services.recorder
    recorder.stop()
    stage.move_to(0)
    stage.services.committer.step()
    wait_for(recorder.step)

    stage.move_to(0.1)
    recorder.step()
    assert [run.state for run in stage.wheel.runs.list()] == ["sending"]
    stage.move_to(0.2)
    recorder.step()
    assert [run.state for run in stage.wheel.runs.list()] == ["sent"]


def test_a_run_that_cannot_be_built_does_not_make_the_node_wait_for_an_open_edit(stage_on, postgresql_url):
    stage = stage_on(postgresql_url)
    stage.put("bad")
    stage.put("good")
    stage.database.execute(
        lambda sql: sql.exec_driver_sql("UPDATE celery_wheel_schedules SET call = '' WHERE name = 'bad'")
    )
    stage.services.recorder.stop()
    stage.move_to(0)
    stage.services.committer.step()
    wait_for(lambda: stage.watcher.messages and stage.node.dispatcher.early.is_idle)

    with sa.create_engine(stage.database.url, poolclass=sa.NullPool).begin() as editing:
        editing.exec_driver_sql("SELECT name FROM celery_wheel_schedules FOR UPDATE")
        stage.move_to(1)
        wait_for(lambda: (stage.services.recorder.step(), stage.services.recorder.is_empty)[1])

    assert {run.schedule: run.state for run in stage.wheel.runs.list()} == {"bad": "waiting", "good": "sent"}


def test_a_former_owner_commits_none_of_its_burst(stage):
    stage.put(*NAMES)
    stage.prepare()

    def take_over(connection):
        partitions.take(connection, stage.database, range(256), "another node")
        stage.move_to(-0.9)

    stage.database.transact(take_over)

    assert stage.commit() == []
    assert {one.fired for one in stage.wheel.schedules.list()} == {0}
    assert stage.services.recorder.is_empty


def test_overlap_holds_in_a_burst(stage):
    stage.put(*NAMES, overlap="skip")
    stage.prepare()

    stage.wheel.schedules.trigger(NAMES[3])

    assert stage.commit() == [name for name in NAMES if name != NAMES[3]]


def test_the_committer_leaves_a_burst_alone_but_takes_what_is_more_urgent(stage):
    stage.put(*NAMES)
    stage.put("urgent", priority="high")
    # The burst has loaded a page, and goes no further while the test does not step it.
    stage.services.preparer.step()

    stage.move_to(-0.05)
    stage.services.committer.step()

    assert [run.schedule for run in stage.wheel.runs.list()] == ["urgent"]
    stage.services.preparer.step()
    assert sorted(message.args[0] for message in stage.send(len(NAMES) + 1)) == [*NAMES, "urgent"]


def test_a_burst_that_is_given_up_is_sent_by_ordinary_commits(stage):
    stage.put(*NAMES)
    stage.prepare()

    stage.services.preparer.stop()

    assert stage.commit() == []
    assert sorted(message.args[0] for message in stage.send(len(NAMES))) == NAMES


def test_a_crowd_that_cannot_be_prepared_is_looked_at_once(stage_on, sqlite_url):
    stage = stage_on(sqlite_url)
    stage.put(*NAMES, shards=1000)

    assert any(stage.services.preparer.step() for _ in range(10))
    assert stage.services.preparer.reserved(stage.due_us) is None


def test_a_receiver_sees_a_burst_only_once_it_is_committed_and_each_message_once(stage_on, sqlite_url):
    stage, seen = stage_on(sqlite_url), []

    def receiver(headers, **_):
        seen.append(headers["periodic_task_name"])

    signals.before_task_publish.connect(receiver)
    try:
        stage.put(*NAMES, options={"expires": 3600})
        stage.prepare()
        stage.wheel.schedules.pause(NAMES[0])
        stage.commit()
        assert not seen

        stage.move_to(-0.05)
        wait_for(lambda: len(seen) == len(NAMES) - 1)
        assert not stage.watcher.messages
        stage.send(len(NAMES) - 1)
    finally:
        signals.before_task_publish.disconnect(receiver)
    assert sorted(seen) == NAMES[1:]


def test_a_message_built_ahead_expires_from_its_sending(stage_on, sqlite_url):
    stage = stage_on(sqlite_url)
    stage.put(*NAMES, options={"expires": 30})
    began_s = time.time()
    stage.prepare()
    stage.commit()
    wait_for(lambda: stage.node.dispatcher.early.is_idle)

    stage.move_to(2)
    messages = stage.watcher.wait(len(NAMES))

    # Celery dates it by the real clock, from which it must have moved as far as the test's has since.
    lifetimes_s = [datetime.fromisoformat(one.headers["expires"]).timestamp() - began_s for one in messages]
    assert 30 + 2.5 < min(lifetimes_s) <= max(lifetimes_s) <= 30 + 6 + time.time() - began_s


@pytest.mark.parametrize("is_seen_by_probe", [True, False])
def test_a_hold_on_a_prepared_burst_keeps_its_part_back_until_the_release(stage, is_seen_by_probe):
    held, free = NAMES[:10], NAMES[10:]
    stage.put(*held, group="tenant")
    stage.put(*free)
    stage.prepare()
    stage.wheel.hold(group="tenant")
    if is_seen_by_probe:
        stage.services.committer.step()
    # One that only the fence shows is too late to be sorted out, so the committer takes the rest.
    assert stage.commit() == (free if is_seen_by_probe else [])
    stage.send(len(free))
    assert sorted(run.schedule for run in stage.wheel.runs.list(limit=1000)) == free

    stage.wheel.release(group="tenant")
    wait_for(lambda: (stage.services.committer.step(), len(stage.watcher.messages) == len(NAMES))[1])
    assert sorted(run.schedule for run in stage.wheel.runs.list(limit=1000)) == NAMES


def test_held_work_costs_a_node_nothing_and_is_not_overdue(stage):
    def step():
        statements = []

        def note(_connection, _cursor, statement, *_):
            if threading.current_thread() is threading.main_thread():
                statements.append(statement)

        sa.event.listen(stage.database.engine, "before_cursor_execute", note)
        wait_s = stage.services.committer.step()
        sa.event.remove(stage.database.engine, "before_cursor_execute", note)
        return len(statements), wait_s

    step()
    idle = step()
    stage.wheel.hold(everything=True, until=to_datetime(stage.due_us + 20 * SECOND_US))
    stage.put(*NAMES[:5])
    stage.wheel.delay_many([stage.app.signature("t")] * 2500, at=to_datetime(stage.due_us))
    stage.move_to(10)
    wait_for(lambda: step() == idle)
    assert Holds(stage.wheel.context).count_held(10_000) == {"schedules": 5, "runs": 2500}
    assert not stage.database.execute(lambda sql: probe(sql, stage.database, Scope(), 0)).is_overdue
    assert (stage.wheel.overview.backlog().runs, stage.wheel.overview.upcoming()) == (0, [])
    assert not stage.watcher.messages

    stage.move_to(20)
    wait_for(lambda: (step(), len(stage.watcher.messages) == 2505)[1])
    # The hold's last traces go, and with them the statements that read it.
    wait_for(lambda: step() == idle)
    assert (
        stage.database.transact(lambda sql: partitions.fence(sql, stage.database, {0: 1})).holds_version
        is None
    )
