"""A hierarchical timing wheel: O(1) to add and cancel, never early, and with no cost for empty ticks.

Read a tick as digits in base 64. An item sits on the level of the highest digit in which its tick differs
from the present one, so everything on one level is due before everything on the next. As time enters a
slot, its items fire or move down.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")

_DIGIT_BITS = 6


@dataclass(slots=True)
class _Slot(Generic[T]):
    level: int
    index: int
    # Cancelling does not raise this, which costs at most one needless wake-up for the slot.
    earliest_tick: int
    items: dict[Hashable, tuple[int, T]] = field(default_factory=dict)


class TimingWheel(Generic[T]):
    """Holds items until their due time, rounded up to a tick. Not safe to share between threads."""

    def __init__(self, now_us: int, tick_us: int = 1000) -> None:
        if tick_us < 1:
            raise ValueError(f"tick_us is {tick_us}, but must be at least 1.")
        self._tick_us = tick_us
        self._now_us = now_us
        self._tick = now_us // tick_us
        self._levels: defaultdict[int, dict[int, _Slot[T]]] = defaultdict(dict)
        self._slot_of: dict[Hashable, _Slot[T]] = {}

    def __len__(self) -> int:
        return len(self._slot_of)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slot_of

    def add(self, key: Hashable, due_us: int, item: T) -> None:
        """Hold an item in place of any other under that key. An overdue one fires at the next `advance`."""
        self.cancel(key)
        self._place(key, due_us, item)

    def cancel(self, key: Hashable) -> bool:
        """Drop an item, and tell whether it was there."""
        slot = self._slot_of.pop(key, None)
        if slot is None:
            return False
        del slot.items[key]
        if not slot.items:
            del self._levels[slot.level][slot.index]
        return True

    def advance(self, now_us: int) -> list[T]:
        """Set the time and remove what is due, earliest first. A step backward fires nothing."""
        forward = now_us >= self._now_us
        tick = now_us // self._tick_us
        slots = self._slots_reached(tick) if forward else self._slots_unsettled(tick)
        self._now_us, self._tick = now_us, tick
        for slot in slots:
            del self._levels[slot.level][slot.index]
        due = []
        for slot in slots:
            for key, entry in slot.items.items():
                if forward and entry[0] <= tick * self._tick_us:
                    del self._slot_of[key]
                    due.append(entry)
                else:
                    self._place(key, *entry)
        due.sort(key=itemgetter(0))
        return [item for _, item in due]

    def next_deadline_us(self) -> int | None:
        """Return when to call `advance` next. It is exact unless the earliest item was cancelled or replaced."""
        for _, slots in sorted(self._levels.items()):
            if slots:
                return slots[min(slots)].earliest_tick * self._tick_us
        return None

    def _place(self, key: Hashable, due_us: int, item: T) -> None:
        due_tick = -(-due_us // self._tick_us)
        tick = max(due_tick, self._tick)
        level = self._level_of(tick)
        index = tick >> level * _DIGIT_BITS
        slot = self._levels[level].get(index)
        if slot is None:
            slot = self._levels[level][index] = _Slot(level, index, due_tick)
        elif due_tick < slot.earliest_tick:
            slot.earliest_tick = due_tick
        slot.items[key] = (due_us, item)
        self._slot_of[key] = slot

    def _level_of(self, tick: int) -> int:
        return (((tick ^ self._tick) | 1).bit_length() - 1) // _DIGIT_BITS

    def _slots_reached(self, later_tick: int) -> list[_Slot[T]]:
        top = self._level_of(later_tick)
        return [
            slot
            for level, slots in self._levels.items()
            if level <= top
            for index, slot in slots.items()
            if index <= later_tick >> level * _DIGIT_BITS
        ]

    def _slots_unsettled(self, earlier_tick: int) -> list[_Slot[T]]:
        """The slots whose items may belong elsewhere once the clock has gone back."""
        top = self._level_of(earlier_tick)
        return [slot for level, slots in self._levels.items() if level <= top for slot in slots.values()]
