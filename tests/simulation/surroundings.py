"""Stand-ins for what surrounds a node: its clocks, its links, the broker and ZooKeeper."""

import json
import math
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from celery_wheel.base.clock import Clock
from celery_wheel.base.errors import BrokerError, StoreError
from celery_wheel.broker.links.link import TIMEOUT_S, EncodedMessages
from celery_wheel.cluster.rules.assignment import Assignment, assign
from celery_wheel.cluster.rules.capacity import NodeReport
from celery_wheel.cluster.zookeeper import View
from tests.simulation.kernel import SECOND_US

# No worker claims anything. The runs would be taken for vanished and sent again, which could also hide a loss.
NEVER_CLAIMED = """
    CREATE TRIGGER never_claimed AFTER UPDATE OF state ON celery_wheel_runs WHEN NEW.state = 'sent' BEGIN
        UPDATE celery_wheel_runs SET state = 'untracked' WHERE id = NEW.id;
    END
"""
# The database notes each run that a node commits, beside the node that then owned its partition.
AUDIT_TABLE = "CREATE TABLE audit (run, node, owner)"
_AUDIT = """
    CREATE TEMP TRIGGER audit_{0} AFTER {0} ON celery_wheel_runs WHEN NEW.state = 'sending' BEGIN
        INSERT INTO audit SELECT NEW.id, '{1}', owner FROM celery_wheel_partitions WHERE partition = NEW.partition;
    END
"""


class HostClock(Clock):
    """The host's time of day is wrong by `skew_us`, which may change."""

    def __init__(self, world, skew_us=0):
        self._world, self.skew_us = world, skew_us
        super().__init__()
        self._offset_us = self.host_us() - self.local_us()

    def local_us(self):
        return self._world.kernel.now_us

    def host_us(self):
        return self._world.database_us() + self.skew_us


class TrueClock(HostClock):
    def now_us(self):
        return self._world.database_us()


def wire_database(world, database, host=None):
    """Give a database the simulated server's clock, and put it behind a host's faulty link.

    Other threads run before and after each transaction or lone statement, which is all that locks allow.
    """

    @event.listens_for(database.engine, "connect")
    def set_up(connection, _):
        connection.create_function("wheel_now_us", 0, world.database_us)
        connection.execute("PRAGMA synchronous = OFF")
        for change in ("INSERT", "UPDATE") if host else ():
            connection.execute(_AUDIT.format(change, host.name))

    if host is None:
        return
    connect, rng = database.connect, world.rng

    def travel():
        least_s = 1.5 if host.suffers("crawling SQL") else 0
        world.kernel.sleep(least_s + rng.uniform(0, 1.5 if host.suffers("slow SQL") else 0.001))

    @contextmanager
    def over_the_link():
        travel()
        if host.suffers("SQL down"):
            raise StoreError("The simulated database is down.")
        with connect() as connection:
            yield connection
        travel()

    database.connect = over_the_link

    @event.listens_for(database.engine, "after_cursor_execute")
    def lose_the_reply(_connection, cursor, statement, *_):
        host.statements += 1
        chance = {"COMMIT": 0.4, "ROLLBACK": 0}.get(statement, 0.03)
        if host.suffers("SQL replies lost") and rng.random() < chance:
            cursor.close()
            raise OperationalError(None, None, Exception("The statement ran, but its reply was lost."))


@dataclass(frozen=True)
class Arrival:
    id: str
    args: tuple
    due_us: int
    at_us: int


class BrokerLink:
    """In the place of a `Publisher`."""

    since_blocked_s, blocked_reason = math.inf, None

    def __init__(self, world, host):
        self._world, self._host = world, host

    def prepare(self, messages):
        return EncodedMessages(messages, ())

    def ping(self):
        frozen = self._host.suffers("broker frozen")
        self._world.kernel.sleep(TIMEOUT_S if frozen else self._world.rng.uniform(0, 0.001))
        if frozen or self._host.suffers("broker down"):
            raise BrokerError("The simulated broker is down.")

    def warm(self, _encoded_runs):
        self.ping()

    def send(self, encoded_runs):
        self.ping()
        world, refusals = self._world, {}
        for index, encoded in enumerate(encoded_runs):
            if self._host.suffers("broker refuses") and world.rng.random() < 0.3:
                refusals[index] = "The simulated queue is full."
                continue
            world.arrivals += map(self._arrival, encoded.messages)
            if self._host.suffers("broker confirms lost") and world.rng.random() < 0.2:
                raise BrokerError("Some messages arrived, but were not confirmed.")
        world.kernel.sleep(0.001)
        return refusals

    def close(self):
        pass

    def _arrival(self, message):
        due_at = datetime.fromisoformat(json.loads(message.headers_json)["wheel_due_at"])
        args = tuple(json.loads(message.body)[0])
        return Arrival(message.task_id, args, round(due_at.timestamp() * SECOND_US), self._world.latest_us())


class Ensemble:
    """Sessions that expire, and the real `assign`."""

    def __init__(self, world):
        self._world = world
        self.assignment = Assignment()
        self.members = []
        self._heard_us = {}
        self._decided_us = 0

    def serve(self):
        kernel = self._world.kernel
        while True:
            kernel.sleep(0.1)
            if "ZooKeeper down" in self._world.faults:
                self._heard_us = dict.fromkeys(self._heard_us, kernel.now_us)
                continue
            in_touch = [member for member in self.members if member.is_in_touch]
            self._heard_us |= dict.fromkeys(in_touch, kernel.now_us)
            self._heard_us = {
                member: heard_us
                for member, heard_us in self._heard_us.items()
                if member in self.members
                and kernel.now_us - heard_us < self._world.session_timeout_s * SECOND_US
            }
            self._decide({member.node_id: member.latest for member in self._heard_us})
            for member in in_touch:
                member.learn(self.assignment)

    def _decide(self, reports):
        now_us, before = self._world.kernel.now_us, self.assignment
        able = {node for node, report in reports.items() if report.able}
        elapsed_s = (now_us - self._decided_us) / SECOND_US
        if (reports.keys(), able) != (before.members, before.able) or elapsed_s > 2.5:
            self.assignment, self._decided_us = assign(before, reports, min(elapsed_s, 5)), now_us


class Member:
    """In the place of a `Cluster`. A stale view is worse than a real one can be: it stays connected."""

    def __init__(self, world, _settings, node_id, _store_id, on_change, **_):
        self.node_id, self.latest = node_id, NodeReport(able=False)
        self._world, self._host, self._on_change = world, world.hosts[node_id], on_change
        self._view, self._trusted_until_us = View(), 0

    @property
    def is_in_touch(self):
        host, kernel = self._host, self._world.kernel
        # A moment between two stalls is enough for a ping.
        has_run = host not in kernel.frozen or kernel.now_us - kernel.ran_us[host] <= SECOND_US // 10
        return host.is_running and has_run and not host.suffers("ZooKeeper cut")

    @property
    def view(self):
        trusted = self._world.kernel.now_us < self._trusted_until_us
        return self._view if trusted else replace(self._view, connected=False)

    def learn(self, assignment):
        before = self.view
        self._trusted_until_us = (
            self._world.kernel.now_us + self._world.session_timeout_s * SECOND_US * 2 // 3
        )
        if not self._host.suffers("stale view"):
            members, mine = tuple(sorted(assignment.members)), assignment.partitions.get(self.node_id)
            self._view = View(
                True, members[0], members, assignment.able, mine or frozenset(), assignment.partitions
            )
        if self.view != before:
            self._on_change()

    def start(self):
        self._world.ensemble.members.append(self)

    def report(self, report):
        if self.is_in_touch:
            self.latest = report

    def stop(self):
        self._world.ensemble.members.remove(self)
