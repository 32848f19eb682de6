"""Real nodes and a real client over one SQLite store, in virtual time."""

import random
import sqlite3
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from unittest.mock import patch

from celery import Celery

from celery_wheel import Wheel, WheelScheduler
from celery_wheel.base.resources import Resources
from celery_wheel.context import Context
from celery_wheel.node.node import Environment, Node
from tests.simulation.kernel import SECOND_US, Kernel
from tests.simulation.surroundings import (
    AUDIT_TABLE,
    NEVER_CLAIMED,
    BrokerLink,
    Ensemble,
    HostClock,
    Member,
    TrueClock,
    wire_database,
)

BEGINNING_US = 2_000_000_040 * SECOND_US  # A whole minute.


def _task(name, version):
    """No worker runs it."""


class World:
    """`faults` holds the names of the faults that every host suffers. Each host has its own as well."""

    def __init__(self, folder, seed, zookeeper=True, session_timeout_s=3):
        self.session_timeout_s = session_timeout_s
        self.rng = random.Random(seed)
        self.kernel = Kernel(self.rng)
        self.ensemble = Ensemble(self)
        self.faults, self.hosts, self.arrivals = set(), {}, []
        self._path, self._zookeeper = folder / f"{seed}.sqlite3", zookeeper
        self._step_us = self._furthest_step_us = 0
        self._stack = ExitStack()

    def __enter__(self):
        kernel, rng = self.kernel, self.rng
        self._stack.callback(random.setstate, random.getstate())
        random.seed(rng.random())
        # The store's id and the ids of delays decide partitions, so they too must follow from the seed.
        # Each length has a stream of its own, since libraries draw other lengths only once in a process.
        streams = defaultdict(partial(random.Random, rng.random()))
        self._stack.enter_context(patch("os.urandom", lambda length: streams[length].randbytes(length)))
        self.wheel = Wheel(self.app(TrueClock(self)))
        store = self._stack.enter_context(closing(self.wheel.context.store))
        wire_database(self, store.databases[0])
        store.now_us()
        self.query(AUDIT_TABLE)
        self.query(NEVER_CLAIMED)
        kernel.spawn(self.ensemble.serve)
        return self

    def __exit__(self, *_):
        with self._stack:
            for host in self.running:
                host.crash()
            self.kernel.kill(None)

    @property
    def running(self):
        return [host for host in self.hosts.values() if host.is_running]

    @property
    def owners(self):
        """How many partitions each node owns."""
        return dict(self.query("SELECT owner, count(*) FROM celery_wheel_partitions GROUP BY owner"))

    @property
    def epochs(self):
        """How often each partition has been taken."""
        return [
            epoch for (epoch,) in self.query("SELECT epoch FROM celery_wheel_partitions ORDER BY partition")
        ]

    def database_us(self):
        return BEGINNING_US + self.kernel.now_us + self._step_us

    def latest_us(self):
        """The database's time had it never been set back. A node may not have heard yet that it was."""
        return BEGINNING_US + self.kernel.now_us + self._furthest_step_us

    def step_clock(self, seconds):
        self._step_us += round(seconds * SECOND_US)
        self._furthest_step_us = max(self._furthest_step_us, self._step_us)

    def app(self, clock, **settings):
        app = Celery("simulated", broker="memory://", set_as_current=False)
        app.conf.update(
            wheel_url=f"sqlite:///{self._path}",
            wheel_zookeeper="127.0.0.1:1" if self._zookeeper else None,
            wheel_session_timeout=self.session_timeout_s,
            result_expires=None,
            **settings,
        )
        app.task(name="simulated.task", shared=False)(_task)
        Context.of(app).clock = clock
        return app

    def start(self, entries=None):
        host = Host(self, f"node-{len(self.hosts) + 1}", entries or {})
        self.hosts[host.name] = host
        return host

    def query(self, statement):
        with closing(sqlite3.connect(self._path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()


class Host:
    """One beat process, whose clock is up to an hour wrong."""

    def __init__(self, world, name, entries):
        self.name, self.entries, self.faults = name, entries, set()
        self.is_running, self.is_stopping = True, False
        self.statements = 0
        self.clock = HostClock(world, world.rng.randint(-3600, 3600) * SECOND_US)
        self._world = world
        scheduler = WheelScheduler(world.app(self.clock, beat_schedule=entries))
        real = scheduler.node
        environment = Environment(name, world.kernel, measure=Resources, cluster=partial(Member, world))
        self.node = scheduler.node = Node(
            scheduler,
            real.settings,
            real.entries,
            real.store,
            BrokerLink(world, self),
            environment=environment,
        )
        wire_database(world, self.node.store.databases[0], self)
        world.kernel.spawn(self.node.start, self)

    def suffers(self, fault):
        return fault in self.faults or fault in self._world.faults

    def crash(self):
        self.is_running = False
        self._world.kernel.kill(self)
        self.node.store.close()

    def stop(self):
        def stop():
            self.node.stop()
            self.is_running = False
            self._world.kernel.spawn(self.crash)

        self.is_stopping = True
        self._world.kernel.spawn(stop, self)
