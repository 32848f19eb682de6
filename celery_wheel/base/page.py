"""One page of a long list."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from celery_wheel.base.errors import InvalidError

T = TypeVar("T")


class Page(list[T]):
    """One page of a list. If there is more, pass `next` as `after=` to get the following page."""

    next: str | None = None

    @classmethod
    def of(cls, found: Sequence[T], limit: int, cursor: Callable[[T], str]) -> "Page[T]":
        """Make a page of `found`, which is in order and has more than `limit` items if there is a next page."""
        page = cls(found[:limit])
        page.next = cursor(page[-1]) if len(found) > limit else None
        return page


def check_limit(limit: object, field: str = "limit") -> int:
    """Return the size of a page, or raise `InvalidError` if it is none."""
    if type(limit) is not int or not 1 <= limit < 2**31:
        raise InvalidError(f"{field} is {limit!r}, but must be a whole number above zero.", field)
    return limit


def bad_cursor(after: object) -> InvalidError:
    """Make the error for an `after` that no page gave."""
    return InvalidError(f"after is {after!r}, but must be the `next` of an earlier page.", "after")
