import pytest

from celery_wheel.base.errors import BrokerError
from tests.support import PASSWORD, Redis, drain, wait_for
from tests.support.recording import make_app, record
from tests.support.servers.brokers import Sentinel


def app_of(*sentinels):
    options = {"master_name": Sentinel.master_name, "sentinel_kwargs": {"password": PASSWORD}}
    return make_app(";".join(one.url for one in sentinels), broker_transport_options=options)


@pytest.fixture
def replica(redis_server, closing):
    redis_server.client().config_set("repl-diskless-sync-delay", 0)
    server = closing(Redis({"replicaof": f"{redis_server.host} {redis_server.port}"}))
    wait_for(lambda: server.client().info("replication")["master_link_status"] == "up")
    return server


def test_a_silent_sentinel_is_passed_over_and_none_is_needed_once_connected(
    redis_server, publisher_for, closing
):
    first, second = (closing(Sentinel(redis_server)) for _ in range(2))
    first.freeze()
    app = app_of(first, second)
    publisher = publisher_for(app, timeout_s=2)
    encoded_runs = [publisher.prepare(record(app))]
    assert wait_for(lambda: publisher.send(encoded_runs) == {}, ignore=BrokerError)
    for sentinel in (first, second):
        sentinel.kill()
    assert publisher.send(encoded_runs) == {}
    assert len(drain(redis_server.url)) == 2


def test_after_a_planned_fail_over_nothing_goes_to_the_old_master(
    redis_server, replica, publisher_for, closing
):
    sentinel = closing(Sentinel(redis_server))
    app = app_of(sentinel)
    publisher = publisher_for(app)
    assert publisher.send([publisher.prepare(record(app, 1))]) == {}
    wait_for(lambda: replica.client().llen("celery"))
    sentinel.fail_over(replica)
    assert publisher.send([publisher.prepare(record(app, 2))]) == {}
    assert [message.args for message in drain(replica.url)] == [[1], [2]]


@pytest.mark.soak
def test_a_schedule_goes_on_when_the_master_dies(redis_server, replica, closing, project, sqlite_url):
    sentinel = closing(Sentinel(redis_server))
    sentinel.wait_for_replica()
    source = """
        @app.task(name="tick")
        def tick():
            record("tick")
    """
    project.write(
        source,
        broker_url=sentinel.url,
        broker_transport_options=app_of(sentinel).conf.broker_transport_options,
        wheel_url=sqlite_url,
        beat_schedule={"tick": {"task": "tick", "schedule": 0.5}},
    )
    node = project.beat()
    project.worker()
    project.wait_for_journal("tick", 2)
    redis_server.kill()
    wait_for(lambda: sentinel.master_port() == replica.port)
    ticks = project.wait_for_journal("tick", len(project.journal("tick")) + 4)
    assert len({tick["task_id"] for tick in ticks}) == len(ticks)
    assert PASSWORD not in node.log_path.read_text()
