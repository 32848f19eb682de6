"""A database that is frozen, locked or just busy, and what that costs a caller."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import NullPool, create_engine

from celery_wheel import StoreError, Wheel
from celery_wheel.base.clock import Clock
from celery_wheel.db.breaker import fail_fast
from celery_wheel.db.store import Store
from celery_wheel.settings import Settings
from tests.support import wait_for
from tests.support.checking import app_with

NOT_RECOVERED = "has not yet recovered"


@pytest.fixture(params=["mariadb", "postgresql"])
def server_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def database_at():
    stores = []

    def make(url, **settings):
        stores.append(Store([url], Settings(**settings), Clock()))
        return stores[-1].databases[0]

    yield make
    for store in stores:
        store.close()


def write(database, has_fallback):
    with fail_fast(has_fallback=has_fallback):
        database.transact(database.try_writing)
    return True


def sleep_in(database, seconds):
    function = "pg_sleep" if database.url.get_backend_name() == "postgresql" else "SLEEP"
    return database.transact(lambda sql: sql.exec_driver_sql(f"SELECT 7, {function}({seconds})").scalar())


@pytest.mark.parametrize(("was_used", "has_fallback"), [(True, True), (True, False), (False, True)])
def test_a_frozen_server_is_waited_for_once(database_at, server_url, proxy, was_used, has_fallback):
    link = proxy(server_url)
    database = database_at(link.url, database_timeout=0.5)
    (database if was_used else database_at(server_url)).now_us()
    link.freeze()

    with pytest.raises(StoreError, match=r"no answer for 0\.5 s"):
        write(database, has_fallback)
    for later_has_fallback in (True, False):
        with pytest.raises(StoreError, match=NOT_RECOVERED):
            write(database, later_has_fallback)

    link.heal()
    wait_for(lambda: write(database, has_fallback), ignore=StoreError)


def test_locked_tables_turn_away_only_callers_with_a_fallback(database_at, database_url):
    database = database_at(database_url, database_timeout=1)
    database.now_us()
    lock = {
        "sqlite": ["BEGIN IMMEDIATE"],
        "mysql": ["LOCK TABLES celery_wheel_runs READ"],
        "postgresql": ["BEGIN", "LOCK celery_wheel_runs IN SHARE MODE"],
    }[database.url.get_backend_name()]
    with create_engine(database_url, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as backup:
        for statement in lock:
            backup.exec_driver_sql(statement)
        with pytest.raises(StoreError, match=r"for 1 s|over 1 s|locked"):
            write(database, has_fallback=True)
        with pytest.raises(StoreError, match=NOT_RECOVERED):
            write(database, has_fallback=True)
        assert not database.execute(lambda sql: sql.exec_driver_sql("SELECT * FROM celery_wheel_runs").all())

    wait_for(lambda: write(database, has_fallback=True), ignore=StoreError)


def test_a_full_pool_is_waited_for_once_by_callers_with_a_fallback(database_at, sqlite_url):
    options = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 3600}
    database = database_at(sqlite_url, database_timeout=0.3, engine_options=options)
    with database.connect():
        with pytest.raises(StoreError, match="connections are in use"):
            write(database, has_fallback=True)
        with pytest.raises(StoreError, match=NOT_RECOVERED):
            write(database, has_fallback=True)

    assert write(database, has_fallback=False)
    wait_for(lambda: write(database, has_fallback=True), ignore=StoreError)


def test_a_statement_that_the_server_is_working_on_outlasts_every_timeout(database_at, server_url):
    options = {"connect_args": {"read_timeout": 2}}
    database_at(server_url).now_us()
    database = database_at(server_url, engine_options=options)

    def outlast(sleep):
        # A server that stalls cannot say in time that it is working. If it were never asked, no try would pass.
        return wait_for(lambda: sleep(database, 2.6), ignore=StoreError)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(outlast, (sleep_in, fail_fast()(sleep_in)))) == [7, 7]


@pytest.mark.soak
def test_a_statement_of_over_half_a_minute_completes_with_default_settings(database_at, server_url):
    assert sleep_in(database_at(server_url), 35) == 7


def test_a_frozen_server_is_given_up_though_its_address_leads_to_one_that_answers(
    database_at, server_url, proxy
):
    to_old = proxy(server_url)
    address = proxy(to_old.url)
    database = database_at(address.url, engine_options={"connect_args": {"read_timeout": 1}})
    database_at(server_url).now_us()
    wait_for(database.now_us, ignore=StoreError)

    def ask(connection):
        to_old.freeze()
        address.lead_to(server_url)
        connection.exec_driver_sql("SELECT 1")

    with pytest.raises(StoreError, match="no answer for 1 s"):
        database.execute(ask)
    assert wait_for(lambda: sleep_in(database, 0), ignore=StoreError) == 7


def test_countdowns_go_to_the_broker_while_the_database_is_frozen(host, server_url, redis_url, proxy, watch):
    host(server_url, redis_url).start({}).wait_until_it_owns()
    link, watcher = proxy(server_url), watch(redis_url)
    wheel = Wheel(app_with(wheel_url=link.url, broker_url=redis_url, wheel_database_timeout=1))
    tick = wheel.app.tasks["tick"]

    def is_stored():
        sent = tick.apply_async([1], countdown=600)
        return sent.id in {run.task_id for run in wheel.runs.list(state="waiting")}

    wait_for(is_stored)
    link.freeze()
    ids = {tick.apply_async([1], countdown=600).id for _ in range(3)}
    with pytest.raises(StoreError, match=NOT_RECOVERED):
        wheel.delay(tick.s(1), after=600)
    wait_for(lambda: ids <= {message.id for message in watcher.messages})

    link.heal()
    wait_for(is_stored)
