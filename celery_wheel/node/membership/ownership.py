"""Takes the partitions that ZooKeeper assigns to this node, and those that no working node owns.

A handover has no gap: the new owner simply takes a partition, and the old one fires until the fence stops it.
"""

import logging
import math
import threading
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from sqlalchemy import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.cluster.rules.nodes import StoredNode
from celery_wheel.cluster.rules.takeover import (
    ALERT_EVERY_US,
    ALERT_LASTS_US,
    SILENCE_US,
    FailureDetector,
    Probation,
    Situation,
)
from celery_wheel.cluster.sql import nodes, overdue, partitions, sessions
from celery_wheel.cluster.sql.nodes import Census
from celery_wheel.cluster.sql.partitions import Owner
from celery_wheel.db.database import Database
from celery_wheel.node.membership.heartbeat import Heartbeat
from celery_wheel.node.membership.state import NodeState
from celery_wheel.runs.rules.states import GRACE_US

logger = logging.getLogger(__name__)

_CENSUS_EVERY_US = 4 * SECOND_US
# When no probe has come for this long, as on a standby, the census looks for overdue work in its place.
_PROBE_MISSED_US = 300_000


class Held(NamedTuple):
    """The partitions that a node owns in one database, and the epoch at which it took each."""

    epochs: Mapping[int, int] = {}
    # None if they are all of the database's partitions.
    only: frozenset[int] | None = frozenset()


class Ownership(Service):
    """Keeps `held` and `census` up to date for one database, by the rules in `cluster.rules.takeover`."""

    def __init__(
        self,
        database: Database,
        every_partition: range,
        state: NodeState,
        heartbeat: Heartbeat,
        detector: FailureDetector,
        on_change: Callable[[], object],
    ) -> None:
        super().__init__("ownership watcher")
        self.held = Held()
        self.census = Census([], None)
        self._database, self._all = database, frozenset(every_partition)
        self._state, self._heartbeat, self._on_change = state, heartbeat, on_change
        self._lock = threading.Lock()
        self._detector, self._probation = detector, Probation()
        # The failed nodes whose sessions and committed runs this one has dealt with.
        self._cleaned_up_after: Set[str] = frozenset()
        self._is_asked, self._is_alerted = True, False
        self._census_us = self._probed_us = 0
        self._began_us: int | None = None
        # Since when every census has shown something amiss. What a node finds at its start has long been so.
        self._amiss_since_us: float | None = -math.inf

    @property
    def others(self) -> list[StoredNode]:
        """The other nodes that can fire, as far as this one knows."""
        failed = self._failed()
        return [node for node in self._other_live() if node.status.able and node.id not in failed]

    @property
    def is_caretaker(self) -> bool:
        """Whether this node does the work that one does for a whole database, as its first partition's owner."""
        return self._database.position in self.held.epochs

    def note_probe(self, is_overdue: bool) -> None:
        """Learn from the committer's probe whether there is cause for an alert, which saves a statement."""
        self._heartbeat.note_alert(is_overdue)
        if not is_overdue:
            self._probed_us = self._database.clock.local_us()
        elif not self._is_alerted:
            self._is_alerted = True
            self.wake()

    def lose(self, fenced: Mapping[int, int]) -> None:
        """Let go of partitions that the fence has shown to be another's since these epochs."""
        with self._lock:
            self._hold({p: epoch for p, epoch in self.held.epochs.items() if fenced.get(p) != epoch})
        self.wake()

    def wake(self) -> None:
        self._is_asked = True
        super().wake()

    def step(self) -> float | None:
        if self._heartbeat.written is None:
            return None
        clock = self._database.clock
        if self._is_asked or self.failure or clock.local_us() >= self._next_census_us():
            self._is_asked = False
            self._database.execute(self._read_census)
            is_out_of_place = self._may_be_out_of_place()
            if not is_out_of_place and not self.census.has_overdue_work:
                self._amiss_since_us = None
            elif self._amiss_since_us is None or self.failure:
                self._amiss_since_us = self._census_us
            if is_out_of_place:
                self._reconcile()
        return max(self._next_census_us() - clock.local_us(), 0) / SECOND_US

    def _next_census_us(self) -> int:
        if self._is_alerted or self._amiss_since_us is not None:
            return self._census_us + ALERT_EVERY_US
        unwatched_us = max(self._census_us, self._probed_us) + _PROBE_MISSED_US
        return min(self._census_us + _CENSUS_EVERY_US, unwatched_us)

    def _read_census(self, connection: Connection) -> None:
        clock, before, heartbeat = self._database.clock, self.census, self._heartbeat
        asked_us, now_us = clock.local_us(), clock.now_us()
        self.census = census = nodes.census(connection, self._database, now_us)
        self._census_us, others = clock.local_us(), self._other_live()
        if self._began_us is None:
            self._began_us = asked_us
        self._detector.observe(others, census.has_overdue_work, heartbeat.stalls, asked_us, self._census_us)
        self._is_alerted = census.has_overdue_work or any(
            node.status.alert and abs(now_us - node.seen_us) < ALERT_LASTS_US for node in others
        )
        heartbeat.note_alert(self._is_alerted)
        if census.has_overdue_work and others:
            heartbeat.raise_alert()
        if _authorities(census) != _authorities(before):
            self._on_change()

    def _may_be_out_of_place(self) -> bool:
        """Whether the census leaves any doubt that each partition is where it should be."""
        held, view = self.held.epochs.keys(), self._state.view
        stored = sum(node.partitions for node in self.census.live if node.id == self._state.id)
        is_on_probation = self._is_on_probation()
        self._cleaned_up_after &= self._failed()
        return (
            stored != len(held)
            or stored + sum(node.partitions for node in self.others) < len(self._all)
            or self._cleaned_up_after != self._failed()
            or (view.connected and not is_on_probation and not view.assigned & self._all <= held)
        )

    def _reconcile(self) -> None:
        database, node_id = self._database, self._state.id
        with database.connect() as connection:
            owners = partitions.owners(connection, database)
            # Read after the owners, it cannot lack a node that has only just started and taken some.
            self._read_census(connection)
        with self._lock:
            self._hold({p: owner.epoch for p, owner in owners.items() if owner.node_id == node_id})
        situation = self._situation({p: owner.node_id for p, owner in owners.items()})
        if not self._heartbeat.able:
            return
        wanted = {p: owners.get(p) for p in self._all if situation.wants(p)}
        failed = self._failed()
        if newly_failed := sorted(failed - self._cleaned_up_after):
            logger.warning("Node %s has stopped, so this node takes over.", " and ".join(newly_failed))
            with database.connect() as connection:
                for failed_id in newly_failed:
                    sessions.end_sessions(connection, failed_id)
        if wanted or newly_failed:
            # A node that is alive sends what it has committed, even in partitions that it has lost.
            alive = {node.id for node in self.census.live} - failed
            resends = bool(newly_failed) or any(situation.owners.get(p) not in alive for p in wanted)
            taken = database.transact(lambda connection: self._take(connection, wanted, resends))
            self._cleaned_up_after = failed
            with self._lock:
                self._hold({**self.held.epochs, **taken})
            if taken and self._other_live():
                self._heartbeat.raise_alert()  # The former owner may have no work that would meet the fence.

    def _situation(self, owners: Mapping[int, str]) -> Situation:
        state, view, local_us = self._state, self._state.view, self._database.clock.local_us()
        working = {node.id for node in self.others}
        # After an outage or a step of the clock every heartbeat has expired, and is about to be renewed.
        if self._amiss_since_us is None or local_us - self._amiss_since_us < SILENCE_US:
            working |= set(owners.values()) - {node.id for node in self.census.live}
        has_waited = self._began_us is not None and local_us - self._began_us >= SILENCE_US
        has_tried_zookeeper = not state.uses_zookeeper or view.connected or bool(view.error) or has_waited
        assignment = view.assignment if view.connected else {}
        return Situation(
            state.id,
            owners,
            working,
            assignees={partition: node for node, some in assignment.items() for partition in some},
            is_overdue=self.census.has_overdue_work,
            is_on_probation=self._is_on_probation(),
            may_stand_in=has_tried_zookeeper and not view.is_foreign,
        )

    def _take(
        self, connection: Connection, wanted: Mapping[int, Owner | None], resends: bool
    ) -> dict[int, int]:
        """Take those partitions that still have the owners on which the decision rested."""
        database, taken = self._database, {}
        if wanted:
            sessions.end_silent_owners(connection, database)
            partitions.lock(connection, database, wanted)
            # Of two nodes that want the same, the second to get the locks finds that the first has them.
            owners = partitions.owners(connection, database)
            if unchanged := [p for p, owner in wanted.items() if owners.get(p) == owner]:
                taken = partitions.take(connection, database, unchanged, self._state.id)
        if resends and (mine := {*self.held.epochs, *taken}):
            overdue.resend_committed(connection, database, mine, GRACE_US, database.clock.now_us())
        return taken

    def _hold(self, epochs: dict[int, int]) -> None:
        if epochs == self.held.epochs:
            return
        if lost := self.held.epochs.keys() - epochs.keys():
            local_us = self._database.clock.local_us()
            self._probation.note_loss(self._heartbeat.stalls, local_us)
            if lost & self._state.view.assigned:
                self._probation.note_dispute(local_us)
        self.held = Held(epochs, None if epochs.keys() == self._all else frozenset(epochs))
        label = self._database.label
        logger.info("This node owns %d of the %d partitions in %s.", len(epochs), len(self._all), label)
        self._on_change()

    def _is_on_probation(self) -> bool:
        with self._lock:
            return self._probation.is_on(self._heartbeat.stalls, self._database.clock.local_us())

    def _other_live(self) -> list[StoredNode]:
        return [node for node in self.census.live if node.id != self._state.id]

    def _failed(self) -> frozenset[str]:
        """Return the nodes that have stopped, though their heartbeats have yet to expire."""
        exited = (node.id for node in self._other_live() if self._state.has_exited(node))
        return frozenset((*self._detector.failed, *exited))


def _authorities(census: Census) -> tuple[object, ...]:
    return census.authority, [(node.id, node.defined_us) for node in census.live]
