import contextlib

import pytest

from celery_wheel.broker.publisher import Publisher


@pytest.fixture
def publisher_for(closing):
    """Opens a publisher for an app. Both are closed when the test ends."""
    return lambda app, **options: closing(contextlib.closing(Publisher(closing(app), **options)))
