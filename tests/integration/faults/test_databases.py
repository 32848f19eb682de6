"""The database goes away, deadlocks, loses a reply, is left locked, or changes its mind about the time."""

import os
import shutil
import subprocess
import threading
import time
from collections import Counter

import pytest
from celery import Celery
from sqlalchemy import NullPool, create_engine, event, text

from celery_wheel import ConfigError, StoreError, Wheel
from celery_wheel.cluster.sql import partitions
from tests.support import PASSWORD, PostgreSQL, mysql_family, wait_for


@pytest.fixture(params=["mariadb", "postgresql"])
def server_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def wheel():
    def make(url, **settings):
        app = Celery("faults", set_as_current=False)
        app.conf.update(wheel_url=url, **settings)
        return Wheel(app)

    return make


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Self-signed, for 127.0.0.1. Returns the paths of it, of its key and of a stranger's."""
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "stranger"):
        command = (
            f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(
            [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
    return [str(folder / name) for name in ("server.pem", "server.key", "stranger.pem")]


@pytest.fixture(scope="module")
def own_mariadb(certificate):
    with mysql_family()({"wait_timeout": 2, "ssl_cert": certificate[0], "ssl_key": certificate[1]}) as server:
        yield server


def test_the_same_node_goes_on_when_mariadb_comes_back(own_mariadb, host, redis_url, watch, unbroken):
    watcher = watch(redis_url)
    only = host(own_mariadb.create_database(), redis_url).start().wait_until_it_owns()
    unbroken(watcher)
    own_mariadb.kill()
    only.wait_until_unready("The database mysql+pymysql://wheel:***@")
    assert only.is_live()
    own_mariadb.start()
    unbroken(watcher)
    only.wait_until_it_owns()


def test_a_node_that_starts_before_its_database_waits_for_it(host, server_url, redis_url, watch, unbroken):
    watcher, only = watch(redis_url), host(server_url, redis_url)
    only.cut("sql")
    only.start().wait_until_unready("The database")
    only.heal()
    unbroken(watcher)


def test_a_server_that_freezes_is_given_up(wheel, server_url, proxy):
    assert not wheel(server_url).schedules.list()
    link = proxy(server_url)
    client = wheel(link.url, wheel_engine_options={"connect_args": {"read_timeout": 1}})

    def ask():
        with client.context.store.databases[0].connect() as connection:
            link.freeze()
            connection.exec_driver_sql("SELECT 1")

    with pytest.raises(StoreError, match=r"no answer for 1 s|timed out"):
        ask()
    link.heal()
    wait_for(lambda: not client.schedules.list(), ignore=StoreError)


def test_a_client_that_has_idled_past_mariadbs_wait_timeout_carries_on(own_mariadb, wheel):
    url = own_mariadb.create_database()
    client = wheel(url)
    client.schedules.put("a", "task", 60, external=True)
    with client.context.store.databases[0].connect() as connection:
        connection.exec_driver_sql("SET SESSION wait_timeout = DEFAULT")
    name = url.rpartition("/")[2]
    wait_for(
        lambda: not own_mariadb.execute(f"SELECT 1 FROM information_schema.processlist WHERE db = '{name}'")
    )
    assert client.schedules.get("a").name == "a"


def test_a_deadlocked_transaction_is_run_again(wheel, server_url):
    database = wheel(server_url).context.store.databases[0]
    both_hold_one, tries, taken = threading.Barrier(2), Counter(), []

    def take(first, second):
        def work(connection):
            tries[first] += 1
            partitions.take(connection, database, [first], "node")
            if tries[first] == 1:
                both_hold_one.wait(60)
            return partitions.take(connection, database, [second], "node")

        taken.append(database.transact(work))

    other = threading.Thread(target=take, args=(1, 2))
    other.start()
    take(2, 1)
    other.join()
    assert len(taken) == 2
    assert tries.total() > 2
    assert database.execute(lambda c: partitions.owners(c, database)) == {1: ("node", 2), 2: ("node", 2)}


def test_a_commit_that_succeeds_and_reports_an_error_is_still_sent(
    host, server_url, redis_url, watch, unbroken
):
    watcher = watch(redis_url)
    only = host(server_url, redis_url).start().wait_until_it_owns()
    unbroken(watcher)
    lost = threading.Event()

    @event.listens_for(only.database.engine, "do_execute")
    def lose_the_reply(cursor, statement, *_):
        if (
            statement == "COMMIT"
            and threading.current_thread().name == "wheel-committer"
            and not lost.is_set()
        ):
            cursor.execute(statement)
            lost.set()
            only.cut("sql")
            only.heal()

    assert lost.wait(60)
    unbroken(watcher)


@pytest.mark.parametrize("moment", ["between statements", "halfway through a statement"])
def test_a_node_frozen_inside_a_transaction_does_not_block_its_successor(
    host, server_url, redis_url, zookeeper_hosts, watch, unbroken, moment
):
    watcher = watch(redis_url)
    first = host(server_url, redis_url, zookeeper_hosts).start().wait_until_it_owns()
    frozen, thawed = threading.Event(), threading.Event()

    def freeze():
        first.freeze("zookeeper", "broker")
        frozen.set()
        thawed.wait()

    @event.listens_for(first.database.engine, "after_cursor_execute")
    def stall(connection, cursor, statement, *_):
        if not statement.startswith("INSERT INTO celery_wheel_runs") or frozen.is_set():
            return
        if moment == "between statements":
            freeze()
        elif connection.dialect.name == "postgresql":
            os.write(cursor.connection.fileno(), b"Q\x00\x00\x00\xffSELECT")  # The start of 255 bytes.
            freeze()
        else:
            cursor.connection._sock.sendall(b"\xff\x00\x00\x00\x03SELECT")  # The start of 255 bytes.
            freeze()

    try:
        assert frozen.wait(60)
        host(server_url, redis_url, zookeeper_hosts).start().wait_until_it_owns()
        unbroken(watcher)
    finally:
        thawed.set()
    first.heal()
    wait_for(first.is_ready)
    unbroken(watcher)


@pytest.fixture
def set_clock(postgresql_url):
    engine = create_engine(postgresql_url, poolclass=NullPool, isolation_level="AUTOCOMMIT")

    def set_clock(ahead_s):
        with engine.connect() as connection:
            connection.exec_driver_sql(
                "CREATE OR REPLACE FUNCTION public.clock_timestamp() RETURNS timestamptz LANGUAGE sql "
                f"AS $$ SELECT pg_catalog.clock_timestamp() + interval '{ahead_s} s' $$; "
                f"ALTER DATABASE {engine.url.database} SET search_path = public, pg_catalog"
            )

    return set_clock


def test_nodes_follow_the_databases_clock_when_it_steps(host, set_clock, postgresql_url, redis_url, watch):
    set_clock(-3600)
    watcher = watch(redis_url)
    only = host(postgresql_url, redis_url).start({"a": {"task": "tick", "schedule": 0.25}})
    assert all(message.arrived_at - 3600 >= message.due_at for message in watcher.wait(2))

    set_clock(0)
    wait_for(lambda: time.time() - watcher.messages[-1].due_at < 60)
    assert len(watcher.messages) < 1000
    wait_for(lambda: only.node.meter.totals.missed > 14_000)

    set_clock(-2)
    wait_for(lambda: only.node.clock.now_us() / 1e6 < time.time() - 1.5)
    messages = watcher.wait(len(watcher.messages) + 8)
    assert all(message.arrived_at - 2 >= message.due_at for message in messages[-2:])
    assert len({message.id for message in messages}) == len({message.due_at for message in messages})


@pytest.mark.parametrize("restarted", [False, True])
def test_schedules_come_back_from_a_clock_that_was_years_ahead(
    host, set_clock, postgresql_url, redis_url, watch, restarted
):
    set_clock(10**8)
    watcher, entries = watch(redis_url), {"a": {"task": "tick", "schedule": 0.25}}
    first = host(postgresql_url, redis_url).start(entries, wheel_heartbeat_interval=0.1)
    watcher.wait(1)
    if restarted:
        first.node.stop()
        first.node = None

    set_clock(0)
    if restarted:
        host(postgresql_url, redis_url).start(entries)

    wait_for(lambda: watcher.messages[-1].due_at < time.time())


def test_steps_of_the_hosts_clock_change_nothing(host, mariadb_url, redis_url, watch, unbroken, monkeypatch):
    watcher, true_ns = watch(redis_url), time.time_ns
    for step_s in (3600, -3600, 86_400):
        monkeypatch.setattr(time, "time_ns", lambda step_s=step_s: true_ns() + step_s * 10**9)
        if step_s == 3600:
            host(mariadb_url, redis_url).start()
        unbroken(watcher)


def test_mariadb_over_tls_is_verified(own_mariadb, certificate, wheel):
    url = own_mariadb.create_database()

    def cipher(ca_file):
        options = {"connect_args": {"ssl": {"ca": ca_file}}}
        with wheel(url, wheel_engine_options=options).context.store.databases[0].connect() as connection:
            return connection.execute(text("SHOW STATUS LIKE 'Ssl_cipher'")).one()[1]

    assert cipher(certificate[0])
    with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
        cipher(certificate[2])
    with pytest.raises(StoreError, match="A TLS file"):
        cipher("/no/such/file.pem")


def test_postgresql_over_tls_is_verified(certificate, wheel, closing):
    server = PostgreSQL({"ssl": "on", "ssl_cert_file": "../server.pem", "ssl_key_file": "../server.key"})
    for path in certificate[:2]:
        # PostgreSQL reads only a key that is its own.
        copy = shutil.copy(path, server.folder)
        if os.geteuid() == 0:
            shutil.chown(copy, "nobody")
    url = f"{closing(server).create_database()}?sslmode=verify-full&sslrootcert="
    with wheel(url + certificate[0]).context.store.databases[0].connect() as connection:
        assert connection.scalar(text("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))
    with pytest.raises(StoreError, match="certificate verify failed") as caught:
        wheel(url + certificate[2]).schedules.list()
    assert PASSWORD not in str(caught.value)


def test_engine_options_reach_the_engine(wheel, mariadb_url):
    client = wheel(mariadb_url, wheel_engine_options={"poolclass": NullPool})
    assert not client.schedules.list()
    assert isinstance(client.context.store.databases[0].engine.pool, NullPool)


@pytest.mark.parametrize(
    "options", [{"pool_sise": 3}, {"connect_args": {"passwort": PASSWORD}}, {"connect_args": 1}]
)
def test_a_wrong_engine_option_is_refused_by_name(wheel, mariadb_url, options):
    with pytest.raises(ConfigError, match="wheel_engine_options") as caught:
        wheel(mariadb_url, wheel_engine_options=options).schedules.list()
    assert PASSWORD not in str(caught.value)
