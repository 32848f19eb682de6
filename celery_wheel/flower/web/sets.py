"""Acting on the rows of a list: one row, the ticked ones, or all that match a search.

A button carries a token for each row, which says how the row stood when the person saw it. They are asked first,
with the count and the states. A row that has changed since is passed over, and the message says so.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field

from celery_wheel.api import Wheel
from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError, StoreError
from celery_wheel.base.page import Page
from celery_wheel.base.wording import show_count
from celery_wheel.flower.web.calling import call
from celery_wheel.flower.web.dialogs import Box, Done, Fragment, ask
from celery_wheel.flower.web.routing import Json, Routes

T = TypeVar("T")

MOST_AT_ONCE = 10_000
_LONGEST_SEARCH_S = 5


@dataclass(frozen=True)
class Verb(Generic[T]):
    """Something that can be done to the rows of a list."""

    label: str
    # The message, with {} for what it was done to.
    done: str
    applies: Callable[[T], bool]
    # Takes the wheel, the items and what was typed in `boxes`. Returns how many it was done to.
    apply: Callable[..., int]
    # What the question says will happen.
    effect: str
    tone: str = "secondary"
    boxes: Sequence[Box] = ()
    # For those of the items that it cannot be done to after all, the reason by their id.
    obstacles: Callable[[Wheel, Sequence[T]], Mapping[str, str]] = lambda wheel, items: {}

    def label_for(self, which: str) -> str:
        """Make the label for a set, as in "Run all now"."""
        first, *rest = self.label.split()
        return " ".join([first, which, *rest])


@dataclass(frozen=True)
class Listing(Generic[T]):
    """A kind of thing that pages list. Each item has a `state`."""

    noun: str
    verbs: Sequence[Verb[T]]
    id: Callable[[T], str]
    # What messages call an item.
    title: Callable[[T], str]
    # A word that changes whenever the person would want to look at the item again.
    stamp: Callable[[T], str]
    get: Callable[[Wheel, str], T]
    # Takes the wheel, the filters of the list's page, `after` and `limit`, as a route's function does.
    find: Callable[..., Page[T]]

    def token(self, item: T) -> str:
        """Say which item this is, and how it stands."""
        return f"{self.stamp(item)} {self.id(item)}"

    def path(self, verb: Verb[T]) -> str:
        return f"/{self.noun}s/{verb.label}".lower().replace(" ", "-")

    def add_actions(self, routes: Routes) -> None:
        for verb in self.verbs:
            routes.action(self.path(verb))(_Action(self, verb).answer)


def one_by_one(apply: Callable[..., object]) -> Callable[..., int]:
    """Make a verb's `apply` from a call for one item, which returns False or raises if the item has changed."""

    def apply_to_all(wheel: Wheel, items: Sequence[Any], **typed: str) -> int:
        count = 0
        try:
            for item in items:
                with suppress(ConflictError, NotFoundError):
                    count += apply(wheel, item, **typed) is not False
        except StoreError as error:
            raise StoreError(f"It stopped after {count:,} of {len(items):,}. {error}") from None
        return count

    return apply_to_all


@dataclass(frozen=True)
class _Action(Generic[T]):
    listing: Listing[T]
    verb: Verb[T]

    def answer(
        self,
        wheel: Wheel,
        /,
        seen: Annotated[list[str], Field(max_length=MOST_AT_ONCE)] | None = None,
        matching: Json | None = None,
        confirmed: bool = False,
        **typed: Any,
    ) -> Done | Fragment:
        """Ask about the rows that were `seen` or are `matching` some filters, or once confirmed act on them."""
        if matching is not None and not confirmed:
            return self._ask(wheel, *self._find(wheel, matching))
        if not seen:
            raise InvalidError(f"Tick at least one {self.listing.noun}.", "seen")
        seen = list(dict.fromkeys(seen))
        items = self._unchanged(wheel, seen)
        notes = self._worded(Counter({"changed since it was shown.": len(seen) - len(items)}))
        if not confirmed:
            return self._ask(wheel, items, notes)
        items, reasons = self._possible(wheel, items)
        count = self.verb.apply(
            wheel, items, **{box.name: str(typed.get(box.name, "")) for box in self.verb.boxes}
        )
        reasons["changed just now, or not in a state that allows this."] = len(items) - count
        notes += self._worded(reasons)
        what = self._named(items) if count == len(items) else show_count(count, self.listing.noun)
        done = self.verb.done.format(what) if count else "Nothing was changed."
        return Done(" ".join([done, *notes]), "warning" if notes else "success")

    def _ask(self, wheel: Wheel, items: list[T], notes: list[str]) -> Done | Fragment:
        items, reasons = self._possible(wheel, items)
        notes += self._worded(reasons)
        if not items:
            return Done(" ".join(["Nothing was changed.", *notes]), "warning")
        states = ", ".join(f"{count:,} {state}" for state, count in Counter(map(_state, items)).most_common())
        lines = [
            f"It is {_state(items[0])}." if len(items) == 1 else f"They are: {states}.",
            self.verb.effect,
            *notes,
        ]
        title, values = (
            f"{self.verb.label}: {self._named(items)}",
            {"seen": [*map(self.listing.token, items)]},
        )
        return ask(title, lines, self.verb.label, values, self.verb.boxes)

    def _unchanged(self, wheel: Wheel, seen: Sequence[str]) -> list[T]:
        items = []
        for token in seen:
            with suppress(NotFoundError):
                item = self.listing.get(wheel, token.partition(" ")[2])
                if self.listing.token(item) == token:
                    items.append(item)
        return items

    def _find(self, wheel: Wheel, filters: Json) -> tuple[list[T], list[str]]:
        """Gather the matching items that the verb applies to, and say if there may be more."""
        items: list[T] = []
        after, deadline_s = None, time.monotonic() + _LONGEST_SEARCH_S
        while True:
            page = call(self.listing.find, wheel, filters | {"after": after, "limit": 1000})
            items += filter(self.verb.applies, page)
            if (after := page.next) is None and len(items) <= MOST_AT_ONCE:
                return items, [] if items else [f"{self.verb.label} applies to none of these."]
            if len(items) >= MOST_AT_ONCE or time.monotonic() > deadline_s:
                return items[:MOST_AT_ONCE], [
                    "The search stopped before the end of the list, so more may match."
                ]

    def _possible(self, wheel: Wheel, items: Sequence[T]) -> tuple[list[T], Counter[str]]:
        """Leave out the items that the verb cannot be done to, and count the reasons."""
        listing, verb = self.listing, self.verb
        reasons = {
            listing.id(one): f"{verb.label.lower()} does not apply." for one in items if not verb.applies(one)
        }
        reasons |= verb.obstacles(wheel, items)
        return [one for one in items if listing.id(one) not in reasons], Counter(reasons.values())

    def _worded(self, reasons: Counter[str]) -> list[str]:
        noun = self.listing.noun
        return [f"{show_count(count, noun)} passed over: {why}" for why, count in reasons.items() if count]

    def _named(self, items: Sequence[T]) -> str:
        return self.listing.title(items[0]) if len(items) == 1 else show_count(len(items), self.listing.noun)


def _state(item: Any) -> str:
    return str(item.state)
