"""Until `activation` has moved."""

from celery_wheel.compat.flower import before_listening

__all__ = ["before_listening"]
