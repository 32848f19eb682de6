"""Judges whether the node can do its work, and tells ZooKeeper and its databases."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from celery_wheel.base.errors import ConfigError, StoreError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.cluster.rules.capacity import NodeReport
from celery_wheel.cluster.rules.nodes import Health
from celery_wheel.cluster.sql import partitions
from celery_wheel.node.database_services import DatabaseServices

if TYPE_CHECKING:
    from celery_wheel.node.node import Node

SAMPLE_EVERY_US = 10 * SECOND_US
# Longer than a connection's timeouts in a row, so only a thread that is truly blocked takes this long.
STUCK_AFTER_S = 120.0
# A failure that passes sooner is not worth moving partitions for.
_TOLERATED_S = 1.0
_MEASURE_EVERY_US = 2 * SECOND_US


class HealthMonitor(Service):
    """Decides twice a second for which databases the node is able, and keeps its status up to date."""

    def __init__(self, node: "Node") -> None:
        super().__init__()
        # Why this node must not run at all.
        self.refusal: str | None = None
        self._node = node
        # Celery has this setting from 5.7 on.
        self._stuck_after_s = node.scheduler.app.conf.get("beat_remote_control_max_tick_age") or STUCK_AFTER_S
        self._ticked_us: int | None = None
        self._measured_us: int | None = None
        self._sampled_us = node.clock.local_us()

    def note_tick(self) -> None:
        """Note that beat's own loop has come round."""
        self._ticked_us = self._node.clock.local_us()

    def blockage(self) -> str | None:
        """Say which thread has been blocked for so long that only a restart will help, if any has."""
        ages_s = [(service.busy_s, service.name) for service in self._node.services]
        if self._ticked_us is not None:
            ages_s.append(((self._node.clock.local_us() - self._ticked_us) / SECOND_US, "loop of beat"))
        age_s, name = max(ages_s)
        return f"The {name} has been blocked for {age_s:.0f} s." if age_s > self._stuck_after_s else None

    def health(self) -> Health:
        """Answer the probes from memory. Any thread may call this."""
        node, view, dead = self._node, self._node.state.view, self.blockage()
        problems = [self.refusal, dead, self._own_problem(), *map(self._problem_of, node.per_database)]
        # A broker with an alarm blocks every node alike, and a new owner would only repeat messages.
        problems.append(node.dispatcher.blocked_reason)
        if node.state.uses_zookeeper and not view.connected:
            problems.append(view.error or "It has not joined the cluster in ZooKeeper.")
        return Health(dead, next(filter(None, problems), None))

    def step(self) -> float:
        node, state = self._node, self._node.state
        failures = (service.failure for service in node.services)
        fatal = next((str(failure) for failure in failures if isinstance(failure, ConfigError)), None)
        self.refusal = self.refusal or fatal or state.view.refusal
        health = self.health()
        is_fit = not (self.refusal or health.dead or self._own_problem())
        changed = [
            for_database
            for for_database in node.per_database
            if for_database.heartbeat.able != (is_fit and not self._problem_of(for_database))
        ]
        for for_database in changed:
            for_database.heartbeat.able = not for_database.heartbeat.able
        self._measure()
        view = state.view
        state.status = replace(
            state.status,
            able=any(for_database.heartbeat.able for for_database in node.per_database),
            leader=view.connected and view.leader == state.id,
            zookeeper=view.connected if state.uses_zookeeper else None,
            problem=health.unready,
        )
        for for_database in changed:
            for_database.heartbeat.wake()
            for_database.ownership.wake()
        if state.uses_zookeeper:
            self._tell_cluster()
        is_starting = (
            not any(for_database.entry_sync.has_registered for for_database in node.per_database)
            or not node.dispatcher.has_begun
        )
        return 0.02 if is_starting and not any(service.failure for service in node.services) else 0.5

    def _own_problem(self) -> str | None:
        node = self._node
        if node.state.stopping:
            return "It is stopping."
        return self._trouble(node.sending) or (
            None if node.dispatcher.has_begun else "It has not reached the broker yet."
        )

    def _problem_of(self, for_database: DatabaseServices) -> str | None:
        starting = (
            for_database.entry_sync.error or for_database.heartbeat.error or "It is storing its entries."
        )
        return (
            self._trouble([*for_database.essential, for_database.recorder])
            if for_database.entry_sync.has_registered
            else starting
        )

    def _trouble(self, services: Sequence[Service]) -> str | None:
        """Describe the first of these services that keeps failing, or waits too long for a server."""
        for service in services:
            if service.failing_s > _TOLERATED_S:
                return service.error
            if service.busy_s > self._node.settings.session_timeout:
                return f"The {service.name} has had no answer for {service.busy_s:.0f} s."
        return None

    def _measure(self) -> None:
        node, local_us, now_us = self._node, self._node.clock.local_us(), self._node.clock.now_us()
        # Measuring would be much of what an idle node costs.
        status = node.state.status
        is_idle = status.totals == node.meter.totals and NodeReport(resources=status.resources).strain <= 1
        every_us = SAMPLE_EVERY_US if is_idle else _MEASURE_EVERY_US
        if self._measured_us is not None and local_us - self._measured_us < every_us:
            return
        self._measured_us = local_us
        if (elapsed_us := local_us - self._sampled_us) >= SAMPLE_EVERY_US:
            self._sampled_us, sample = local_us, node.meter.sample(now_us)
            rate, lateness_s = sample.sent * SECOND_US / elapsed_us, sample.p99_lateness_us / SECOND_US
            status = replace(status, firings_per_s=rate, p99_lateness_s=lateness_s)
        node.state.status = replace(
            status,
            weight=node.settings.weight,
            resources=node.environment.measure(),
            loads=node.meter.loads(now_us),
            totals=node.meter.totals,
        )

    def _tell_cluster(self) -> None:
        node, state, status = self._node, self._node.state, self._node.state.status
        if state.cluster is None:
            # Nodes prove to each other that they share a store, so its id must be known first.
            if state.stopping or not any(
                for_database.heartbeat.written for for_database in node.per_database
            ):
                return
            state.cluster = node.environment.cluster(
                node.settings, state.id, node.store.id, self._on_change, owners=self._owners
            )
            state.cluster.start()
        state.cluster.report(
            NodeReport(
                weight=status.weight,
                resources=status.resources,
                rate=status.firings_per_s,
                lateness_s=status.p99_lateness_s,
                loads=status.loads,
                able=status.able,
            )
        )

    def _on_change(self) -> None:
        for for_database in self._node.per_database:
            for_database.ownership.wake()

    def _owners(self) -> dict[int, str]:
        """Read the owners from SQL, for a leader that finds no assignment in ZooKeeper."""
        owners: dict[int, str] = {}
        # Waiting for one database that is silent would hold up the partitions of all.
        reachable = [
            for_database for for_database in self._node.per_database if for_database.heartbeat.is_recent
        ]
        for database in (for_database.database for for_database in reachable):
            with suppress(StoreError), database.connect() as connection:
                owners |= {p: owner.node_id for p, owner in partitions.owners(connection, database).items()}
        return owners
