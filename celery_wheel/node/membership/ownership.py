"""Takes the partitions that are this node's to fire.

A handover has no gap: the new owner simply takes a partition, and the old one fires until the fence stops it.
"""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection

from celery_wheel.base.process.service import Service
from celery_wheel.cluster.rules.nodes import StoredNode
from celery_wheel.cluster.sql import nodes, partitions
from celery_wheel.cluster.sql.nodes import Census
from celery_wheel.db.database import Database
from celery_wheel.node.membership.heartbeat import Heartbeat
from celery_wheel.node.membership.presence import Presence

logger = logging.getLogger(__name__)

CENSUS_EVERY_S = 4.0
# A standby, which has nothing else to ask, and a node that is being relieved.
_WATCH_EVERY_S = 0.2


class Held(NamedTuple):
    epochs: Mapping[int, int] = {}
    # None if they are all of the database's partitions.
    only: frozenset[int] | None = frozenset()


class Ownership(Service):
    def __init__(
        self,
        database: Database,
        every_partition: range,
        presence: Presence,
        heartbeat: Heartbeat,
        on_change: Callable[[], object],
    ) -> None:
        super().__init__()
        self.held = Held()
        self.census = Census([], None)
        self._database, self._all = database, frozenset(every_partition)
        self._one_of_several = every_partition.step > 1
        self._presence, self._heartbeat, self._on_change = presence, heartbeat, on_change
        self._lock = threading.Lock()

    @property
    def others(self) -> list[StoredNode]:
        """The nodes that could take over."""
        return [node for node in self.census.live if self._presence.can_rely_on(node)]

    @property
    def is_caretaker(self) -> bool:
        """Work that one node does for a whole database falls to the owner of its first partition."""
        return self._database.position in self.held.epochs

    def note_probe(self, is_overdue: bool) -> None:
        """Learn from the committer's probe whether any work is overdue."""
        if is_overdue:
            self.wake()

    def lose(self, fenced: Mapping[int, int]) -> None:
        with self._lock:
            self._hold({p: epoch for p, epoch in self.held.epochs.items() if fenced.get(p) != epoch})
        self.wake()

    def step(self) -> float | None:
        if self._heartbeat.written is None:
            return None
        self._database.execute(self._count)
        if self._heartbeat.able and self._wanted() - self.held.epochs.keys():
            taken = self._database.transact(self._take)
            with self._lock:
                self._hold({**self.held.epochs, **taken})
        held = self.held.epochs.keys()
        settled = held <= self._wanted() or not self._presence.view.connected
        standing_by = not held and not self._presence.uses_zookeeper
        return CENSUS_EVERY_S if settled and not standing_by else _WATCH_EVERY_S

    def _count(self, connection: Connection) -> None:
        database, node_id, before = self._database, self._presence.id, self.census
        self.census = nodes.census(connection, database, database.clock.now_us())
        if sum(node.partitions for node in self.census.live if node.id == node_id) != len(self.held.epochs):
            owners = partitions.owners(connection, database)
            with self._lock:
                self._hold({p: epoch for p, (owner, epoch) in owners.items() if owner == node_id})
        if _authorities(self.census) != _authorities(before):
            self._on_change()

    def _wanted(self) -> frozenset[int]:
        if not self._presence.uses_zookeeper:
            return frozenset() if any(node.partitions for node in self.others) else self._all
        view = self._presence.view
        if not view.connected:
            return frozenset()
        wanted = view.assigned
        if self._one_of_several:
            # ZooKeeper does not know that a node is cut off from just this database, so one other stands in.
            present = {node.id for node in self.others} | {self._presence.id}
            if self._presence.id == min(present):
                wanted = wanted.union(
                    *(held for node, held in view.assignment.items() if node not in present)
                )
        return wanted & self._all

    def _take(self, connection: Connection) -> dict[int, int]:
        database = self._database
        partitions.evict_frozen(connection, database)
        if not self._presence.uses_zookeeper:
            # Of two standbys, the second to get these locks finds that the first has taken over.
            partitions.lock(connection, database, self._all)
            self.census = nodes.census(connection, database, database.clock.now_us())
        missing: Collection[int] = self._wanted() - self.held.epochs.keys()
        return partitions.take(connection, database, missing, self._presence.id) if missing else {}

    def _hold(self, epochs: dict[int, int]) -> None:
        if epochs != self.held.epochs:
            self.held = Held(epochs, None if epochs.keys() == self._all else frozenset(epochs))
            logger.info(
                "This node owns %d of the %d partitions in %s.",
                len(epochs),
                len(self._all),
                self._database.label,
            )
            self._on_change()


def _authorities(census: Census) -> tuple[object, ...]:
    return census.authority, [(node.id, node.defined_us) for node in census.live]
