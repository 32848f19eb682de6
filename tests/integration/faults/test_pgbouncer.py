"""PgBouncer in transaction mode, with sessions that we share with the app."""

import threading

import psycopg
import pytest
from celery import Celery
from sqlalchemy import make_url

from celery_wheel import ConfigError, StoreError, Wheel
from celery_wheel.base.clock import Clock
from celery_wheel.cluster.sql import partitions
from celery_wheel.db.store import Store
from celery_wheel.settings import Settings
from tests.integration.faults.test_sick_database import sleep_in
from tests.support.checking import app_with, problems
from tests.support.servers.databases import PgBouncer

pytestmark = pytest.mark.servers


@pytest.fixture
def pooled(closing, postgresql_server, postgresql_url):
    """Starts a pooler, and returns the URL by it of a database whose default isolation is serializable."""
    name = make_url(postgresql_url).database
    postgresql_server.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    return lambda **config: closing(PgBouncer(postgresql_server, config)).url_for(postgresql_url)


def wheel_at(url):
    app = Celery("faults", set_as_current=False)
    app.conf.wheel_url = url
    return Wheel(app)


def test_a_node_and_a_client_leave_nothing_on_the_one_session(pooled, host, redis_url, watch, unbroken):
    url, watcher = pooled(default_pool_size=1), watch(redis_url)
    with psycopg.connect(url.replace("+psycopg", ""), autocommit=True, prepare_threshold=None) as app:

        def session():
            return [
                app.execute(query).fetchall()
                for query in (
                    "SELECT pg_backend_pid()",
                    "SELECT name, setting FROM pg_settings",
                    "SELECT name FROM pg_prepared_statements",
                    "SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()",
                )
            ]

        before = session()
        host(url, redis_url).start(wheel_session_timeout=6).wait_until_it_owns()
        unbroken(watcher)
        wheel = wheel_at(url)
        many = [{"name": f"{n}", "task": "task", "schedule": 3600, "external": True} for n in range(20)]
        wheel.schedules.put_many(many)
        assert wheel.schedules.pause("7").state == "paused"

        assert session() == before
        assert app.execute("SHOW transaction_isolation").fetchone() == ("serializable",)


def test_our_statements_have_our_settings_alone_and_in_a_transaction(pooled):
    database = wheel_at(pooled()).context.store.databases[0]

    def settings(connection):
        query = "SELECT current_setting('transaction_isolation'), current_setting('lock_timeout')"
        return connection.exec_driver_sql(query).one()

    assert database.execute(settings) == database.transact(settings) == ("read committed", "25s")


def test_a_node_frozen_in_a_transaction_frees_its_locks(pooled):
    url = pooled()
    frozen, successor = (Store([url], Settings(), Clock(), patience_s=s).databases[0] for s in (1, 60))
    taken = threading.Event()

    def take_over():
        successor.transact(lambda connection: partitions.take(connection, successor, [1], "successor"))
        taken.set()

    def freeze(connection):
        partitions.take(connection, frozen, [1], "frozen")
        threading.Thread(target=take_over).start()
        assert taken.wait(60)

    with pytest.raises(StoreError):
        frozen.transact(freeze)
    assert frozen.execute(lambda connection: partitions.owners(connection, frozen)) == {1: ("successor", 1)}


def test_a_long_statement_is_seen_through_the_pooler(pooled):
    settings = Settings(engine_options={"connect_args": {"read_timeout": 2}})
    assert sleep_in(Store([pooled()], settings, Clock()).databases[0], 3) == 7


def test_statement_mode_is_refused(pooled):
    url = pooled(pool_mode="statement")
    with pytest.raises(ConfigError, match="Set its pool_mode to transaction"):
        wheel_at(url).schedules.list()
    assert "Set its pool_mode" in problems(app_with(wheel_url=url))["error database"]
