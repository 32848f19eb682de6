"""Decides whether a task may start, and keeps count of who has a share of each limit and who waits for one.

A task takes one share of each of its limits, in an order that all tasks follow, and waits in the line of the first
that has none to give. With all of them it is ready, and they are kept for it until a worker starts it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from celery_wheel.limits.rules import pacing
from celery_wheel.limits.rules.needs import Need
from celery_wheel.settings.limits import Limit

PlaceState = Literal["waiting", "ready", "running"]
# The name of a limit, and a value of its `per` or None.
KeyName = tuple[str, str | None]

# The most tasks that one key lets out of its line at a time.
_MOST_AT_ONCE = 100


@dataclass(slots=True)
class Usage:
    """How one key of a limit is used. A limit without `per` has a single key."""

    limit: str
    key: str | None
    running: int = 0
    # Shares that are kept for tasks which have yet to start. Each counts against the rate too.
    reserved: int = 0
    waiting: int = 0
    next_start_us: int = 0


@dataclass(eq=False, slots=True)
class Place:
    """One attempt of a run, from when it first asks to start until it needs no share any more."""

    run: str
    attempt: int
    needs: tuple[Need, ...]
    rank: int
    since_us: int
    state: PlaceState = "waiting"
    # How many of its needs it has a share of. While it waits, it is in the line of the next one.
    shares: int = 0
    # Under `fair_by`, the round in which it leaves its line. It is None until `round_of` has been asked.
    round: int | None = None
    # Whether it had been let through before, and was given back.
    is_back: bool = False
    worker: str | None = None

    @property
    def ticket(self) -> str:
        return f"{self.run}:{self.attempt}"

    @property
    def awaited(self) -> Need | None:
        """The need in whose line it waits."""
        return self.needs[self.shares] if self.state == "waiting" else None


def room(limit: Limit, usage: Usage, now_us: int) -> int:
    """Return how many more shares a key can give at this instant."""
    free = [_MOST_AT_ONCE]
    if limit.concurrency:
        free.append(limit.concurrency - usage.running - usage.reserved)
    if rate := limit.parsed_rate:
        free.append(pacing.starts_allowed(rate, usage.next_start_us, now_us) - usage.reserved)
    return max(min(free), 0)


def next_check_us(limit: Limit | None, usage: Usage) -> int | None:
    """Return when time alone will give a key something to do, or None if that takes a start or an end.

    With no line, all that is left to do is to forget it. A limit of None is one that this process does not know.
    """
    if not usage.waiting:
        return None if usage.running or usage.reserved else usage.next_start_us
    if limit and limit.concurrency and usage.running + usage.reserved >= limit.concurrency:
        return None
    if limit and (rate := limit.parsed_rate):
        return pacing.allowed_from_us(rate, usage.next_start_us, usage.reserved + 1)
    return 0


def round_of(place: Place, current: int | None, tenants_last: int | None) -> int:
    """Return the round of a task that joins a fair line. Each tenant has one task in a round.

    `current` is the line's earliest round, and `tenants_last` the latest in which this tenant has a task. The
    current round is closed to newcomers, or tenants who send one task after another could keep it from ending.
    """
    if current is None or place.is_back:
        return current or 0
    return max(current, tenants_last or 0) + 1


class Ledger:
    """The keys and places that one transaction has read, and its changes to them."""

    def __init__(self, limits: Mapping[str, Limit], now_us: int) -> None:
        self.limits, self.now_us = limits, now_us
        # The caller puts here the usage of every key that a place needs, before it passes the place in.
        self.usages: dict[KeyName, Usage] = {}
        self.places: dict[str, Place] = {}
        # The tickets of places that have changed or gone, and whether any has joined or left a line.
        self.changed: dict[str, None] = {}
        self.have_lines_changed = False

    def ask(self, asking: Place, worker: str) -> bool:
        """Start a task on a worker if its limits allow that, and otherwise have it wait. Returns whether it starts."""
        place = self.places.get(asking.ticket)
        # Its worker has died, or the settings have changed since it took its place.
        if place and (place.state == "running" or place.needs != asking.needs):
            place = self.enter_again(place, asking.needs)
        place = place or self._take_shares(asking)
        if place.state == "ready":
            self._start(place, worker)
        return place.state == "running"

    def leave(self, place: Place) -> None:
        """Free all that a place has, and forget it."""
        if need := place.awaited:
            self._usage(need).waiting -= 1
            self.have_lines_changed = True
        for usage in map(self._usage, place.needs[: place.shares]):
            if place.state == "running":
                usage.running -= 1
            else:
                usage.reserved -= 1
        del self.places[place.ticket]
        self.changed[place.ticket] = None

    def enter_again(self, place: Place, needs: tuple[Need, ...]) -> Place:
        """Have a task give up its shares and ask anew, ahead of those that came after it."""
        self.leave(place)
        is_back = place.state != "waiting"
        again = Place(place.run, place.attempt, needs, place.rank, place.since_us, is_back=is_back)
        return self._take_shares(again)

    def rooms(self) -> dict[KeyName, int]:
        """Return, for each key that can, how many tasks it can let out of its line."""
        waited_for = (usage for usage in self.usages.values() if usage.waiting > 0)
        return {
            (one.limit, one.key): free for one in waited_for if (free := min(self._room(one), one.waiting))
        }

    def serve(self, place: Place) -> bool:
        """Give the first in a line its share, if there is one. Returns whether it is then ready."""
        if not (need := place.awaited) or not self._room(usage := self._usage(need)):
            return False
        usage.waiting -= 1
        usage.reserved += 1
        place.shares += 1
        self.have_lines_changed = True
        return self._take_shares(place).state == "ready"

    def unread_keys(self, places: Iterable[Place]) -> set[KeyName]:
        """Return the keys that these places need, and whose usage has not been put here."""
        return {(need.limit, need.key) for place in places for need in place.needs} - self.usages.keys()

    def _take_shares(self, place: Place) -> Place:
        """Take shares in order for as long as nobody is ahead, and join the line where that stops."""
        self.places[place.ticket], self.changed[place.ticket] = place, None
        for need in place.needs[place.shares :]:
            usage = self._usage(need)
            if usage.waiting or not self._room(usage):
                usage.waiting += 1
                place.round = 0 if need.tenant is None else None
                self.have_lines_changed = True
                return place
            usage.reserved += 1
            place.shares += 1
        place.state = "ready"
        return place

    def _start(self, place: Place, worker: str) -> None:
        """Count the start. From here on the place has only the needs whose shares last until the task ends."""
        for need in place.needs:
            limit, usage = self.limits[need.limit], self._usage(need)
            usage.reserved -= 1
            usage.running += limit.concurrency is not None
            if rate := limit.parsed_rate:
                usage.next_start_us = pacing.due_after_start(rate, usage.next_start_us, self.now_us)
        place.needs = tuple(need for need in place.needs if self.limits[need.limit].concurrency)
        place.state, place.shares, place.worker = "running", len(place.needs), worker
        self.changed[place.ticket] = None
        if not place.needs:
            del self.places[place.ticket]

    def _room(self, usage: Usage) -> int:
        limit = self.limits.get(usage.limit)
        return room(limit, usage, self.now_us) if limit else 0

    def _usage(self, need: Need) -> Usage:
        return self.usages[need.limit, need.key]
