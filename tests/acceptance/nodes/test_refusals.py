"""What a real beat process refuses, and how it shows that it is dead."""

import pytest
from celery import Celery

from tests.support import PASSWORD, wait_for
from tests.support.nodes import OWN_SETTINGS, Links


def refusal(node):
    """Its one message."""
    assert node.wait() == 1
    assert "Traceback" not in node.log
    assert PASSWORD not in node.log
    message = node.log.splitlines()[-1]
    assert node.log.count(message) == 1
    return message


def test_mix_ups_are_refused_and_the_first_node_goes_on(
    project, mariadb_server, mariadb_url, redis_url, zookeeper_hosts, closing
):
    links = closing(Links([mariadb_url], redis_url, zookeeper_hosts))
    shared = {"broker_url": redis_url, "wheel_zookeeper": zookeeper_hosts}
    project.write(OWN_SETTINGS, wheel_session_timeout=60, **shared)
    first = project.beat(env=links.env).wait_for_log("owns 256")

    shared["wheel_session_timeout"] = 2  # How long a newcomer waits for a stranger to leave.
    project.write(module="other_app", wheel_url=mariadb_url, **shared)
    project.write(module="other_store", wheel_url=mariadb_server.create_database(), **shared)
    other_app, other_store = project.beat(module="other_app"), project.beat(module="other_store")
    same_port = project.beat(env=links.env)

    assert "Give each app its own wheel_namespace" in refusal(other_app)
    assert "Give all nodes of an app the same wheel_url" in refusal(other_store)
    assert "its own wheel_node_address" in refusal(same_port)
    wait_for(links.is_ready)
    assert first.stop() == 0
    assert PASSWORD not in first.log


# Older Celery's beat answers no ping.
@pytest.mark.newest
def test_a_blocked_node_fails_its_liveness_probe_and_stops_answering_ping(
    project, sqlite_url, redis_url, closing
):
    source = """
        from celery_wheel.node.node import Node

        def wait_while_blocked(node):
            while os.path.exists("blocked"):
                time.sleep(0.05)

        Node.notice_entries = wait_while_blocked
    """
    links = closing(Links([sqlite_url], redis_url))
    project.write(
        source, **links.settings, beat_enable_remote_control=True, beat_remote_control_max_tick_age=1.5
    )
    project.beat()
    with Celery(broker=redis_url, set_as_current=False) as app:

        def answers():
            return "pong" in str(app.control.ping(timeout=1, limit=1))

        wait_for(lambda: answers() and links.is_live())
        (project.folder / "blocked").touch()
        wait_for(lambda: not links.is_live() and not answers() and not answers())
        (project.folder / "blocked").unlink()
        wait_for(lambda: answers() and links.is_live())
