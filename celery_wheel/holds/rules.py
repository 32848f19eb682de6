"""What a hold is, and which work it covers."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from celery_wheel.base.durations import Duration, duration_us
from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import HELD_US, read_instant, to_datetime, to_us
from celery_wheel.base.text import check_name

HoldKind = Literal["everything", "group", "task", "queue"]
HOLD_KINDS: tuple[HoldKind, ...] = get_args(HoldKind)

MOST_HOLDS = 1000
# The end of a hold that was released, which has passed by any clock.
RELEASED_US = 0


class Target(NamedTuple):
    """What a hold is on. Only "everything" has no name."""

    kind: HoldKind
    name: str | None = None

    def __str__(self) -> str:
        return "everything" if self.name is None else f"the {self.kind} {self.name!r}"


class StoredHold(NamedTuple):
    """A row of the holds table."""

    id: int
    kind: HoldKind
    name: str | None
    note: str
    until_us: int | None

    @property
    def target(self) -> Target:
        return Target(self.kind, self.name)

    @property
    def mark_us(self) -> int:
        """The next check of each row that this hold keeps back, which never comes and by which they are found."""
        return HELD_US + self.id

    def is_in_force(self, now_us: int) -> bool:
        return self.until_us is None or now_us < self.until_us


class HoldIndex:
    """Some holds, arranged so that asking about a run takes the same time however many there are."""

    def __init__(self, holds: Iterable[StoredHold]) -> None:
        # Of several on one target, the one that ends last covers all that the others do.
        by_end = sorted(holds, key=lambda hold: HELD_US if hold.until_us is None else hold.until_us)
        self._by_target = {hold.target: hold for hold in by_end}
        self.kinds = {target.kind for target in self._by_target}

    def covering(
        self, group: str | None, more: Callable[[], Iterable[Target]], now_us: int
    ) -> StoredHold | None:
        """Return a hold on some work. `more` gives its tasks and queues, and is called only if they matter."""
        found = self._first((Target("everything"), Target("group", group)), now_us)
        if found is None and not self.kinds.isdisjoint(("task", "queue")):
            return self._first(more(), now_us)
        return found

    def _first(self, targets: Iterable[Target], now_us: int) -> StoredHold | None:
        holds = map(self._by_target.get, targets)
        return next((hold for hold in holds if hold and hold.is_in_force(now_us)), None)


def target_of(group: object, task: object, queue: object, everything: object) -> Target:
    """Check the keywords that name a target. A task or a queue may be given as the object itself."""
    if not isinstance(everything, bool):
        raise InvalidError(f"everything must be True or False, not {everything!r}.", "everything")
    given: dict[HoldKind, object] = {"group": group, "task": task, "queue": queue}
    targets = [
        Target(kind, check_name(getattr(value, "name", value), kind))
        for kind, value in given.items()
        if value is not None
    ]
    targets += [Target("everything")] if everything else []
    if len(targets) != 1:
        raise InvalidError("Name exactly one of group, task, queue and everything.", "group")
    if task is not None and "*" in (targets[0].name or ""):
        # Pools and limits take patterns, so in an incident this would be tried, and would silently hold nothing.
        raise InvalidError(
            f"task is {task!r}, but a hold takes no pattern. Hold each task, or their queue.", "task"
        )
    return targets[0]


def end_us_of(until: datetime | Duration | None, now_us: int) -> int | None:
    """Check the end of a hold, which is a time or a duration from now."""
    if until is None:
        return None
    # Of the two, only a time has a hyphen after its first character.
    if isinstance(until, datetime) or (isinstance(until, str) and "-" in until[1:]):
        until_us = to_us(read_instant(until, "until"))
    else:
        until_us = now_us + duration_us(until, "until")
    if until_us <= now_us:
        raise InvalidError(f"until is {to_datetime(until_us).isoformat()}, which has passed.", "until")
    return until_us
