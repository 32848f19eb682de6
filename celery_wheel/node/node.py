"""One beat process: its services, and how they start and stop."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_client import REGISTRY

from celery_wheel.base.errors import ConfigError, StoreError
from celery_wheel.base.process.runtime import REAL_RUNTIME, Runtime
from celery_wheel.base.process.service import Service
from celery_wheel.base.process.usage import ResourceMonitor
from celery_wheel.base.resources import Resources
from celery_wheel.broker.publisher import Publisher
from celery_wheel.cluster.rules.nodes import StoredNode
from celery_wheel.cluster.rules.takeover import FailureDetector
from celery_wheel.cluster.sql.sessions import mark_sessions
from celery_wheel.cluster.zookeeper import Cluster
from celery_wheel.context import Context
from celery_wheel.db.store import Store
from celery_wheel.monitor.metrics import Metrics
from celery_wheel.node.beat.entries import Entries
from celery_wheel.node.beat.entry_sync import LastRuns
from celery_wheel.node.database_services import DatabaseServices
from celery_wheel.node.firing.builder import MessageBuilder
from celery_wheel.node.firing.dispatcher import Dispatcher
from celery_wheel.node.firing.meter import Meter
from celery_wheel.node.membership.health_monitor import HealthMonitor
from celery_wheel.node.membership.health_server import HealthServer
from celery_wheel.node.membership.state import NodeState, new_node_id
from celery_wheel.settings import Settings

_HANDOVER_S = 3.0
_DRAIN_S = 5.0
_JOIN_S = 2.0


@dataclass(frozen=True)
class Environment:
    """What a node takes from its process and its host. The simulation supplies its own."""

    node_id: str = field(default_factory=new_node_id)
    runtime: Runtime = REAL_RUNTIME
    measure: Callable[[], Resources] = field(default_factory=lambda: ResourceMonitor().sample)
    cluster: Callable[..., Cluster] = Cluster
    failure_detector: Callable[[], FailureDetector] = FailureDetector


class Node:
    """The services of one beat process.

    Nothing is opened before `start`. A test's timeline instead works some of the services by hand.
    """

    def __init__(
        self,
        scheduler: Any,
        settings: Settings,
        entries: Entries,
        store: Store,
        publisher: Publisher,
        last_runs: LastRuns = dict,
        environment: Environment | None = None,
    ) -> None:
        self.environment = environment or Environment()
        self.scheduler, self.settings, self.entries, self.last_runs = scheduler, settings, entries, last_runs
        self.store, self.clock, self.publisher = store, store.clock, publisher
        self.state = NodeState(self.environment.node_id, uses_zookeeper=settings.zookeeper is not None)
        self.meter = Meter()
        context = Context.of(scheduler.app).with_store(store)
        builder = MessageBuilder(scheduler, entries, publisher, context, tracked=bool(settings.url))
        self.dispatcher = Dispatcher(publisher, builder, self.clock)
        self.per_database = [DatabaseServices(self, database) for database in store.databases]
        self.health_monitor = HealthMonitor(self)
        self.sending: list[Service] = [self.dispatcher.early, self.dispatcher.late, self.dispatcher]
        of_databases = [service for for_database in self.per_database for service in for_database.services]
        self.services = [*of_databases, *self.sending, self.health_monitor]
        self._revision = entries.revision
        self._server: HealthServer | None = None
        self._metrics = Metrics(context, self._describe)

    def start(self) -> None:
        if self.settings.node_address:
            try:
                self._server = HealthServer(self.settings.node_address, self.health_monitor.health)
            except ConfigError as error:
                self.health_monitor.refusal = str(error)
                return
            REGISTRY.register(self._metrics)
        for database in self.store.databases:
            mark_sessions(database, self.state.id)
        for service in self.services:
            service.is_supervised = True
            service.start(self.environment.runtime)

    def tick(self) -> None:
        """Take beat's turn. It lasts while the node is blocked, so that beat stops answering `inspect ping`."""
        self.health_monitor.note_tick()
        while self.health_monitor.blockage():
            self.environment.runtime.sleep(0.1)
            self.health_monitor.note_tick()
        self.notice_entries()

    def notice_entries(self) -> None:
        """Pick up changes to the entries, which make this node the one that defined its entries last."""
        self.entries.refresh()
        if self._revision != self.entries.revision:
            self._revision = self.entries.revision
            for for_database in self.per_database:
                for_database.heartbeat.wake()
                for_database.custom_schedules.wake()

    def stop(self) -> None:
        """Go on firing until others have taken over, send what is committed, and leave."""
        if self.state.stopping:
            return
        self.state.stopping = True
        self.health_monitor.wake()
        self._wait_until(self._is_relieved, _HANDOVER_S)
        self._stop_services(
            [service for for_database in self.per_database for service in for_database.producing]
        )
        self._wait_until(self._is_drained, _DRAIN_S)
        self._stop_services(self.services)
        if self.state.cluster:
            self.state.cluster.stop()
        for for_database in self.per_database:
            if (
                for_database.heartbeat.written
                and not for_database.heartbeat.failure
                and not for_database.heartbeat.busy_s
            ):
                with suppress(StoreError):
                    for_database.heartbeat.leave()
        if not self.dispatcher.busy_s:
            self.publisher.close()
        self.store.close()
        if self._server:
            self._server.stop()
            REGISTRY.unregister(self._metrics)

    def _describe(self) -> StoredNode:
        held = sum(len(for_database.ownership.held.epochs) for for_database in self.per_database)
        return StoredNode(
            self.state.id, 0, 0, 0, 0, held, replace(self.state.status, totals=self.meter.totals)
        )

    def _is_drained(self) -> bool:
        recorders = (for_database.recorder for for_database in self.per_database)
        return not self.dispatcher.reaches_broker or all(one.is_empty or one.failure for one in recorders)

    def _is_relieved(self) -> bool:
        """Whether others have taken this node's partitions, or there is nobody who could."""
        for for_database in self.per_database:
            for_database.ownership.wake()
        busy = [
            for_database
            for for_database in self.per_database
            if for_database.ownership.held.epochs and not for_database.ownership.failure
        ]
        view = self.state.view
        if view.connected:
            return not busy or not view.able - {self.state.id}
        return not any(for_database.ownership.others for for_database in busy)

    def _stop_services(self, services: list[Service]) -> None:
        runtime = self.environment.runtime
        until_s = runtime.monotonic() + _JOIN_S
        for service in services:
            service.stop(0)
        for service in services:
            service.stop(max(until_s - runtime.monotonic(), 0))

    def _wait_until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        runtime = self.environment.runtime
        until_s = runtime.monotonic() + timeout_s
        while not condition() and runtime.monotonic() < until_s:
            runtime.sleep(0.02)
