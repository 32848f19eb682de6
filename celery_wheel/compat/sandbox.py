"""The private attributes by which a test's timeline cuts an app off. Celery has no setting for one that is in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def using_instead(app: Any, backend: Any, producer_pool: Any) -> Iterator[None]:
    """Have an app use this result backend and these producers, on every thread."""
    with (
        patch.object(app, "_backend_cache", backend),
        patch.object(app.amqp, "_producer_pool", producer_pool),
    ):
        yield
