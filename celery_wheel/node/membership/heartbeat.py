"""Tells one database that this node is alive, and how it fares."""

from collections.abc import Callable
from dataclasses import replace

from sqlalchemy import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.cluster.rules.nodes import StoredNode, authority_of
from celery_wheel.cluster.rules.takeover import ALERT_EVERY_US, ALERT_LASTS_US, Stalls
from celery_wheel.cluster.sql import nodes, partitions
from celery_wheel.db.database import Database
from celery_wheel.node.beat.entries import Entries
from celery_wheel.node.firing.meter import Meter
from celery_wheel.node.membership.state import NodeState

# Having seen that there is no alert, a node need not look again for this long.
_CALM_LASTS_US = 450_000


class Heartbeat(Service):
    """Writes the node's row three times in each session timeout, and five times a second during an alert.

    It counts as an alert too when no other thread has lately seen that there is none. So the node goes on
    answering while those threads wait for a lock or work through a burst.

    `app_name` is None for an app that has no name, or a database that no other app can reach.
    """

    def __init__(
        self,
        database: Database,
        state: NodeState,
        entries: Entries,
        meter: Meter,
        timeout_s: float,
        app_name: str | None,
        on_defined: Callable[[], object],
    ) -> None:
        super().__init__()
        # Whether the node can fire this database's partitions. The health monitor sets it.
        self.able = False
        self.written: StoredNode | None = None
        self._database, self._state, self._entries, self._meter = database, state, entries, meter
        self._timeout_us = round(timeout_s * SECOND_US)
        self._app_name, self._on_defined = app_name, on_defined
        self._revision = entries.revision
        self._stalls = Stalls()
        self._sampled_us = self._unbroken_since_us = 0
        self._calm_until_us = self._alert_until_us = 0

    @property
    def authority(self) -> str | None:
        """The name of this node's entries from code, once the database knows it."""
        written = self.written
        return authority_of(written.id, written.defined_us) if written else None

    @property
    def stalls(self) -> Stalls:
        """This node's stalls, with any that this thread has not yet got to the end of."""
        return self._stalls.after_progress(self._database.clock.local_us())

    @property
    def is_steady(self) -> bool:
        """False after an outage or a step of the clock, when a node that seems dead may be about to report."""
        return (
            self.is_recent and self._database.clock.now_us() - self._unbroken_since_us > self._timeout_us / 2
        )

    @property
    def is_recent(self) -> bool:
        return self._is_younger_than(self._timeout_us // 2)

    def note_alert(self, is_on: bool) -> None:
        """Learn from another thread's statement whether there is an alert."""
        was_calm = self._calm_until_us > 0
        self._calm_until_us = 0 if is_on else self._database.clock.local_us() + _CALM_LASTS_US
        if is_on and was_calm:
            self.wake()

    def raise_alert(self) -> None:
        """Ask all nodes to show that they are alive, and to look at who owns what."""
        self._alert_until_us = self._database.clock.local_us() + ALERT_LASTS_US
        self.wake()

    def step(self) -> float:
        clock, written = self._database.clock, self.written
        if written and written.status.able and not self.able:
            self.raise_alert()  # Others should take over at once.
        is_alerting = clock.local_us() < self._alert_until_us
        is_calm = not is_alerting and clock.local_us() < self._calm_until_us
        every_us = self._timeout_us // 3 if is_calm else min(self._timeout_us // 3, ALERT_EVERY_US)
        if (
            written is None
            or not self._is_younger_than(every_us)
            or (self.able, self._entries.revision) != (written.status.able, self._revision)
            or (is_alerting and not written.status.alert)
        ):
            written = self._beat(is_alerting)
        wait_us = min(written.seen_us + every_us - clock.now_us(), every_us)
        if is_calm:
            wait_us = min(wait_us, self._calm_until_us - clock.local_us())
        wait_us = max(wait_us, 0)
        self._stalls = self._stalls.after_progress(clock.local_us(), wait_us)
        return wait_us / SECOND_US

    def leave(self) -> None:
        """Give up the partitions that are left, store the last counts, and end the heartbeat."""
        database, node_id = self._database, self._state.id
        with database.connect() as connection:
            partitions.release(connection, database, node_id)
            nodes.leave(connection, database, node_id, database.clock.now_us())
            self._store_sample(connection)
            if database.position == 0:
                self._meter.sample(max(database.clock.now_us(), self._sampled_us + 1))
                self._store_sample(connection)

    def _is_younger_than(self, age_us: int) -> bool:
        written = self.written
        return written is not None and 0 <= self._database.clock.now_us() - written.seen_us < age_us

    def _beat(self, is_alerting: bool) -> StoredNode:
        database, before, revision = self._database, self.written, self._entries.revision
        if before is None:
            database.transact(self._claim_namespace)
        now_us = database.now_us()
        node = StoredNode(
            self._state.id,
            started_us=before.started_us if before else now_us,
            defined_us=before.defined_us if before and revision == self._revision else now_us,
            seen_us=now_us,
            expires_us=now_us + self._timeout_us,
            partitions=0,
            status=replace(self._state.status, able=self.able, alert=is_alerting),
        )
        with database.connect() as connection:
            nodes.heartbeat(connection, database, node)
            self._store_sample(connection)
        if not self.is_recent:
            self._unbroken_since_us = database.clock.now_us()
        self.written, self._revision = node, revision
        if before is None or before.defined_us != node.defined_us:
            self._on_defined()
        return node

    def _store_sample(self, connection: Connection) -> None:
        sample = self._meter.latest
        is_new = sample.at_us != self._sampled_us and (sample.sent or sample.missed)
        if is_new and self._database.position == 0:
            nodes.add_sample(connection, self._database, self._state.id, sample)
            self._sampled_us = sample.at_us

    def _claim_namespace(self, connection: Connection) -> None:
        nodes.lock_namespace(connection, self._database)
        if nodes.check_app(connection, self._database, self._app_name) is None:
            nodes.update_namespace(connection, self._database, app=self._app_name)
