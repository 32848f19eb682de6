"""Accounts, URLs and server settings as operators have them, and the round trips that our own work costs."""

from contextlib import suppress
from urllib.parse import quote

import psycopg
import pymysql
import pytest
from sqlalchemy import NullPool, create_engine, make_url, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from celery_wheel import StoreError
from celery_wheel.base.clock import Clock
from celery_wheel.cluster.sql import partitions
from celery_wheel.db.borrowing import after_commit
from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.engine import parse_url
from celery_wheel.db.store import Store
from celery_wheel.settings import Settings
from celery_wheel.store.schema import groups
from celery_wheel.store.transactions import transaction
from tests.support import PASSWORD, USER, mysql_family, wait_for
from tests.support.checking import app_with, problems, run


@pytest.fixture(params=["mariadb", "postgresql"])
def server_url(request):
    return request.getfixturevalue(f"{request.param}_url")


def database_at(url, clock=None, **settings):
    return Store([url], Settings(**settings), clock or Clock()).databases[0]


def account_on(server, url, password, rights="ALL"):
    """Make a MySQL account with the server's default way of logging in, and return its URL."""
    name = make_url(url).database
    server.execute(f"CREATE USER {name}@'{server.host}' IDENTIFIED BY '{password}'")
    server.execute(f"GRANT {rights} ON {name}.* TO {name}@'{server.host}'")
    return f"mysql://{name}:{quote(password, safe='')}@{server.host}:{server.port}/{name}"


@pytest.mark.parametrize("password", ["5€", "é", "a@b?c/d,e"])
def test_mysql_logs_in_with_any_password_and_without_tls(mariadb_server, mariadb_url, password):
    url = account_on(mariadb_server, mariadb_url, password)
    assert database_at(url, engine_options={"connect_args": {"ssl_disabled": True}}).now_us()


def test_an_account_that_cannot_write_fails_the_check(mariadb_server, mariadb_url):
    database_at(mariadb_url).now_us()
    url = account_on(mariadb_server, mariadb_url, PASSWORD, rights="SELECT")
    assert "UPDATE command denied" in problems(app_with(wheel_url=url))["error database"]


def test_mariadb_with_a_binary_log_of_statements_is_refused_by_name(closing, project, redis_url):
    server = closing(mysql_family()({"log_bin": "log", "server_id": 1, "binlog_format": "STATEMENT"}))
    url = server.create_database()

    node = project.write(wheel_url=url, broker_url=redis_url).beat()
    assert node.wait(60)
    assert "binlog_format=STATEMENT" in node.tail()
    assert "binlog_format to ROW or MIXED" in problems(app_with(wheel_url=url))["error database"]

    server.execute("SET GLOBAL binlog_format = MIXED")
    database = database_at(url)
    assert database.transact(lambda connection: partitions.take(connection, database, [1], "node"))


@pytest.mark.parametrize(
    "url",
    [
        *(f"mysql://u:hun?ter2@127.0.0.1/a{gap}mysql://u:hun?ter2@127.0.0.1/b" for gap in ",; \n"),
        "sqlite:///a.db,postgresql+psycopg://u:hun?ter2@127.0.0.1/b",
        "mysql://u:x@hun/ter2?y@127.0.0.1/a",
    ],
)
def test_a_url_whose_password_would_be_misread_is_refused_unseen(url):
    result = run(app_with(wheel_url=url))
    assert result.exit_code == 1
    assert "as a list" in result.output or "%40" in result.output
    assert "hun" not in result.output
    assert "ter2" not in result.output


@pytest.mark.parametrize(
    "url", ["mysql://me@tenant:a,b?c@host/db", "postgresql://me:pw@/db?host=a,b", "sqlite:////a,b/c@d.db"]
)
def test_commas_and_at_signs_are_allowed_where_they_mean_something(url):
    assert parse_url(url).database


def test_a_postgresql_database_without_an_encoding_works(postgresql_server):
    name = f"ascii_{id(postgresql_server)}"
    postgresql_server.execute(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' TEMPLATE template0")
    database = database_at(postgresql_server.url(name))
    assert database.execute(lambda sql: sql.scalar(text("SELECT :price"), {"price": "5€"})) == "5€"
    postgresql_server.execute(f"DROP DATABASE {name} WITH (FORCE)")


def test_connections_from_the_users_own_creator_have_transactions(server_url):
    url = make_url(server_url)
    account = {"host": url.host, "port": url.port, "user": USER, "password": PASSWORD}

    def create():
        if "mysql" in server_url:
            return pymysql.connect(**account, database=url.database)
        return psycopg.connect(**account, dbname=url.database)

    database = database_at(server_url, engine_options={"creator": create})

    def fail_after_a_write(connection):
        partitions.take(connection, database, [1], "node")
        connection.exec_driver_sql("NOT SQL")

    with pytest.raises(StoreError, match="syntax"):
        database.transact(fail_after_a_write)
    assert database.execute(lambda connection: partitions.owners(connection, database)) == {}


def add_group(connection, name):
    insert_rows(connection, groups, [{"name": name}], namespace="default")


def group_names(database):
    return database.execute(lambda connection: set(connection.scalars(select(groups.c.name))))


@pytest.mark.parametrize("bad", ["write", "read"])
def test_a_write_that_was_held_back_is_never_lost_silently(server_url, bad):
    database = database_at(server_url)

    def work(connection):
        add_group(connection, "before")
        add_group(connection, "too long" * 100 if bad == "write" else "fine")
        with suppress(DBAPIError):
            connection.exec_driver_sql("SELECT 1" if bad == "write" else "NOT SQL")

    if bad == "read" and "mysql" in server_url:
        database.transact(work)
        assert group_names(database) == {"before", "fine"}
    else:
        with pytest.raises(StoreError, match=r"too long|syntax"):
            database.transact(work)
        assert not group_names(database)


def test_writes_that_were_held_back_come_before_a_copy_and_roll_back_with_it(server_url):
    database, rows = database_at(server_url), [{"name": "a"}, {"name": "b"}]

    def work(connection):
        add_group(connection, "b")
        insert_rows(connection, groups, rows, strict=True, namespace="default")

    with pytest.raises(StoreError, match=r"(?i)duplicate"):
        database.transact(work)
    assert not group_names(database)


def test_an_empty_transaction_uses_up_what_mysql_was_told_of_the_next_one(mariadb_url):
    with database_at(mariadb_url).connect() as connection:
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        with transaction(connection):
            pass
        with transaction(connection):
            add_group(connection, "a")
        assert connection.scalar(select(groups.c.name)) == "a"


class SteppedClock(Clock):
    at_us = 10**9

    def local_us(self):
        return self.at_us


def test_only_a_commit_and_one_check_after_a_rest_add_round_trips(server_url, proxy):
    link, clock = proxy(server_url), SteppedClock()
    database = database_at(link.url, clock)
    database.now_us()

    def trips(run, statements):
        before = link.round_trips
        database.now_us()
        run(lambda connection: [database.try_writing(connection) for _ in range(statements)])
        return link.round_trips - before

    assert trips(database.execute, 1) == 1
    assert trips(database.transact, 2) == 3
    assert trips(database.transact, 0) == 0
    assert trips(lambda work: database.transact(lambda sql: (add_group(sql, "a"), work(sql))), 0) == 1
    assert trips(lambda work: database.transact(lambda sql: (add_group(sql, "50%"), work(sql))), 1) == 2
    assert group_names(database) == {"a", "50%"}
    clock.at_us += 100 * 10**6
    assert trips(database.execute, 1) == 2


@pytest.mark.parametrize("rest_s", [0, 100])
def test_a_connection_that_the_server_has_closed_is_replaced_unnoticed(server_url, proxy, rest_s):
    link, clock = proxy(server_url), SteppedClock()
    database = database_at(link.url, clock)
    database.now_us()
    link.cut()
    link.heal()
    clock.at_us += rest_s * 10**6
    if not rest_s:
        # Only a connection that was in use in the last instant is taken on trust.
        began_us = Clock().local_us()
        wait_for(lambda: Clock().local_us() - began_us > 50_000)

    assert database.execute(lambda connection: connection.scalar(text("SELECT 1"))) == 1


def test_a_callback_follows_only_the_commit_of_what_asked_for_it(postgresql_url):
    database, called = database_at(postgresql_url), []
    with Session(create_engine(postgresql_url, poolclass=NullPool)) as session:

        def ask(name):
            session.connection()
            after_commit(session, database, lambda: called.append(name))

        ask("rolled back")
        session.rollback()
        ask("closed")
        session.close()
        ask("outer")
        with session.begin_nested():
            ask("released")
        savepoint = session.begin_nested()
        with session.begin_nested():
            ask("undone with its savepoint")
        savepoint.rollback()
        assert not called
        session.commit()
        session.commit()

    assert called == ["outer", "released"]
