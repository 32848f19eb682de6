"""The leader's duty: read the reports, decide, and publish what has changed."""

import logging
import time
from collections.abc import Callable, Mapping, Set
from queue import SimpleQueue
from typing import Any

from celery_wheel.cluster.rules.assignment import Assignment, assign, by_node
from celery_wheel.cluster.rules.capacity import NodeReport, loads_differ
from celery_wheel.cluster.zookeeper.tree import Member, Tree

logger = logging.getLogger(__name__)

_REVIEW_S = 2.5


class Leader:
    """The assignments that one node makes for as long as it leads.

    It waits `rejoin_s` for absent owners when there is no stored assignment, and when it has `rejoined`: it
    has then just come back from losing its session, so others may be on their way.
    """

    def __init__(
        self,
        tree: Tree,
        wake: Callable[[], None],
        owners: Callable[[], Mapping[int, str]],
        rejoin_s: float,
        rejoined: bool,
        rebalance_after_s: float,
    ) -> None:
        self._tree, self._wake, self._owners, self._rejoin_s = tree, wake, owners, rejoin_s
        self._rebalance_after_s, self._review_s = rebalance_after_s, min(_REVIEW_S, rebalance_after_s)
        self._reports: dict[Member, NodeReport] = {}
        self._changed: SimpleQueue[str | None] = SimpleQueue()
        self._state = Assignment()
        self._published: Assignment | None = None
        self._decided_s = time.monotonic()
        self._patient_until_s = self._decided_s + rejoin_s if rejoined else 0.0
        self.awaited: Set[str] = frozenset()

    def lead(self, members: list[Member], stored: Assignment | None, seen: Set[str]) -> Assignment | None:
        """Return the assignment now in force. `seen` nodes were members during this session."""
        reports = self._read(members)
        if stored is None and not self._state.partitions and not any(r.able for r in reports.values()):
            return None  # An empty assignment would hide from the next decision that SQL knows the owners.
        if stored is None:
            self._state = Assignment(by_node(self._owners()))
            self._patient_until_s = time.monotonic() + self._rejoin_s
        elif stored is not self._published:
            self._state = stored
        now_s = time.monotonic()
        awaited = self._state.partitions.keys() - seen if now_s < self._patient_until_s else frozenset()
        able = frozenset(node for node, report in reports.items() if report.able)
        same_nodes = (frozenset(reports), able, awaited) == (
            self._state.members,
            self._state.able,
            self.awaited,
        )
        if stored and stored is self._published and same_nodes and now_s - self._decided_s < self._review_s:
            return stored

        # Time in which this node was frozen or cut off says nothing of how long a strain has lasted.
        elapsed_s = min(now_s - self._decided_s, 2 * self._review_s)
        state = assign(self._state, reports, elapsed_s, awaited, self._rebalance_after_s)
        if stored is None or _worth_publishing(stored, state):
            self._published = None  # If the write fails, start again from what is stored.
            if not self._tree.write_assignment(members[0], state):
                self._wake()
                return stored
            if stored is None or state.partitions != stored.partitions:
                counts = ", ".join(f"{node} {len(held)}" for node, held in state.partitions.items())
                logger.info("Partitions assigned: %s.", counts)
            stored = state
        self._state, self._published, self._decided_s, self.awaited = state, stored, now_s, awaited
        return stored

    def _read(self, members: list[Member]) -> dict[str, NodeReport]:
        changed = {self._changed.get() for _ in range(self._changed.qsize())}
        # A change without a name means that the connection broke, and took the watches with it.
        fresh = [] if None in changed else [m for m in members if m.name not in changed]
        self._reports = {member: self._reports[member] for member in fresh if member in self._reports}
        self._reports |= self._tree.reports((m for m in members if m not in self._reports), self._watch)
        return {member.node_id: self._reports[member] for member in members if member in self._reports}

    def _watch(self, event: Any) -> None:
        self._changed.put(event.path and event.path.rpartition("/")[2])
        self._wake()


def _worth_publishing(old: Assignment, new: Assignment) -> bool:
    """Whether the change is worth a write, which every node reads. Loads matter only to the next leader."""

    def essence(state: Assignment) -> object:
        allowances = {node: history.allowance for node, history in state.standings.items()}
        return state.partitions, state.members, state.able, allowances

    return essence(old) != essence(new) or loads_differ(old.loads, new.loads)
