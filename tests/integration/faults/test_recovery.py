"""A node recovers in the same process, and meanwhile gives its partitions to one that can fire them."""

import time

import pytest
from celery import Celery
from celery.beat import BeatLazyFunc
from kazoo.client import KazooClient

from celery_wheel import BrokerError, Wheel
from celery_wheel.broker.queues import asking, queue_depth
from tests.support import PASSWORD, Redis, ZooKeeper, wait_for
from tests.support.patient_scheduler import PatientScheduler


@pytest.fixture(params=["zookeeper", "lease"])
def zookeeper(request):
    return request.getfixturevalue("zookeeper_hosts") if request.param == "zookeeper" else None


def test_a_node_that_starts_without_zookeeper_sends_nothing_and_joins_later(
    host, mariadb_url, redis_url, zookeeper_hosts, watch, unbroken
):
    watcher = watch(redis_url)
    patient = {"scheduler": PatientScheduler, "wheel_session_timeout": 30}
    first = host(mariadb_url, redis_url, zookeeper_hosts).start(**patient).wait_until_it_owns()
    second = host(mariadb_url, redis_url, zookeeper_hosts)
    second.cut("zookeeper")
    second.start(**patient).wait_until_unready("ZooKeeper")
    unbroken(watcher)
    assert second.is_live()
    assert (first.partitions, second.partitions, second.node.meter.totals.sent) == (256, 0, 0)

    second.heal()
    wait_for(lambda: second.is_ready() and second.node.meter.totals.sent)
    unbroken(watcher)


def test_the_only_node_fires_on_while_its_session_expires_and_then_rejoins(
    host, mariadb_url, redis_url, zookeeper_hosts, watch, unbroken
):
    watcher = watch(redis_url)
    only = host(mariadb_url, redis_url, zookeeper_hosts).start().wait_until_it_owns()
    observer = KazooClient(zookeeper_hosts)
    observer.start(60)
    only.freeze("zookeeper")
    try:
        wait_for(lambda: not observer.get_children("/celery_wheel-default/members"))
    finally:
        observer.stop()
        observer.close()
    unbroken(watcher)
    assert not only.is_ready()

    only.heal()
    only.wait_until_it_owns()
    unbroken(watcher)


def test_wiping_zookeeper_loses_nothing(host, mariadb_url, redis_url, closing, watch, unbroken):
    watcher, server = watch(redis_url), closing(ZooKeeper())
    only = host(mariadb_url, redis_url, server.hosts).start().wait_until_it_owns()
    server.wipe()
    only.wait_until_unready("ZooKeeper")
    unbroken(watcher)
    server.start()
    second = host(mariadb_url, redis_url, server.hosts).start()
    wait_for(lambda: only.is_ready() and 0 < second.partitions == 256 - only.partitions < 256)
    unbroken(watcher)


@pytest.mark.parametrize("fault", ["cut", "freeze"])
def test_what_falls_due_while_the_broker_is_away_arrives_afterwards(
    host, sqlite_url, broker_url, watch, unbroken, fault
):
    watcher = watch(broker_url)
    only = host(sqlite_url, broker_url).start().wait_until_it_owns()
    unbroken(watcher)
    getattr(only, fault)("broker")
    only.wait_until_unready("broker" if fault == "cut" else "dispatcher")
    assert only.is_live()
    only.heal()
    unbroken(watcher)
    only.wait_until_it_owns()


def test_a_question_to_a_broker_that_freezes_is_given_up(host, sqlite_url, broker_url):
    def ask():
        with asking(
            Celery(broker=links.settings["broker_url"], set_as_current=False), timeout_s=1
        ) as connection:
            queue_depth(connection, "celery")
            links.freeze()
            queue_depth(connection, "celery")

    links = host(sqlite_url, broker_url)
    with pytest.raises(BrokerError):
        ask()


def test_a_brokers_password_is_not_in_its_error(host, sqlite_url, closing):
    broker = closing(Redis({"requirepass": PASSWORD}))
    only = host(sqlite_url, broker.url)
    only.cut("broker")
    only.start().wait_until_unready("The broker at redis://")
    assert PASSWORD not in only.get("/ready")[1]


@pytest.mark.parametrize(
    ("fault", "link"),
    [pytest.param("cut", "sql", marks=pytest.mark.soak), ("freeze", "sql"), ("cut", "broker")],
)
def test_a_node_that_is_cut_off_gives_up_its_partitions(
    host, mariadb_url, redis_url, zookeeper, watch, unbroken, fault, link
):
    watcher = watch(redis_url)
    first = host(mariadb_url, redis_url, zookeeper).start().wait_until_it_owns()
    second = host(mariadb_url, redis_url, zookeeper).start()
    wait_for(second.is_ready)
    getattr(first, fault)(link)
    second.wait_until_it_owns()
    unbroken(watcher)
    assert first.is_live()

    first.heal()
    wait_for(lambda: first.is_ready() and first.partitions + second.partitions == 256)


def test_a_node_whose_own_thread_is_blocked_is_not_live_until_it_goes_on(host, mariadb_url, redis_url):
    only = host(mariadb_url, redis_url).start(beat_remote_control_max_tick_age=2).wait_until_it_owns()
    only.freeze("sql")
    wait_for(lambda: (answer := only.get("/live"))[0] == 503 and "has been blocked" in answer[1])
    only.heal()
    wait_for(only.is_live)
    only.wait_until_it_owns()


def test_an_entry_that_calls_exit_or_has_an_endless_id_harms_no_other(host, mariadb_url, redis_url, watch):
    def leave():
        raise SystemExit(1)

    entries = {
        "exits": {"task": "tick", "schedule": 0.1, "args": [BeatLazyFunc(leave)]},
        "long id": {"task": "tick", "schedule": 0.1, "options": {"task_id": "x" * 300}},
        "lazy": {"task": "tick", "schedule": 0.1, "args": [BeatLazyFunc(int)]},
    }
    watcher = watch(redis_url)
    only = host(mariadb_url, redis_url).start(entries)
    wait_for(lambda: sum(message.args == [0] for message in watcher.messages) > 5)
    wait_for(lambda: only.node.meter.totals.sent > 10 and only.node.meter.totals.failed)


def test_a_rolling_deploy_and_its_rollback(host, mariadb_url, redis_url, zookeeper_hosts, watch):
    def release(number):
        def entry(name):
            return {"task": name, "schedule": 0.25, "args": [number], "missed": "all"}

        return {name: entry(name) for name in ("kept", "paused", f"only {number}")}

    def assert_firing(*expected):
        def since(at_s):
            return {(message.task, *message.args) for message in watcher.messages if message.due_at > at_s}

        since_s = time.time() + 1
        wait_for(lambda: since(since_s + 0.6) >= set(expected))
        assert since(since_s) == set(expected)

    def has_no_gap():
        due = sorted({message.due_at for message in watcher.messages if message.task == "kept"})
        return len(due) == round((due[-1] - due[0]) / 0.25) + 1

    watcher = watch(redis_url)
    old = host(mariadb_url, redis_url, zookeeper_hosts).start(release(1)).wait_until_it_owns()
    schedules = Wheel(old.app).schedules
    schedules.pause("paused")
    schedules.put("made", "made", 0.25, args=[0], external=True)

    # If a stall made it seem dead, the old entries would return.
    new = host(mariadb_url, redis_url, zookeeper_hosts).start(release(2), wheel_session_timeout=60)
    wait_for(lambda: new.partitions)
    assert_firing(("kept", 2), ("only 2", 2), ("made", 0))

    new.node.stop()
    wait_for(lambda: schedules.get("only 2").state == "retired")
    assert_firing(("kept", 1), ("only 1", 1), ("made", 0))
    wait_for(has_no_gap)


def test_an_idle_node_and_a_standby_are_live_and_ready_and_serve_metrics(host, sqlite_url, redis_url):
    active = host(sqlite_url, redis_url).start({}, wheel_session_timeout=60).wait_until_it_owns()
    standby = host(sqlite_url, redis_url).start({}, wheel_session_timeout=60).wait_until_it_owns(0)
    for one in (active, standby):
        assert one.get("/live") == one.get("/ready?verbose") == (200, "ok\n")
    assert "python_info" in active.get("/metrics")[1]
    assert active.get("/")[0] == 404
