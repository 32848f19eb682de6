"""Django closes broken and aged connections around each request. On a node's threads there are no requests."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connections


@contextmanager
def as_in_a_request() -> Iterator[None]:
    _close_old()
    try:
        yield
    finally:
        _close_old()


def _close_old() -> None:
    for connection in connections.all(initialized_only=True):
        # Only a test that moves the clock is in a transaction here, and it needs that to go on.
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
