"""One seed's story: a workload, random faults, deploys and edits, and then the promises checked."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from celery_wheel import every
from celery_wheel.base.errors import NotFoundError
from celery_wheel.base.instants import to_datetime
from tests.simulation.kernel import SECOND_US
from tests.simulation.world import BEGINNING_US

LINK_FAULTS = (
    "SQL down",
    "SQL replies lost",
    "slow SQL",
    "broker down",
    "broker frozen",
    "broker refuses",
    "broker confirms lost",
    "ZooKeeper cut",
    "stale view",
)
_NODES = 3
_PERIOD_US = 2 * SECOND_US
_FIRST_US = BEGINNING_US + 2 * SECOND_US
_STEADY = {f"steady {number}": _FIRST_US + number % 2 * 370_000 for number in range(6)}
_COALESCING = ("coalescing 0", "coalescing 1")
_EDITED = ("edited 0", "edited 1", "edited 2")


@dataclass
class Withdrawal:
    """Nothing of this version may be sent that is due in this span."""

    name: str
    version: int
    from_us: int
    until_us: float = math.inf


class Story:
    """Each message's arguments are its schedule's name and version."""

    def __init__(self, world):
        self.world, self.rng, self.schedules = world, world.rng, world.wheel.schedules
        self.told = []
        self._release = 0
        self._versions = Counter()
        self._withdrawals, self._pauses = [], defaultdict(list)
        self._mends = []
        self._delays, self._cancelled = {}, set()

    def begin(self):
        for name, first_us in _STEADY.items():
            self.schedules.put(name, **_definition(name, 0, first_us), missed="all")
        for name in _COALESCING:
            self.schedules.put(name, **_definition(name, 0))
        for name in _EDITED:
            self._put(name)
        for _ in range(_NODES):
            self._start()
        self.world.kernel.run(1.5)

    def unfold(self, events):
        happenings = [self._break_link] * 4 + [self._edit] * 3 + [self._delay] * 2
        happenings += [self._crash, self._freeze, self._deploy, self._lose_zookeeper, self._step_a_clock]
        for _ in range(events):
            self.rng.choice(happenings)()
            self.world.kernel.run(self.rng.expovariate(1))

    def settle(self):
        world = self.world
        while not all(mend.dead for mend in self._mends):
            world.kernel.run(1)
        # Time enough for a clock that was set back to pass where it had been, and for refused runs' backoff.
        world.kernel.run((world.latest_us() - world.database_us()) / SECOND_US + 10)

    def broken_promises(self):
        checks = (
            self._of_ids,
            self._of_losses,
            self._of_answers,
            self._of_delays,
            self._of_the_fence,
            self._of_recovery,
        )
        return [problem for check in checks for problem in check()]

    def _tell(self, text):
        self.told.append(f"{self.world.kernel.now_us / SECOND_US:7.3f} {text}")

    def _for_a_while(self, text, mend):
        length_s = self.rng.choice((0.3, 2, 4, 8)) * self.rng.uniform(0.5, 1)
        self._tell(f"{text} for {length_s:.3f} s")
        self._mends.append(self.world.kernel.spawn(lambda: (self.world.kernel.sleep(length_s), mend())))

    def _victim(self):
        return self.rng.choice([host for host in self.world.running if not host.is_stopping] or [None])

    def _start(self):
        kept = {**_definition("kept", self._release, _FIRST_US), "missed": "all"}
        name = f"release {self._release}"
        self.world.start({"kept": kept, name: _definition(name, 0)})

    def _break_link(self):
        fault, where = self.rng.choice(LINK_FAULTS), self.rng.choice([*self.world.running, self.world])
        where.faults.add(fault)
        self._for_a_while(f"{fault} at {getattr(where, 'name', 'all')}", partial(where.faults.discard, fault))

    def _lose_zookeeper(self):
        self.world.faults.add("ZooKeeper down")
        self._for_a_while("ZooKeeper down", partial(self.world.faults.discard, "ZooKeeper down"))

    def _crash(self):
        if host := self._victim():
            host.crash()
            self._for_a_while(f"{host.name} is dead", self._start)

    def _freeze(self):
        if host := self._victim():
            self.world.kernel.frozen.add(host)
            self._for_a_while(f"{host.name} is frozen", partial(self.world.kernel.frozen.discard, host))

    def _deploy(self):
        if host := self._victim():
            self._release += 1
            self._start()
            self._for_a_while(f"release {self._release} overlaps {host.name}", partial(self._retire, host))

    def _retire(self, host):
        if host.is_running and not host.is_stopping:
            host.stop()

    def _step_a_clock(self):
        seconds = self.rng.uniform(-6, 12)
        if self.rng.random() < 0.5:
            self._tell(f"the database's clock steps {seconds:.3f} s")
            self.world.step_clock(seconds)
        elif host := self._victim():
            host.clock.skew_us += round(seconds * 1000) * SECOND_US

    def _edit(self):
        name = self.rng.choice(_EDITED)
        change = self.rng.choice((self._put, self._put, self._pause, self._resume, self._delete))
        self._tell(f"{change.__name__[1:]} {name}")
        with suppress(NotFoundError):
            change(name)

    def _delay(self):
        """One is left alone, and one is cancelled at about its time."""
        wheel, after_s = self.world.wheel, self.rng.uniform(0, 3)
        for _ in range(2):
            name = f"delay {len(self._delays)}"
            run = self._delays[name] = wheel.delay(
                wheel.app.signature("simulated.task", [name, 0]), after=after_s
            )
        self.world.kernel.run(max(after_s + self.rng.uniform(-0.5, 0.2), 0))
        if wheel.cancel(run.id):
            self._cancelled.add(name)

    def _withdraw(self, name):
        self._withdrawals.append(Withdrawal(name, self._versions[name], self.world.latest_us() + SECOND_US))
        return self._withdrawals[-1]

    def _put(self, name):
        self._withdraw(name)
        self._versions[name] += 1
        self.schedules.put(name, "simulated.task", every(seconds=0.9), args=[name, self._versions[name]])

    def _pause(self, name):
        self.schedules.pause(name)
        self._pauses[name].append(self._withdraw(name))

    def _resume(self, name):
        self.schedules.resume(name)
        for pause in self._pauses.pop(name, ()):
            pause.until_us = self.world.database_us()

    def _delete(self, name):
        self.schedules.delete(name)
        self._withdraw(name)

    def _of_ids(self):
        ids = defaultdict(set)
        for arrival in self.world.arrivals:
            ids[arrival.args[0], arrival.due_us].add(arrival.id)
            if arrival.at_us < arrival.due_us:
                yield f"early: {arrival}"
        yield from (f"under two ids: {occurrence}" for occurrence, its in ids.items() if len(its) > 1)

    def _of_losses(self):
        sent, now_us = defaultdict(set), self.world.database_us()
        for arrival in self.world.arrivals:
            sent[arrival.args[0]].add(arrival.due_us)
        for name, due_us in self._refused().values():
            sent[name].add(due_us)
        for name, first_us in {**_STEADY, "kept": _FIRST_US}.items():
            expected = set(range(first_us, now_us - 50_000, _PERIOD_US))
            if name == "kept":  # It begins when a node first stores it.
                expected = {due_us for due_us in expected if due_us >= min(sent[name], default=0)}
            yield from (f"lost: {name} at {due_us}" for due_us in sorted(expected - sent[name]))
            yield from (f"invented: {name} at {at}" for at in sent[name] if (at - first_us) % _PERIOD_US)
        for name in _COALESCING:
            [(missed,)] = self.world.query(f"SELECT missed FROM celery_wheel_schedules WHERE name = '{name}'")
            expected = set(range(_FIRST_US, now_us - 50_000, _PERIOD_US))
            if len(expected - sent[name]) != missed:
                yield f"miscounted: {name} left out {len(expected - sent[name])}, and counts {missed} missed"

    def _of_answers(self):
        for one in self._withdrawals:
            for arrival in self.world.arrivals:
                if arrival.args == (one.name, one.version) and one.from_us < arrival.due_us <= one.until_us:
                    yield f"sent though withdrawn: {arrival}, {one}"

    def _of_delays(self):
        sent = {(arrival.args[0], arrival.id) for arrival in self.world.arrivals}
        for name, run in self._delays.items():
            if name in self._cancelled and (name, run.task_id) in sent:
                yield f"sent though cancelled: {name}"
            if (
                name not in self._cancelled
                and (name, run.task_id) not in sent
                and run.id not in self._refused()
            ):
                yield f"lost: {name}"

    def _refused(self):
        """Runs that the broker refused, and that still wait out their backoff."""
        waiting = "SELECT id, schedule, due_us FROM celery_wheel_runs WHERE state = 'waiting'"
        return {id: rest for id, *rest in self.world.query(f"{waiting} AND error LIKE '%full.'")}

    def _of_the_fence(self):
        for run, node, owner in self.world.query("SELECT * FROM audit WHERE node IS NOT owner"):
            yield f"not fenced: {node} committed {run} in a partition of {owner}"

    def _of_recovery(self):
        world = self.world
        for host in world.running:
            if problem := host.node.health_monitor.health().unready:
                yield f"not recovered: {host.name}: {problem}"
        owners = {owner for (owner,) in world.query("SELECT owner FROM celery_wheel_partitions")}
        if strays := owners - {host.name for host in world.running}:
            yield f"partitions are left with {strays}"
        if stuck := world.query(
            f"SELECT id FROM celery_wheel_runs WHERE state = 'sending' AND look_us < {world.database_us()}"
        ):
            yield f"never recorded: {stuck}"
        last = max(world.running, key=lambda host: host.node.per_database[0].heartbeat.written.started_us)
        in_code = world.query(
            "SELECT name FROM celery_wheel_schedules WHERE \"group\" IS NOT NULL AND state = 'active'"
        )
        if {name for (name,) in in_code} != last.entries.keys():
            yield f"the stored entries are {in_code}, not those of {last.name}"


def _definition(name, version, first_us=_FIRST_US):
    return {
        "task": "simulated.task",
        "schedule": every(seconds=_PERIOD_US / SECOND_US),
        "args": [name, version],
        "start_at": to_datetime(first_us),
    }
