"""Reads the state of the pools and their workers, for `wheel status`, checks and metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

from celery_wheel.base.errors import BrokerError, StoreError
from celery_wheel.broker.queues import queue_states
from celery_wheel.cluster.rules.workers import StoredWorker
from celery_wheel.cluster.sql import workers
from celery_wheel.context import Context
from celery_wheel.settings.pools import pool_queues


@dataclass(frozen=True)
class PoolState:
    """One pool's workers and queue at a moment. `overloaded` counts workers, and `busy` slots."""

    name: str
    queue: str
    workers: int
    slots: int
    busy: int
    overloaded: int
    # None while the broker does not answer.
    depth: int | None
    # The longest mean wait that one of its workers has seen lately.
    wait_s: float | None


def live_workers(context: Context) -> list[StoredWorker]:
    """Read the live workers from the first database that answers, since each has them all."""
    now_us = context.store.now_us()
    for database in context.store.databases:
        try:
            with database.connect() as connection:
                return workers.live(connection, database, now_us)
        except StoreError as error:
            failure = error
    raise failure


def pool_states(context: Context, live: Sequence[StoredWorker]) -> list[PoolState]:
    """Return each pool's state. A worker counts for each pool whose queue it consumes, unless it is draining."""
    app, settings = context.app, context.settings
    try:
        depths = {state.pool: state.depth for state in queue_states(app, settings)}
    except BrokerError:
        depths = {}
    states = []
    for name, queue in pool_queues(settings.pools, app.conf.task_default_queue).items():
        its = [one.status for one in live if queue in one.status.queues and one.status.state != "draining"]
        waits_s = [status.recent_wait_s for status in its if status.recent_wait_s is not None]
        states.append(
            PoolState(
                name,
                queue,
                workers=len(its),
                slots=sum(status.slots for status in its),
                busy=sum(status.busy for status in its),
                overloaded=sum(status.overloaded for status in its),
                depth=depths.get(name),
                wait_s=max(waits_s, default=None),
            )
        )
    return states
