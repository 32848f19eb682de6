"""Looks ahead for bursts in this node's partitions, and begins each as early as its size needs."""

from collections.abc import Callable
from typing import NamedTuple

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.db.due import Scope
from celery_wheel.holds.checking import HoldReader
from celery_wheel.node.firing.bursts import sql
from celery_wheel.node.firing.bursts.burst import HORIZON_US, Burst
from celery_wheel.node.firing.dispatcher import Dispatcher
from celery_wheel.node.firing.planning import CommitContext
from celery_wheel.node.membership.ownership import Ownership

# Fewer schedules than this are built in good time after an ordinary commit.
SMALLEST_BURST = 200
_LOOK_EVERY_US = 3 * SECOND_US
# The committer may already have a burst in hand that is nearer than this.
_NEAREST_US = 1_500_000
_PREPARE_PER_SCHEDULE_US = 800
# Past these, the rest of a burst or a further one is left to ordinary commits.
_MOST_BYTES, _MOST_BURSTS = 600_000_000, 8


class Reserved(NamedTuple):
    """The schedules that only a burst may commit: those of this rank or a less urgent one, from this instant on."""

    rank: int
    from_us: int
    # How many the bursts have.
    size: int


class BurstPreparer(Service):
    """Finds and loads the bursts of one database, and tells the committer which schedules to leave to them."""

    def __init__(
        self,
        context: Callable[[], CommitContext],
        ownership: Ownership,
        dispatcher: Dispatcher,
        holds: HoldReader,
    ) -> None:
        super().__init__("preparing of bursts")
        self._context, self._ownership, self._dispatcher = context, ownership, dispatcher
        self._holds = holds
        self._bursts: list[Burst] = []
        # Each is prepared only once, even if nothing in it turns out to be suitable.
        self._begun: set[sql.Crowd] = set()

    def reserved(self, until_us: int) -> Reserved | None:
        """Return what the committer must leave alone for now, of all that is due by that time."""
        if not (bursts := [one for one in self._bursts if one.crowd.at_us <= until_us and not one.is_over]):
            return None
        rank, from_us = min(one.crowd.rank for one in bursts), min(one.crowd.at_us for one in bursts)
        return Reserved(rank, from_us, sum(one.size for one in bursts))

    def stop(self, timeout_s: float = 5.0) -> None:
        super().stop(timeout_s)
        for burst in self._bursts:
            burst.cancel(timeout_s)

    def step(self) -> float | None:
        for burst in self._bursts:
            if burst.is_over or burst.is_outdated:
                burst.cancel()
        self._bursts = [burst for burst in self._bursts if not burst.is_over]
        if not any(burst.is_loading for burst in self._bursts) and self._ownership.held.epochs:
            self._look()
        if loading := [burst for burst in self._bursts if burst.is_loading]:
            self._load(loading[0])
            return 0
        # One that is being given up may have to begin again, for the node's new partitions.
        return 0.1 if any(burst.is_outdated for burst in self._bursts) else _LOOK_EVERY_US / SECOND_US

    def _look(self) -> None:
        context, scope = self._context(), Scope(self._ownership.held.only)
        database, now_us = context.database, context.database.clock.now_us()
        with database.connect() as connection:
            span = now_us + _NEAREST_US, now_us + HORIZON_US
            crowds = sql.find_crowds(connection, database, scope, *span, SMALLEST_BURST)
        self._begun &= crowds.keys()
        under_way = {(burst.crowd.at_us, burst.crowd.rank) for burst in self._bursts}
        for crowd in sorted(crowds, key=lambda crowd: (crowd.at_us, crowd.rank)):
            needed_us = _LOOK_EVERY_US + 2 * SECOND_US + crowds[crowd] * _PREPARE_PER_SCHEDULE_US
            if (
                crowd not in self._begun
                and (crowd.at_us, crowd.rank) not in under_way
                and _NEAREST_US < crowd.at_us - database.clock.now_us() < needed_us
                and len(self._bursts) < _MOST_BURSTS
                and self._has_memory()
            ):
                burst = Burst(
                    context,
                    crowd,
                    crowds[crowd],
                    self._ownership,
                    self._dispatcher,
                    self.runtime,
                    self._holds,
                )
                self._bursts = [*self._bursts, burst]
                self._begun.add(crowd)

    def _load(self, burst: Burst) -> None:
        has_more = False
        try:
            has_more = self._has_memory() and burst.load_more()
        finally:
            if not has_more:
                burst.start()

    def _has_memory(self) -> bool:
        return sum(burst.memory_bytes for burst in self._bursts) < _MOST_BYTES
