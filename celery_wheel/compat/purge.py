"""Adds to what `celery purge` does. Celery has no signal for it, so this wraps the command's callback."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
from celery.bin.purge import purge


def after_purge(then: Callable[[Any, list[str]], object]) -> None:
    """Have `celery purge` call `then` with the app and the names of the queues that it has purged."""
    callback = purge.callback

    @wraps(callback)
    def purging(**options: Any) -> None:
        callback(**options)
        app = click.get_current_context().obj.app
        then(app, sorted(set(options["queues"] or app.amqp.queues) - set(options["exclude_queues"] or ())))

    purge.callback = purging
