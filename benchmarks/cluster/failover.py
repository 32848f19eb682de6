"""Three nodes under load: how late anything is while they join, stop, die or freeze, and whether slow ones swing."""

import math
import random
import sys
import time
from collections import Counter
from contextlib import contextmanager
from datetime import datetime, timezone

from tests.chaos.rig import WATCHED, Rig
from tests.support import MariaDB, Process, ZooKeeper, wait_for

PERIOD_S = 2
# Long enough for a takeover and for catching up after it.
TAKEOVER_S = 2.5


def run(bench):
    cases = {
        "handovers": handovers,
        "failures with ZooKeeper": failures_with_zookeeper,
        "failures while the ensemble is down": failures_while_the_ensemble_is_down,
        "failures without ZooKeeper": failures_without_zookeeper,
        "slowness": slowness,
    }
    for label, case in bench.cases(cases).items():
        with bench.trial():
            case(Cluster(bench, label, uses_zookeeper=case is not failures_without_zookeeper))


def handovers(cluster):
    rig = cluster.rig
    with cluster.lateness("nothing happens", target_ms=250):
        time.sleep(1)
    with cluster.lateness("a node joins", target_ms=250):
        rig.add_nodes(1)
        rig.wait_until_shared()
    with cluster.lateness("the leader stops", target_ms=250):
        assert cluster.remove(cluster.leader()).stop() == 0
    with cluster.lateness("the ensemble restarts", target_ms=250):
        rig.zookeeper.kill()
        time.sleep(cluster.bench.size(10, quick=1))
        rig.zookeeper.start()
        rig.wait_until_shared()
    copies = Counter(message.id for message in list(rig.watcher.messages))
    cluster.record("repeated copies", copies.total() - len(copies), "", target="0")


def failures_with_zookeeper(cluster):
    cluster.fail("kill -9 of the leader", cluster.leader(), Process.kill)
    cluster.fail("a node freezes inside a transaction", cluster.busiest(), cluster.freeze_in_transaction)


def failures_without_zookeeper(cluster):
    cluster.fail("kill -9", cluster.busiest(), Process.kill)
    cluster.fail("a node freezes inside a transaction", cluster.busiest(), cluster.freeze_in_transaction)


def failures_while_the_ensemble_is_down(cluster):
    rig, leader = cluster.rig, cluster.leader()
    rig.zookeeper.kill()
    cluster.fail("the leader freezes", leader, Process.freeze)
    cluster.fail("kill -9", cluster.busiest(), Process.kill)
    # A frozen node looks like one that was killed on another machine, which is the slowest to be replaced.
    cluster.remove(cluster.busiest()).freeze()
    started_s = time.time()
    rig.add_nodes(1)
    firing_s = wait_for(
        lambda: [one.arrived_at for one in list(rig.watcher.messages) if one.due_at > started_s]
    )
    work = "every node is replaced: from the first one's start to firing"
    cluster.record(work, (min(firing_s) - started_s) * 1000, "ms", target="3,000 ms")


def slowness(cluster):
    seconds, rng = cluster.bench.size(12, quick=3), random.Random(0)
    with cluster.moves(f"the machine is at load 20 for {seconds} s", target="0", is_watcher_slow=True):
        spin = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
        for spinner in [cluster.rig.project.spawn(sys.executable, "-Sc", spin) for _ in range(20)]:
            spinner.wait()
    slow, until_s = cluster.busiest().process, time.time() + seconds
    with cluster.moves(f"a node keeps stopping for up to 2 s, for {seconds} s", target="1"):
        while time.time() < until_s:
            slow.freeze()
            time.sleep(rng.uniform(0.5, 2))
            slow.thaw()
            time.sleep(rng.uniform(0.2, 1.5))


class Cluster:
    """Three nodes with default settings, that fire at a steady rate."""

    def __init__(self, bench, label, uses_zookeeper):
        self.bench, self._label, self._rate = bench, label, bench.size(200, quick=20)
        self._database = bench.server(MariaDB)
        source = "" if uses_zookeeper else "app.conf.wheel_zookeeper = None"
        zookeeper = bench.enter(ZooKeeper(durable=True))
        self.rig = bench.enter(
            Rig(bench.project(), [self._database], bench.broker("redis"), zookeeper, source)
        )
        for node in self.rig.add_nodes(3):
            wait_for(node.links.is_ready)
        if uses_zookeeper:
            self.rig.wait_until_shared()
        # Firing number k is due k / rate seconds after this.
        self._start_s = math.ceil(time.time() + 0.5)
        self.rig.wheel.schedules.put_many(map(self._schedule, range(self._rate * PERIOD_S)))
        time.sleep(max(self._start_s + 0.5 - time.time(), 0))

    def record(self, work, figure, unit, **details):
        self.bench.record(f"{self._label}, {self._rate}/s: {work}", figure, unit, **details)

    @contextmanager
    def lateness(self, work, target_ms, is_watcher_slow=False):
        """Record the worst lateness of all that falls due during the block, or just before or after it.

        A watcher that is short of CPU takes a few messages a second, and would time only itself. Then the
        figure is from the times of sending that the nodes have stored.
        """
        began_s = time.time() - 0.2
        yield
        time.sleep(0.5)
        first, last = (math.floor((at_s - self._start_s) * self._rate) for at_s in (began_s, time.time()))
        worst_s = max(wait_for(lambda: self._lateness_s(range(first, last)), ignore=KeyError, interval=0.2))
        if is_watcher_slow:
            worst_s = self._stored_lateness_s(began_s, self._start_s + last / self._rate)
        what = "worst lateness of sending" if is_watcher_slow else "worst lateness"
        self.record(f"{work}: {what}", worst_s * 1000, "ms", target=f"{target_ms:,} ms")

    @contextmanager
    def moves(self, work, target, is_watcher_slow=False):
        """Record how often the partition that moves most during the block does so."""
        query = "SELECT `partition`, epoch FROM celery_wheel_partitions"
        before = dict(self.rig.query(query))
        with self.lateness(work, 2000, is_watcher_slow):
            yield
        most = max(epoch - before[partition] for partition, epoch in self.rig.query(query))
        self.record(f"{work}: most moves of a partition", most, "", target=target)

    def fail(self, work, node, harm):
        with self.lateness(work, target_ms=2000):
            harm(self.remove(node))
            time.sleep(TAKEOVER_S)

    def freeze_in_transaction(self, process):
        """Freeze a process again and again, until it is caught with a partition locked."""
        unlocked = "SELECT `partition` FROM celery_wheel_partitions FOR UPDATE SKIP LOCKED"
        while True:
            process.freeze()
            held = {partition for partition, pid in self.rig.owners().items() if pid == str(process.pid)}
            if held - {partition for (partition,) in self.rig.query(unlocked)}:
                return
            process.thaw()
            time.sleep(random.uniform(0.02, 0.07))

    def remove(self, node):
        self.rig.nodes.remove(node)
        return node.process

    def leader(self):
        leaders = wait_for(lambda: [one for one in self.rig.wheel.overview.nodes() if one.status.leader])
        return self._node(leaders[-1].status.pid)

    def busiest(self):
        [(pid, _)] = Counter(self.rig.owners().values()).most_common(1)
        return self._node(int(pid))

    def _node(self, pid):
        return next(node for node in self.rig.nodes if node.process.pid == pid)

    def _schedule(self, number):
        return {
            "name": f"steady-{number}",
            "task": "noop",
            "schedule": PERIOD_S,
            "start_at": datetime.fromtimestamp(self._start_s + number / self._rate, timezone.utc),
            "options": {"queue": WATCHED},
            "missed": "all",
            "external": True,
        }

    def _stored_lateness_s(self, from_s, until_s):
        runs = f"celery_wheel_runs WHERE due_us BETWEEN {from_s * 1e6:.0f} AND {until_s * 1e6:.0f}"
        wait_for(lambda: not self.rig.query(f"SELECT id FROM {runs} AND sent_us IS NULL"))
        [(worst_us,)] = self.rig.query(f"SELECT max(sent_us - due_us) FROM {runs}")
        return worst_us / 1e6

    def _lateness_s(self, numbers):
        """Raises `KeyError` while one of these firings has not come."""
        newest_first = reversed(list(self.rig.watcher.messages))
        first_copies = {round((one.due_at - self._start_s) * self._rate): one for one in newest_first}
        return [first_copies[number].arrived_at - first_copies[number].due_at for number in numbers]
