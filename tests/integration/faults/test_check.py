"""`celery wheel check`."""

from pathlib import Path

import pytest
from celery.schedules import crontab
from sqlalchemy import NullPool, create_engine, inspect

from celery_wheel import Wheel
from celery_wheel.cluster.rules.workers import StoredWorker, WorkerStatus
from celery_wheel.cluster.sql import workers
from celery_wheel.context import Context
from tests.support import PASSWORD, wait_for
from tests.support.checking import app_with, problems, run


def sql(url, statement):
    with create_engine(url, poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql(statement)


def show_a_worker(app, *queues):
    database = Context.of(app).store.databases[0]
    worker = StoredWorker("worker", 0, 0, 2**62, WorkerStatus(queues=queues))
    database.execute(lambda connection: workers.heartbeat(connection, database, worker))


def test_a_sound_cluster_passes_strictly(host, mariadb_url, rabbitmq_url, zookeeper_hosts):
    node = host(mariadb_url, rabbitmq_url, zookeeper_hosts).start(wheel_session_timeout=9)
    node.wait_until_it_owns()
    app = app_with(**node.settings, beat_schedule=node.app.conf.beat_schedule)
    assert "No worker is reporting" in problems(app)["warning workers"]
    show_a_worker(app, "celery")
    wait_for(lambda: not problems(app))
    result = run(app, "--strict")
    assert result.exit_code == 0
    subjects = [line.split()[1] for line in result.output.splitlines()]
    assert subjects == ["settings", "entries", "broker", "database", "nodes", "zookeeper"]


def test_a_broker_without_a_password_is_shown_with_none(sqlite_url, redis_url):
    assert f" {redis_url} answers." in run(app_with(wheel_url=sqlite_url, broker_url=redis_url)).output


def test_it_creates_nothing(database_url):
    app = app_with(wheel_url=database_url)
    assert "Start a node" in problems(app).pop("warning database")
    assert run(app, "--strict").exit_code == 1
    if database_url.startswith("sqlite"):
        assert not Path(database_url.removeprefix("sqlite:///")).exists()
    else:
        assert not inspect(create_engine(database_url, poolclass=NullPool)).get_table_names()


def test_each_server_that_is_out_of_reach_is_named(host, mariadb_url, rabbitmq_url, zookeeper_hosts):
    links = host(mariadb_url, rabbitmq_url, zookeeper_hosts)
    links.cut()
    assert problems(app_with(**links.settings)).keys() == {
        "error database",
        "error broker",
        "error zookeeper",
    }


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"wheel_ur": "x"}, "Did you mean 'wheel_url'"),
        ({"wheel_url": f"oracle://me:{PASSWORD}@127.0.0.1/x"}, "must name mysql"),
        ({"wheel_node_address": "9808"}, "wheel_node_address is not a host and port"),
    ],
)
def test_a_wrong_setting_is_the_only_finding(settings, advice):
    [(key, text)] = problems(app_with(**settings)).items()
    assert key == "error settings"
    assert advice in text


def test_every_bad_or_surprising_entry_is_listed():
    entries = {
        "no schedule": {"task": "tick"},
        "bad policy": {"task": "tick", "schedule": 1, "missed": "some"},
        "often": {"task": "tick", "schedule": crontab(hour="*/12"), "args": [1]},
        "typo": {"task": "tock", "schedule": 1},
        "no argument": {"task": "tick", "schedule": 1},
        "elsewhere": {"task": "other.app", "schedule": 1, "external": True},
        "urgent": {"task": "tick", "schedule": 1, "args": [1], "priority": "high"},
    }
    found = problems(app_with(beat_schedule=entries))
    assert [line.split("'")[1] for line in found["error entries"].splitlines()] == [
        "no schedule",
        "bad policy",
    ]
    often, typo, no_argument = found["warning entries"].splitlines()
    assert "120 times a day" in often
    assert "Did you mean 'tick'" in typo
    assert "do not fit" in no_argument
    assert "schedule 'urgent', priority has no effect" in found["warning priorities"]


def test_a_store_with_no_node_a_flagged_schedule_and_an_unserved_pool(sqlite_url, redis_url):
    pools = {"served": {"tasks": ["a"]}, "unserved": {"tasks": ["b"]}}
    app = app_with(wheel_url=sqlite_url, broker_url=redis_url, wheel_pools=pools)
    Wheel(app).schedules.put("spoiled", "tick", 60, args=[1])
    sql(sqlite_url, "UPDATE celery_wheel_schedules SET state = 'flagged', error = 'Define it again.'")
    show_a_worker(app, "served", "celery")

    found = problems(app)
    assert "No node is alive" in found["warning nodes"]
    assert found["warning schedules"] == "Schedule 'spoiled' is flagged. Define it again.\n"
    assert found["warning pools"] == "No worker serves pool 'unserved'. Run `celery wheel pools unserved`.\n"


def test_newer_tables_are_an_error(sqlite_url):
    Wheel(app_with(wheel_url=sqlite_url)).schedules.list()
    sql(sqlite_url, "UPDATE celery_wheel_version SET version_num = '9999'")
    assert "Upgrade celery_wheel" in problems(app_with(wheel_url=sqlite_url))["error database"]


def test_a_skewed_clock_is_measured(mariadb_url, monkeypatch):
    app = app_with(wheel_url=mariadb_url)
    clock = Context.of(app).clock
    monkeypatch.setattr(clock, "host_us", lambda true_us=clock.host_us: true_us() + 1050 * 10**6)
    assert "clock is 10" in problems(app)["warning database"]
    assert " s ahead of" in problems(app)["warning database"]


def test_mix_ups_are_found(host, mariadb_url, sqlite_url, redis_url, zookeeper_server, zookeeper_hosts):
    node = host(mariadb_url, redis_url, zookeeper_hosts).start(wheel_session_timeout=9).wait_until_it_owns()

    def with_other(name="faults", **settings):
        return problems(app_with(name, **node.settings | settings))

    assert "belongs to the app 'faults'" in with_other("other")["error database"]
    assert "use another database" in with_other(wheel_url=sqlite_url)["error zookeeper"]
    assert "grants 60 s" in with_other(wheel_session_timeout=90)["warning zookeeper"]
    elsewhere = zookeeper_server.create_chroot()
    wait_for(
        lambda: "uses this store but" in with_other(wheel_zookeeper=elsewhere).get("warning zookeeper", "")
    )
