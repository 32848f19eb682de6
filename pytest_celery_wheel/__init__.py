"""The `wheel_timeline` fixture.

pytest loads this in every run. It stands outside `celery_wheel` so that a run which does not use the fixture
imports neither that nor Celery.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from celery_wheel.testing import Timeline


@pytest.fixture
def wheel_timeline() -> "Iterator[Callable[..., Timeline]]":
    """`wheel_timeline(app, start=...)` gives a `celery_wheel.testing.Timeline` that ends with the test."""
    from celery_wheel.testing import Timeline

    with ExitStack() as stack:

        def begin(*args: Any, **keywords: Any) -> Timeline:
            return stack.enter_context(Timeline(*args, **keywords))

        yield begin
