"""Several real beat processes on one store."""

import json
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import redis

from tests.support import wait_for
from tests.support.variants import usually_on_database

ENTRIES = """
    app.conf.wheel_session_timeout = 60  # Every stop here is a clean one.

    @app.task
    def tick(number):
        record("ran", number=number, due=tick.request.headers["wheel_due_at"])

    app.conf.beat_schedule = {
        f"entry {number}": {"task": "proj.tick", "schedule": 1.0, "args": [number], "missed": "all"}
        for number in range(12)
    }
"""


def assert_unbroken(messages):
    """Each entry's occurrences came once each, a period apart, and none before its time."""
    assert not [message for message in messages if message.arrived_at < message.due_at]
    assert max(Counter(message.id for message in messages).values()) == 1
    for number in range(12):
        due = sorted(message.due_at for message in messages if message.args == [number])
        assert {round(later - earlier, 3) for earlier, later in pairwise(due)} == {1.0}


def patient_beat(project):
    env = {"PYTHONPATH": f"{project.folder}:{Path(__file__).parents[3]}"}
    return project.beat(scheduler="tests.support.patient_scheduler:PatientScheduler", env=env)


def owned(node):
    return int(["0", *re.findall(r"owns (\d+) of", node.log)][-1])


def more(watcher, count=24):
    return watcher.wait(len(watcher.messages) + count)


@usually_on_database("mariadb")
def test_nodes_that_start_together_share_the_work_and_hand_it_over(
    project, database_url, redis_url, zookeeper_hosts, watch
):
    project.write(ENTRIES, broker_url=redis_url, wheel_url=database_url, wheel_zookeeper=zookeeper_hosts)
    watcher = watch(redis_url)
    first, second = patient_beat(project), patient_beat(project)
    # If one has fired before the other joins, they divide the load, and the counts may differ a little.
    wait_for(lambda: 116 <= owned(first) == 256 - owned(second) <= 140)
    more(watcher)
    wait_for(lambda: "Sending due task" in first.log and "Sending due task" in second.log)

    assert first.stop() == 0
    more(watcher)
    assert second.stop() == 0

    assert "ERROR" not in first.log + second.log
    counted = project.python("""
        from celery_wheel import Wheel
        print(sum(point.sent for point in Wheel(app).overview.trend()))
    """)
    wait_for(lambda: len(watcher.messages) == int(counted.stdout))
    assert_unbroken(watcher.messages)


def test_without_zookeeper_a_second_node_stands_by_and_takes_over(project, mariadb_url, rabbitmq_url, watch):
    project.write(ENTRIES, broker_url=rabbitmq_url, wheel_url=mariadb_url)
    watcher = watch(rabbitmq_url)
    active = patient_beat(project).wait_for_log("owns 256")
    standby = patient_beat(project).wait_for_log("are now the stored ones")
    more(watcher)
    assert "owns" not in standby.log

    assert active.stop() == 0
    standby.wait_for_log("Sending due task")

    assert_unbroken(more(watcher))


@usually_on_database("postgresql")
def test_a_burst_of_several_transactions_is_sent_whole_and_once(project, database_url, redis_url):
    project.write(broker_url=redis_url, wheel_url=database_url, wheel_session_timeout=60)
    project.python("""
        from celery_wheel import Wheel, once
        burst = {"task": "t", "schedule": once(app.now()), "external": True}
        Wheel(app).schedules.put_many({"name": f"{n}", "args": [n], **burst} for n in range(5000))
    """)

    node = project.beat()
    for count in range(1000, 5001, 1000):
        node.wait_until(lambda count=count: node.log.count("Sending due task") >= count)
    assert node.stop() == 0

    envelopes = redis.Redis.from_url(redis_url).lrange("celery", 0, -1)
    assert len({json.loads(one)["headers"]["argsrepr"] for one in envelopes}) == len(envelopes) == 5000
