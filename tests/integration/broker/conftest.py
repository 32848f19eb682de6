import contextlib

import pytest

from celery_wheel.broker.publisher import open_publisher


@pytest.fixture
def publisher_for(closing):
    """Opens a publisher for an app. Both are closed when the test ends."""
    return lambda app: closing(contextlib.closing(open_publisher(closing(app))))


@pytest.fixture
def short_timeout(monkeypatch):
    """For tests that wait for a frozen broker to be given up."""
    for module in ("publisher", "amqp_link"):
        monkeypatch.setattr(f"celery_wheel.broker.{module}.TIMEOUT_S", 1.5)
