"""Three nodes, three ZooKeeper servers, one or two MariaDB instances, a broker and workers, under random faults."""

import os
import random

import pytest

from tests.chaos.limited import excesses
from tests.chaos.rig import WATCHED, Rig
from tests.chaos.trial import KILLABLE_BROKERS, SESSION_TIMEOUT_S, broken_promises, trial
from tests.chaos.workloads import Fence, tally_of
from tests.support import Ensemble, mysql_family
from tests.support.variants import usually_on_broker


def check_trial(project, closing, broker, instances, usual_seed, **faults):
    seed = int(os.environ.get("WHEEL_TEST_SEED", usual_seed))
    print(f"WHEEL_TEST_SEED={seed}")
    databases, ensemble = [closing(mysql_family()()) for _ in range(instances)], closing(Ensemble())
    tallies = trial(project, databases, broker, ensemble, seed=seed, **faults)
    print(tallies)
    assert not broken_promises(tallies)
    assert tallies["Occurrences"]["expected"] > 24


@usually_on_broker("redis")
def test_nothing_is_lost_early_or_started_twice(project, broker_url, closing):
    is_redis = broker_url.startswith("redis")
    check_trial(project, closing, broker_url, 2 if is_redis else 1, is_redis, faults=10, gap_s=0.8)


@pytest.mark.soak
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", KILLABLE_BROKERS)
def test_the_promises_hold_through_200_faults_that_include_the_brokers_death(project, closing, kind):
    check_trial(project, closing, closing(KILLABLE_BROKERS[kind]()), 2, random.randrange(10**6), faults=200)


def test_the_checker_catches_a_build_without_the_fence(project, mariadb_server, redis_url, zookeeper_server):
    source = """
        from celery_wheel.cluster.sql import partitions

        partitions.fence = lambda *_: partitions.Fenced(set())
    """
    servers = [mariadb_server], redis_url, zookeeper_server
    with Rig(project, *servers, source, wheel_session_timeout=SESSION_TIMEOUT_S) as rig:
        fence = Fence()
        fence.begin(rig)
        for number in range(16):
            rig.wheel.schedules.put(f"often {number}", "a", 0.2, options={"queue": WATCHED}, external=True)
        nodes = rig.add_nodes(2)
        for node in nodes * 5:
            rig.wait_until_shared()
            node.links.cut("zookeeper")
            rig.wait_until_shared([other for other in nodes if other is not node])
            rig.watcher.wait(len(rig.watcher.messages) + 80)
            if fence.tally()["committed by a former owner"]:
                return
            node.links.heal()
    pytest.fail("No commit by a former owner was seen.")


def test_the_checker_counts_each_kind_of_fault():
    expected = {("a", 1), ("a", 2), ("a", 3), ("a", 4)}
    seen = [
        (("a", 1), "x", 0.9),
        (("a", 2), "y", 2),
        (("a", 2), "z", 2),
        (("a", 3), "w", 3),
        (("a", 3.5), "v", 4),
    ]
    assert tally_of(expected, seen, "again") == {
        "expected": 4, "lost": 1, "invented": 1, "early": 1, "under two ids": 1, "again": 1,
    }  # fmt: skip


def test_the_checker_counts_each_broken_limit():
    def start(pid, customer, at_s):
        return {"event": "limited started", "pid": pid, "worker": pid, "customer": customer, "at": at_s}

    overlapping = [start(1, "a", 0), start(2, "a", 1), start(3, "b", 2)]
    assert list(excesses(overlapping, {}).values()) == [1, 1, 0]
    assert list(excesses(overlapping, {1: 0.5}).values()) == [0, 0, 0]
    assert list(excesses([start(1, "a", number / 10) for number in range(9)], {}).values()) == [0, 0, 1]
