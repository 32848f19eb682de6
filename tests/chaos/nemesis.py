"""Random faults that overlap. Each is a generator: it does harm, yields, and then mends it."""

import random
import signal
import time

from tests.support import wait_for


def kill(victim):
    victim.process.kill()
    yield
    victim.start()


def kill_worker(rig, worker):
    worker.process.freeze()
    rig.killed_s[worker.process.pid] = time.time()
    yield from kill(worker)


def stop(node):
    node.process.signal(signal.SIGTERM)
    yield
    node.process.kill()
    node.start()


def freeze(victim):
    victim.process.freeze()
    yield
    victim.process.thaw()


def kill_servers(*servers):
    for server in servers:
        server.kill()
    yield
    for server in servers:
        server.launch()


def kill_broker(rig):
    rig.broker.kill()
    rig.broker_killed_s.append(time.time())
    yield
    rig.broker.start()


def break_links(how, kinds, *nodes):
    for node in nodes:
        getattr(node.links, how)(*kinds)
    yield
    for node in nodes:
        node.links.heal(*kinds)


class Nemesis:
    def __init__(self, rig, seed):
        self._rig, self._rng = rig, random.Random(seed)
        self._open = []

    def choices(self):
        """Each kind of fault with its weight, what it needs to itself, and the fault."""
        rig, pick = self._rig, self._rng.choice
        node, keepers, database = pick(rig.nodes), rig.zookeeper.servers, pick(rig.databases)
        keeper, everyone = pick(keepers), [each.links for each in rig.nodes]
        yield "kill a node", 3, [node], kill(node)
        yield "stop a node", 1, [node], stop(node)
        yield "freeze a node", 3, [node], freeze(node)
        for how in ("cut", "freeze"):
            for kind in ("sql", "broker", "zookeeper"):
                yield f"{how} a link to {kind}", 1, [node.links], break_links(how, [kind], node)
            yield f"{how} all links of a node", 1, [node.links], break_links(how, [], node)
            yield f"{how} every link to the broker", 0.5, everyone, break_links(how, ["broker"], *rig.nodes)
        yield "kill a ZooKeeper server", 1, [keeper], kill_servers(keeper)
        yield "freeze a ZooKeeper server", 1, [keeper], freeze(keeper)
        yield "kill the ensemble", 0.3, keepers, kill_servers(*keepers)
        yield "kill a database", 0.5, [database], kill_servers(database)
        yield "freeze a database", 0.5, [database], freeze(database)
        if rig.broker:
            yield "kill the broker", 1, [rig.broker], kill_broker(rig)
        if rig.workers:
            worker = pick(rig.workers)
            yield "kill a worker", 2, [worker], kill_worker(rig, worker)

    def strike(self, count, gap_s, longest_s):
        """Start a fault about every `gap_s`. Returns with all of them mended."""
        for _ in range(count):
            while not (free := self._free_choices()):
                self._pass(0.1)
            [(kind, _, needs, fault)] = self._rng.choices(free, [choice[1] for choice in free])
            print(f"{time.time():.3f} {kind}", flush=True)
            next(fault)
            self._open.append((time.monotonic() + self._rng.uniform(0.2, longest_s), needs, fault))
            self._pass(self._rng.uniform(0, 2 * gap_s))
        wait_for(lambda: self._pass(0) or not self._open)
        for server in (*self._rig.databases, *self._rig.zookeeper.servers):
            server.wait_until_ready()

    def _free_choices(self):
        taken = [one for _, needs, _ in self._open for one in needs]
        return [choice for choice in self.choices() if not any(one in taken for one in choice[2])]

    def _pass(self, seconds):
        until_s = time.monotonic() + seconds
        while True:
            for over in [one for one in self._open if one[0] <= time.monotonic()]:
                self._open.remove(over)
                next(over[2], None)
            if time.monotonic() >= until_s:
                return
            time.sleep(0.05)
