"""A committed run on its way through a node."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from celery_wheel.base.priority import RANKS
from celery_wheel.broker.links.link import EncodedMessages
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sending.messages import PackedRun
from celery_wheel.schedules.rules.stored import StoredSchedule

if TYPE_CHECKING:
    from celery_wheel.node.firing.recorder import SendRecorder


class BuildTime(Enum):
    """How soon a run's messages may be built."""

    # Nothing can tell that they were built, so it may be done even before the commit.
    ANY = auto()
    # A tracer or a receiver sees it. That is harmless a moment early, once the run is sure to be sent.
    ONCE_COMMITTED = auto()
    # The app's own code decides what is sent, or may send it by itself.
    WHEN_DUE = auto()


class Timing(NamedTuple):
    """For a message that was built ahead: the instant from which its `countdown` or `expires` counts."""

    from_us: int
    has_countdown: bool
    has_lifetime: bool
    # If it is sent later than this, those times must be moved first.
    good_until_us: int


@dataclass(slots=True, eq=False)
class Firing:
    """A run that this node is to send at `fire_us`."""

    run: RunRecord
    fire_us: int
    # From then on SQL offers the run to its owner again, and this copy is sent only if that is still this node.
    stale_us: int
    recorder: "SendRecorder"
    # Its schedule as it was before this occurrence. A run that was stored has it only for Sentry Crons.
    schedule: StoredSchedule | None = None
    build_time: BuildTime = BuildTime.WHEN_DUE
    # How long before `fire_us` its building begins, if it has not been built by then.
    head_start_us: int = 0
    packed: PackedRun | None = None
    timing: Timing | None = None
    # Its workflow run has been started, and all that is left is to tell Sentry Crons at `fire_us`.
    only_checks_in: bool = False

    @property
    def encoded(self) -> EncodedMessages:
        assert self.packed is not None
        return self.packed.encoded


def entry_of(firing: Firing) -> str:
    """Name whose code builds this firing: its schedule's, or for a run without one, its own."""
    return firing.run.schedule or firing.run.id


class RankedQueue:
    """Firings with the most urgent first, and otherwise in order. One thread may add while another takes."""

    def __init__(self) -> None:
        self._ranks: list[deque[Firing]] = [deque() for _ in RANKS]

    def __len__(self) -> int:
        return sum(map(len, self._ranks))

    def __bool__(self) -> bool:
        return any(self._ranks)

    def extend(self, firings: Iterable[Firing]) -> None:
        for firing in firings:
            self._ranks[firing.run.rank].append(firing)

    def put_back(self, firings: list[Firing]) -> None:
        for firing in reversed(firings):
            self._ranks[firing.run.rank].appendleft(firing)

    def popleft(self) -> Firing:
        return next(filter(None, self._ranks)).popleft()

    def take(self, most: int) -> list[Firing]:
        taken: list[Firing] = []
        for waiting in self._ranks:
            taken += [waiting.popleft() for _ in range(min(len(waiting), most - len(taken)))]
        return taken
