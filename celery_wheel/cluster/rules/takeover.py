"""When a node takes partitions from another through SQL, without waiting for a session to expire.

A node that sees overdue work raises an alert, and during an alert every node writes its heartbeat several times
a second. One that does not is taken to have failed. The fence makes a wrong suspicion harmless, so all that
these rules have to prevent is that partitions swing back and forth between nodes that are merely slow.

Times named `local_us` are by the node's monotonic clock.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from celery_wheel.base.backoff import backoff_s
from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.rules.nodes import StoredNode

# During an alert, nodes write their heartbeats and read each other's this often.
ALERT_EVERY_US = 200_000
# An alert is over this long after the last heartbeat that carries it.
ALERT_LASTS_US = 500_000
# A node has failed when it has written no heartbeat during this much of an alert.
SILENCE_US = 800_000
# A node has stalled when its heartbeat's thread gets nothing done for this long. Less cannot look like silence.
STALL_US = 700_000

_STALLS_COUNT_FOR_US = 60 * SECOND_US
_ONE_DELAY_COUNTS_FOR_US, _DELAYS_COUNT_FOR_US = 3 * SECOND_US, 10 * SECOND_US
# A healthy node's heartbeat can take this long, to a database that is far away.
_USUAL_DELAY_US = 50_000
# On a machine that is short of CPU, a heartbeat that must first open a connection takes as long as many delays.
_SILENCE_PER_DELAY = 10
# A node finds out within this time after a stall that it has lost partitions through it.
_LOSS_SHOWS_WITHIN_US = 5 * SECOND_US
_LOSSES_COUNT_FOR_US = 600 * SECOND_US
# Long enough for news of an assignment to reach a node that is short of CPU.
_DISPUTE_LASTS_US = 2 * SECOND_US
_FIRST_PROBATION_S, _LONGEST_PROBATION_S = 10, 80


class Stall(NamedTuple):
    """A stretch of time in which this node fell behind."""

    ended_us: int
    length_us: int


@dataclass(frozen=True)
class Stalls:
    """The recent times at which this node could not write heartbeats: it was frozen, starved or cut off.

    `delays` are the times at which it was further behind its plan than is usual, even by too little to have stalled.
    """

    progress_us: int | None = None
    recent: tuple[Stall, ...] = ()
    planned_us: int | None = None
    delays: tuple[Stall, ...] = ()

    def after_progress(self, local_us: int, wait_us: int = 0) -> "Stalls":
        """Return the record as it is if the node gets something done now, and plans to go on after a wait.

        That ends any stall or delay under way.
        """
        recent = tuple(one for one in self.recent if local_us - one.ended_us < _STALLS_COUNT_FOR_US)
        if self.progress_us is not None and local_us - self.progress_us > STALL_US:
            recent += (Stall(local_us, local_us - self.progress_us),)
        delays = tuple(one for one in self.delays if local_us - one.ended_us < _DELAYS_COUNT_FOR_US)
        if self.planned_us is not None and local_us - self.planned_us > _USUAL_DELAY_US:
            delays += (Stall(local_us, local_us - self.planned_us),)
        return Stalls(local_us, recent, local_us + wait_us, delays)

    @property
    def last_ended_us(self) -> int | None:
        return self.recent[-1].ended_us if self.recent else None

    @property
    def patience_us(self) -> int:
        """How long this node lets another be silent.

        A node that keeps stalling would do no better than the other, and may share the cause with it. One
        stall alone says nothing of the next, so the longest is left out. Delays show much sooner than two stalls
        that the machine or the database has become slow. They are added up, because on a slow machine it is
        chance how long any one of them is.
        """
        since_us = (self.progress_us or 0) - _ONE_DELAY_COUNTS_FOR_US
        delayed_us = max((one.length_us for one in self.delays if one.ended_us > since_us), default=0)
        delayed_us += sum(length_us - _USUAL_DELAY_US for length_us in _all_but_longest(self.delays))
        stall_us = max(_all_but_longest(self.recent), default=0)
        return max(SILENCE_US, 2 * stall_us, _SILENCE_PER_DELAY * delayed_us)


def _all_but_longest(stalls: Iterable[Stall]) -> list[int]:
    return sorted(one.length_us for one in stalls)[:-1]


class FailureDetector:
    """Follows the heartbeats of other nodes from one census to the next, and finds those that have stopped."""

    def __init__(self, least_silence_us: int = SILENCE_US) -> None:
        self._least_silence_us = least_silence_us
        # The last heartbeat of each node that has failed. It is trusted again as soon as it writes another.
        self.failed: dict[str, int] = {}
        # When each heartbeat, as a node's id and time, was first read during this alert.
        self._first_read_us: dict[tuple[str, int], int] = {}

    def observe(
        self, others: Iterable[StoredNode], is_overdue: bool, stalls: Stalls, asked_us: int, answered_us: int
    ) -> None:
        """Learn from a census that was asked for and answered at these local times."""
        failed, first_read_us = {}, {}
        patience_us = max(self._least_silence_us, stalls.patience_us)
        for node in others:
            heartbeat = (node.id, node.seen_us)
            if self.failed.get(node.id) == node.seen_us:
                failed[node.id] = node.seen_us
            elif is_overdue:
                first_read_us[heartbeat] = self._first_read_us.get(heartbeat, answered_us)
                # What stalled this node, such as the database, may have stalled the other too.
                since_us = max(first_read_us[heartbeat], stalls.last_ended_us or 0)
                if asked_us - since_us >= patience_us + _slowest_answer_us(node):
                    failed[node.id] = node.seen_us
        self.failed, self._first_read_us = failed, first_read_us


def _slowest_answer_us(node: StoredNode) -> int:
    """Return how long a node may take to answer an alert. One that ignores them still beats thrice in a timeout."""
    return 0 if node.status.answers_alerts else (node.expires_us - node.seen_us) // 3


class Probation:
    """Keeps a node that lost partitions through a stall from taking any back until it has run smoothly.

    The time without a stall that it needs doubles with each such loss.
    """

    def __init__(self) -> None:
        self._losing_stalls_us: set[int] = set()
        self._smooth_for_us = 0
        self._stalled_us = 0
        self._disputed_until_us = 0

    def note_dispute(self, local_us: int) -> None:
        """Note a loss of partitions that still seem assigned to this node. The taker may know better."""
        self._disputed_until_us = local_us + _DISPUTE_LASTS_US

    def note_loss(self, stalls: Stalls, local_us: int) -> None:
        ended_us = stalls.last_ended_us
        if ended_us is not None and local_us - ended_us < _LOSS_SHOWS_WITHIN_US:
            earlier = {at_us for at_us in self._losing_stalls_us if local_us - at_us < _LOSSES_COUNT_FOR_US}
            self._losing_stalls_us = earlier | {ended_us}
            smooth_for_s = backoff_s(len(earlier - {ended_us}), _FIRST_PROBATION_S, _LONGEST_PROBATION_S)
            self._smooth_for_us = round(smooth_for_s * SECOND_US)

    def is_on(self, stalls: Stalls, local_us: int) -> bool:
        """Whether the probation still lasts. Once it is over, only another loss begins it again."""
        self._stalled_us = stalls.last_ended_us or self._stalled_us
        if local_us - self._stalled_us >= self._smooth_for_us:
            self._smooth_for_us = 0
        return self._smooth_for_us > 0 or local_us < self._disputed_until_us


@dataclass(frozen=True)
class Situation:
    """What a node knows when it decides which partitions to take."""

    node_id: str
    owners: Mapping[int, str]
    # The other nodes that are firing, as far as this one can tell.
    working: Set[str]
    # ZooKeeper's assignment. It is empty without ZooKeeper, and while that is out of reach.
    assignees: Mapping[int, str]
    is_overdue: bool = False
    is_on_probation: bool = False
    # False while the node may yet learn from ZooKeeper that it has the wrong database.
    may_stand_in: bool = True

    def wants(self, partition: int) -> bool:
        owner, assignee = self.owners.get(partition), self.assignees.get(partition)
        if owner == self.node_id:
            return False
        if owner in self.working:
            return assignee == self.node_id and not self.is_on_probation
        # Nobody fires it. It is left to a working assignee only for as long as nothing is late.
        return assignee == self.node_id or (
            self.may_stand_in and (self.is_overdue or assignee not in self.working)
        )
