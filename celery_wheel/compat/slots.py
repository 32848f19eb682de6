"""The slots of a worker's pool."""

from collections.abc import Callable
from functools import partial
from typing import Any


def slots(worker: Any) -> int:
    """How many tasks a worker may run at once. With autoscale, the most."""
    pool = getattr(worker, "pool", None)
    if getattr(worker, "autoscaler", None):
        return int(worker.autoscaler.max_concurrency)
    return int(pool.num_processes if pool else worker.concurrency)


def on_slot_freed(pool: Any, receiver: Callable[[Any], object]) -> None:
    """`receiver` gets (failed, value, runtime) or the pool's error, on any thread, after Celery has seen it."""
    apply_async = pool.apply_async

    def freed(callback: Callable[..., Any], outcome: Any, **options: Any) -> Any:
        try:
            return callback(outcome, **options)
        finally:
            receiver(outcome)

    def apply_and_tell(*args: Any, **options: Any) -> Any:
        for name in ("callback", "error_callback"):
            if options.get(name):
                options[name] = partial(freed, options[name])
        return apply_async(*args, **options)

    pool.apply_async = apply_and_tell
