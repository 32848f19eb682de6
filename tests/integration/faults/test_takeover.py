"""Takeover through SQL on real servers. The simulation holds its bounds in time."""

import pytest

from celery_wheel import StoreError
from celery_wheel.cluster.sql import partitions, sessions
from celery_wheel.store.transactions import transaction
from tests.support import wait_for

# No heartbeat expires and no server ends a session while a test lasts, so only the takeover can pass it.
NEVER_S = 3600


@pytest.fixture(params=["mariadb_url", "postgresql_url"])
def server_url(request):
    return request.getfixturevalue(request.param)


def test_a_node_that_freezes_inside_a_transaction_is_taken_over_and_recovers(
    host, server_url, redis_url, watch, unbroken
):
    watcher = watch(redis_url)
    first = host(server_url, redis_url).start(wheel_session_timeout=NEVER_S).wait_until_it_owns()
    second = host(server_url, redis_url).start(wheel_session_timeout=NEVER_S)
    wait_for(second.is_ready)
    frozen, other = sorted((first, second), key=lambda one: -one.partitions)

    with pytest.raises(StoreError), frozen.database.connect() as connection, transaction(connection):  # noqa: PT012
        partitions.lock(connection, frozen.database, range(256))
        frozen.freeze()
        other.wait_until_it_owns()
        unbroken(watcher)
        frozen.heal()
    wait_for(lambda: frozen.is_ready() and frozen.partitions + other.partitions == 256)
    unbroken(watcher)


def test_ending_a_nodes_sessions_spares_every_other(host, server_url, redis_url):
    first, second = (host(server_url, redis_url).start({}, wheel_session_timeout=NEVER_S) for _ in range(2))
    wait_for(lambda: first.is_ready() and second.is_ready())
    with second.database.connect() as connection, transaction(connection):
        connection.exec_driver_sql("SELECT 1")
        second.database.execute(lambda other: sessions.end_sessions(other, first.node.state.id))
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1
    wait_for(first.is_ready)


def test_the_only_node_fires_though_it_starts_while_zookeeper_is_down(
    host, mariadb_url, redis_url, zookeeper_hosts, watch, unbroken
):
    watcher = watch(redis_url)
    only = host(mariadb_url, redis_url, zookeeper_hosts)
    only.cut("zookeeper")
    only.start()
    unbroken(watcher)
    only.heal()
    only.wait_until_it_owns()


def test_a_node_with_another_database_than_the_members_takes_nothing(
    host, mariadb_url, sqlite_url, redis_url, zookeeper_hosts
):
    host(mariadb_url, redis_url, zookeeper_hosts).start(wheel_session_timeout=NEVER_S).wait_until_it_owns()
    stray = host(sqlite_url, redis_url, zookeeper_hosts).start()
    wait_for(lambda: stray.node.health_monitor.refusal)
    assert (stray.partitions, stray.node.meter.totals.sent) == (0, 0)
