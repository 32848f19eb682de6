"""Three nodes under load: lateness while one joins, stops, dies or freezes, and while ZooKeeper is down."""

import math
import time
from collections import Counter
from contextlib import contextmanager
from datetime import datetime, timezone

from kazoo.client import KazooClient

from celery_wheel.base.ids import partition_of
from tests.chaos.rig import WATCHED, Rig
from tests.support import Ensemble, MariaDB, wait_for

PERIOD_S = 2


def run(bench):
    rate = bench.size(200, quick=20)
    ensemble = bench.enter(Ensemble(durable=True))
    rig = bench.enter(Rig(bench.project(), [bench.server(MariaDB)], bench.broker("redis"), ensemble))
    rig.add_nodes(3)
    rig.wait_until_shared()
    start_s = load(rig, rate)
    time.sleep(3)

    @contextmanager
    def lateness(work):
        began_s = time.time()
        yield
        time.sleep(1)
        due = range(math.ceil((began_s - start_s) * rate), math.floor((time.time() - start_s) * rate))
        worst_s = max(wait_for(lambda: lateness_s(rig, start_s, rate, due), ignore=KeyError, interval=0.5))
        bench.record(f"{work}, {rate}/s: worst lateness", worst_s * 1000, "ms", target="250 ms")

    with lateness("nothing happens"):
        time.sleep(2)
    with lateness("a node joins"):
        rig.add_nodes(1)
        rig.wait_until_shared()
    with lateness("a node stops"):
        assert rig.nodes.pop().process.stop() == 0
    with lateness("the leader stops, and another node joins"):
        leader = leader_of(rig)
        assert leader.process.stop() == 0
        leader.start()
        rig.wait_until_shared()
    down_s = bench.size(60, quick=3)
    with lateness(f"the ensemble is down for {down_s} s"):
        ensemble.kill()
        time.sleep(down_s)
        ensemble.start()
        rig.wait_until_shared()
    copies = Counter(message.id for message in list(rig.watcher.messages))
    bench.record("all of the above: repeated copies", copies.total() - len(copies), "")

    takeover(bench, rig, "kill -9 of the leader", lambda node: node.process.kill()).start()
    rig.wait_until_shared()
    takeover(bench, rig, "the leader freezes", lambda node: node.process.freeze())


def load(rig, rate):
    """Firing number k is due k / `rate` seconds after the time that this returns."""
    start_s = math.ceil(time.time()) + 1
    rig.wheel.schedules.put_many(
        {
            "name": f"steady-{number}",
            "task": "noop",
            "schedule": PERIOD_S,
            "start_at": datetime.fromtimestamp(start_s + number / rate, timezone.utc),
            "options": {"queue": WATCHED},
            "missed": "all",
            "external": True,
        }
        for number in range(rate * PERIOD_S)
    )
    return start_s


def lateness_s(rig, start_s, rate, numbers):
    """Raises `KeyError` while one of these firings has not come."""
    first_copies = {round((one.due_at - start_s) * rate): one for one in reversed(list(rig.watcher.messages))}
    return [first_copies[number].arrived_at - first_copies[number].due_at for number in numbers]


def leader_of(rig):
    pid = wait_for(lambda: [one.status.pid for one in rig.wheel.overview.nodes() if one.status.leader])[-1]
    return next(node for node in rig.nodes if node.process.pid == pid)


def takeover(bench, rig, work, harm):
    victim, expired_s = leader_of(rig), []
    pid = str(victim.process.pid)
    orphaned = {partition for partition, owner in rig.owners().items() if owner == pid}
    observer = KazooClient(rig.zookeeper_hosts)
    observer.start(60)
    try:
        members = "/celery_wheel-default/members"
        [znode] = [
            name for name in observer.get_children(members) if pid in name.replace("%3A", ":").split(":")
        ]
        harm(victim)
        harmed_s = time.time()
        observer.exists(f"{members}/{znode}", watch=lambda _: expired_s.append(time.time()))
        wait_for(lambda: expired_s)
    finally:
        observer.stop()
        observer.close()
    time.sleep(3)
    theirs = [
        one
        for one in list(rig.watcher.messages)
        if one.due_at > harmed_s and partition_of(one.headers["periodic_task_name"]) in orphaned
    ]
    again_s = min(one.arrived_at for one in theirs) - expired_s[0]
    caught_up_s = max(one.arrived_at for one in theirs if one.due_at < expired_s[0]) - expired_s[0]
    note = f"the session expired after {expired_s[0] - harmed_s:.1f} s"
    bench.record(f"{work}: from expiry to firing again", again_s * 1000, "ms", target="500 ms", note=note)
    bench.record(f"{work}: from expiry to caught up", caught_up_s * 1000, "ms")
    return victim
