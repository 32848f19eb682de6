"""Reaches into `app.amqp`, which has no hook for adding queues or routes once the app exists.

tests/integration/test_routing.py fails if Celery stops building them through these two factories.
"""

from collections.abc import Callable
from typing import Any


def replace_factories(amqp: Any, make_queues: Callable[..., Any], make_router: Callable[..., Any]) -> None:
    """Have Celery build its table of queues and its router with these, from the next message on."""
    amqp.Queues, amqp.Router = make_queues, make_router
    vars(amqp).pop("router", None)


def built_queues(amqp: Any) -> Any:
    """Return the table of queues if Celery has built it, else None. Asking Celery would load the app's settings."""
    return vars(amqp).get("queues")
