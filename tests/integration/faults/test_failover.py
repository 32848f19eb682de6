"""The primary turns read-only and stays up, and its address leads to a new one."""

import pytest
from celery import Celery
from sqlalchemy import MetaData, NullPool, create_engine, make_url

from celery_wheel import StoreError, Wheel
from celery_wheel.store import migrations
from tests.support import PASSWORD, PATIENT_CALLS, PostgreSQL, mysql_family, wait_for
from tests.support.checking import app_with, problems


class Pair:
    """A primary of the test's own, and a database of the same name on the shared server that will replace it."""

    def __init__(self, old, new, new_url):
        self.old, self.is_mysql, name = old, "mysql" in new_url, make_url(new_url).database
        self.new_url, self.old_url = new_url, old.url(name)
        old.execute(f"CREATE DATABASE {name}")
        self.app_url = self.old_url
        if self.is_mysql:
            # The tests' own account has SUPER, which an app's does not.
            for server in (old, new):
                server.execute(f"CREATE USER {name}@'{server.host}' IDENTIFIED BY '{PASSWORD}'")
                server.execute(f"GRANT ALL ON {name}.* TO {name}@'{server.host}'")
            self.app_url = make_url(self.old_url).set(username=name).render_as_string(False)

    def set_read_only(self, on):
        if self.is_mysql:
            self.old.execute(f"SET GLOBAL read_only = {int(on)}")
            return
        self.old.execute(f"ALTER SYSTEM SET default_transaction_read_only = {on}")
        self.old.execute("SELECT pg_reload_conf()")
        wait_for(lambda: self.old.execute("SHOW transaction_read_only") == [("on" if on else "off",)])
        # Transactions that began before may still commit.
        writing = "SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL"
        wait_for(lambda: not self.old.execute(writing))

    def fail_over(self, link):
        self.set_read_only(True)
        old, new = (
            create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT")
            for url in (self.old_url, self.new_url)
        )
        with old.connect() as source, new.connect() as target:
            migrations.upgrade(target, "the replica")
            tables = MetaData()
            tables.reflect(source)
            for table in tables.sorted_tables:
                target.execute(table.delete())
                if rows := source.execute(table.select()).mappings().all():
                    target.execute(table.insert(), rows)
        link.lead_to(self.new_url)


@pytest.fixture(scope="module", params=["mariadb", "postgresql"])
def primary(request):
    with (mysql_family() if request.param == "mariadb" else PostgreSQL)() as server:
        yield request.param, server


@pytest.fixture
def pair(request, primary):
    kind, server = primary
    pair = Pair(server, request.getfixturevalue(f"{kind}_server"), request.getfixturevalue(f"{kind}_url"))
    yield pair
    pair.set_read_only(False)


def client(url):
    app = Celery("proj", set_as_current=False)
    app.conf.update(PATIENT_CALLS, wheel_url=url)
    return Wheel(app)


def test_a_node_a_worker_a_producer_and_a_reader_all_go_on(pair, project, proxy, redis_url):
    link = proxy(pair.app_url)
    source = """
        @app.task(name="note")
        def note(when):
            record(when)
    """
    project.write(source, wheel_url=link.url, broker_url=redis_url)
    project.beat()
    project.worker()
    producer, reader = client(link.url), client(link.url)
    producer.app.conf.broker_url = redis_url

    @producer.app.task(name="note", shared=False)
    def note(when):
        pass

    def run_through(when):
        run = producer.delay(note.s(when), after=0)
        wait_for(lambda: reader.runs.get(run.id).state == "succeeded", ignore=LookupError)

    run_through("before")
    pair.fail_over(link)
    run_through("after")

    (before,), (after,) = project.journal("before"), project.journal("after")
    assert before["pid"] == after["pid"]


def test_a_read_only_server_is_read_but_not_written_even_with_super(pair):
    client(pair.old_url).schedules.put("a", "task", 60, external=True)
    pair.set_read_only(True)
    wheel = client(pair.old_url)

    assert wheel.schedules.get("a").name == "a"
    with pytest.raises(StoreError, match=r"is read-only\. .* the primary"):
        wheel.schedules.pause("a")
    assert "is read-only" in problems(app_with(wheel_url=pair.old_url))["error database"]

    pair.set_read_only(False)
    assert wheel.schedules.pause("a").state == "paused"


@pytest.mark.parametrize("primary", ["postgresql"], indirect=True)
def test_of_several_postgresql_hosts_the_writable_one_is_chosen(pair):
    pair.set_read_only(True)
    old, new = make_url(pair.old_url), make_url(pair.new_url)
    hosts = f"host={old.host}:{old.port}&host={new.host}:{new.port}"

    client(f"postgresql://{old.username}:{PASSWORD}@/{old.database}?{hosts}").schedules.put(
        "a", "task", 60, external=True
    )

    assert client(pair.new_url).schedules.get("a").name == "a"
