"""Tells one database that this node is alive, and how it fares."""

from collections.abc import Callable
from dataclasses import replace

from sqlalchemy import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.cluster.rules.nodes import StoredNode, authority_of
from celery_wheel.cluster.sql import nodes
from celery_wheel.db.database import Database
from celery_wheel.node.beat.entries import Entries
from celery_wheel.node.firing.meter import Meter
from celery_wheel.node.membership.presence import Presence


class Heartbeat(Service):
    """`app_name` is None for an app that has no name, or a database that no other app can reach."""

    def __init__(
        self,
        database: Database,
        presence: Presence,
        entries: Entries,
        meter: Meter,
        timeout_s: float,
        app_name: str | None,
        on_defined: Callable[[], object],
    ) -> None:
        super().__init__()
        # Whether the node can fire this database's partitions. The vitals set it.
        self.able = False
        self.written: StoredNode | None = None
        self._database, self._presence, self._entries, self._meter = database, presence, entries, meter
        self._timeout_s, self._app_name, self._on_defined = timeout_s, app_name, on_defined
        self._revision = entries.revision
        self._sampled_us = 0
        self._unbroken_since_us = 0

    @property
    def authority(self) -> str | None:
        """The name of this node's entries from code, once the database knows it."""
        written = self.written
        return authority_of(written.id, written.defined_us) if written else None

    @property
    def is_steady(self) -> bool:
        """False after an outage or a step of the clock, when a node that seems dead may be about to report."""
        now_us = self._database.clock.now_us()
        return self._is_recent(now_us) and now_us - self._unbroken_since_us > self._timeout_s * SECOND_US / 2

    @property
    def is_recent(self) -> bool:
        return self._is_recent(self._database.clock.now_us())

    def _is_recent(self, now_us: int) -> bool:
        return (
            self.written is not None and 0 <= now_us - self.written.seen_us < self._timeout_s * SECOND_US / 2
        )

    def step(self) -> float:
        database, before, revision = self._database, self.written, self._entries.revision
        if before is None:
            database.transact(self._claim_namespace)
        now_us = database.now_us()
        node = StoredNode(
            self._presence.id,
            started_us=before.started_us if before else now_us,
            defined_us=before.defined_us if before and revision == self._revision else now_us,
            seen_us=now_us,
            expires_us=now_us + round(self._timeout_s * SECOND_US),
            partitions=0,
            status=replace(self._presence.status, able=self.able),
        )
        database.execute(lambda connection: self._write(connection, node))
        if not self._is_recent(written_us := database.clock.now_us()):
            self._unbroken_since_us = written_us
        self.written, self._revision = node, revision
        if before is None or before.defined_us != node.defined_us:
            self._on_defined()
        return self._timeout_s / 3

    def _write(self, connection: Connection, node: StoredNode) -> None:
        nodes.heartbeat(connection, self._database, node)
        sample = self._meter.latest
        if (
            self._database.position == 0
            and sample.at_us != self._sampled_us
            and (sample.sent or sample.missed)
        ):
            nodes.add_sample(connection, self._database, node.id, sample)
            self._sampled_us = sample.at_us

    def _claim_namespace(self, connection: Connection) -> None:
        nodes.lock_namespace(connection, self._database)
        if nodes.check_app(connection, self._database, self._app_name) is None:
            nodes.update_namespace(connection, self._database, app=self._app_name)
