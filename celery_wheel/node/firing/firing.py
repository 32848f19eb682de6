"""A committed run on its way through a node."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from celery_wheel.base.priority import RANKS
from celery_wheel.broker.links.link import Parcel
from celery_wheel.runs.rules.states import Sendable
from celery_wheel.schedules.rules.stored import StoredSchedule

if TYPE_CHECKING:
    from celery_wheel.node.firing.recorder import SendRecorder


class Built(NamedTuple):
    parcel: Parcel
    # Of its first task message, if it has any.
    task_id: str | None
    queue: str | None
    # It is one task message, with a ticket by which a worker can claim the run.
    claimable: bool
    # Its `expires` or `countdown` counts from this instant, so it must be built again if it is sent much later.
    timed_for_us: int | None = None
    # Beat's own `apply_entry` has logged it.
    logged: bool = False


@dataclass(slots=True, eq=False)
class Firing:
    run: Sendable
    fire_us: int
    # From then on SQL offers the run to its owner again, and this copy is sent only if that is still this node.
    stale_us: int
    ledger: "SendRecorder"
    # Its schedule as it was before this occurrence. A run that is sent again has none.
    schedule: StoredSchedule | None = None
    built: Built | None = None


class RankedQueue:
    """The most urgent first, and otherwise in order. One thread may add while another takes."""

    def __init__(self) -> None:
        self._ranks: list[deque[Firing]] = [deque() for _ in RANKS]

    def __bool__(self) -> bool:
        return any(self._ranks)

    def extend(self, firings: Iterable[Firing]) -> None:
        for firing in firings:
            self._ranks[firing.run.rank].append(firing)

    def put_back(self, firings: list[Firing]) -> None:
        for firing in reversed(firings):
            self._ranks[firing.run.rank].appendleft(firing)

    def pop(self) -> Firing | None:
        for waiting in self._ranks:
            if waiting:
                return waiting.popleft()
        return None

    def take(self, most: int) -> list[Firing]:
        taken: list[Firing] = []
        for waiting in self._ranks:
            taken += [waiting.popleft() for _ in range(min(len(waiting), most - len(taken)))]
        return taken
