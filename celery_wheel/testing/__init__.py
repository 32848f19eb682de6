"""For an app's own tests: move the clock and see which tasks would be sent, with no server."""

from celery_wheel.testing.sent import SentTask
from celery_wheel.testing.timeline import Timeline

__all__ = ["SentTask", "Timeline"]
