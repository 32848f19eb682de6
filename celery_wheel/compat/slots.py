"""The slots of a worker's pool."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery.concurrency.base import BasePool


def slots(worker: Any) -> int:
    """Return how many tasks a worker may run at once. With autoscale, that is the most."""
    if getattr(worker, "autoscaler", None):
        return int(worker.autoscaler.max_concurrency)
    try:
        # Before Celery 5.7, a green pool's `num_processes` counts only the busy ones.
        return int(worker.pool._pool.size if worker.pool.is_green else worker.pool.num_processes)
    except AttributeError:  # A pool cannot tell before it has started or after it has stopped.
        return int(worker.concurrency)


def can_stop_tasks(pool: Any) -> bool:
    """Whether a pool can stop a task that has begun. Threads and a solo pool cannot."""
    return "terminate_job" in vars(pool) or type(pool).terminate_job is not BasePool.terminate_job


def on_slot_freed(pool: Any, receiver: Callable[[Any], object]) -> None:
    """Call `receiver` with (failed, value, runtime) or the pool's error, on any thread, after Celery has seen it."""
    if (receivers := vars(pool).get("wheel_receivers")) is not None:
        receivers.append(receiver)
        return
    pool.wheel_receivers = receivers = [receiver]
    apply_async = pool.apply_async

    def freed(callback: Callable[..., Any], outcome: Any, **options: Any) -> Any:
        try:
            return callback(outcome, **options)
        finally:
            for one in receivers:
                one(outcome)

    def apply_and_tell(*args: Any, **options: Any) -> Any:
        for name in ("callback", "error_callback"):
            if options.get(name):
                options[name] = partial(freed, options[name])
        return apply_async(*args, **options)

    pool.apply_async = apply_and_tell
