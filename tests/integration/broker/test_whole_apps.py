"""A real node and real workers, on brokers that are set up as operators set them up."""

import pytest

from celery_wheel.broker.queues import asking, queue_depth
from tests.support import RabbitMQ, drain, wait_for
from tests.support.recording import make_app

pytestmark = pytest.mark.soak

TASKS = """
    from celery_wheel import Wheel
    wheel = Wheel(app)

    @app.task(name="tick")
    def tick():
        record("tick")
"""
EVERY_SECOND = {"task": "tick", "schedule": 1}


def test_a_run_that_waits_under_a_key_prefix_is_not_taken_for_lost(redis_server, project, sqlite_url):
    options = {"global_keyprefix": "app:", "sep": ":", "priority_steps": [0, 5], "ack_emulation": False}
    project.write(
        TASKS,
        broker_url=redis_server.url,
        broker_transport_options=options,
        wheel_url=sqlite_url,
        beat_schedule={"clock": EVERY_SECOND | {"options": {"queue": "clock"}}},
    )
    project.python("wheel.schedules.put('one at a time', 'tick', 1, overlap='skip')")
    project.beat()
    client = redis_server.client()
    wait_for(lambda: client.llen("app:clock") >= 25, 120)
    assert client.llen("app:celery") == 1
    project.worker()
    project.wait_for_journal("tick", 3)


@pytest.mark.parametrize("own_type", ["classic", "quorum"])
def test_a_pool_runs_where_the_default_type_of_queue_is_quorum(
    rabbitmq_server, project, sqlite_url, own_type
):
    project.write(
        TASKS,
        broker_url=rabbitmq_server.create_vhost(default_queue_type="quorum"),
        task_default_queue_type=own_type,
        wheel_url=sqlite_url,
        wheel_pools={"quick": {"tasks": ["tick"], "concurrency": 1}},
        beat_schedule={"tick": EVERY_SECOND},
    )
    project.beat()
    project.start("wheel", "pools", "quick")
    ticks = project.wait_for_journal("tick", 3)
    assert len({tick["task_id"] for tick in ticks}) == len(ticks)


def test_nodes_sit_out_an_alarm_on_one_connection_and_repeat_nothing(closing, project, postgresql_url):
    server = closing(RabbitMQ())
    project.write(
        TASKS, broker_url=server.url, wheel_url=postgresql_url, beat_schedule={"tick": EVERY_SECOND}
    )
    app, nodes = closing(make_app(server.url)), [project.beat(), project.beat()]

    def depth():
        with asking(app, timeout_s=60) as connection:
            return queue_depth(connection, "celery")

    for node in nodes:
        node.wait_for_log("beat: Starting")
    wait_for(lambda: depth() >= 2, interval=0.5)
    with server.memory_alarm():
        wait_for(server.blocked_connections)
        before = depth()
        # Several times as long as a node waits for a broker that is merely silent.
        with pytest.raises(AssertionError):
            wait_for(lambda: depth() > before + 2, timeout=30, interval=1)
        assert server.blocked_connections() == 1
    wait_for(lambda: depth() > before + 3, interval=0.5)
    ids = [message.id for message in drain(server.url)]
    assert len(set(ids)) == len(ids)
    assert sum(node.log_path.read_text().count("has a memory or disk alarm") for node in nodes) == 1
