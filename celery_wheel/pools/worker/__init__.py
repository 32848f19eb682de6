"""A worker's intake, and its part in `wheel_pools`. It is in a pool if it consumes that pool's queue and no other."""

from typing import Any

from celery.utils.nodenames import worker_direct

from celery_wheel.broker.routing import check_claims, install_routing
from celery_wheel.pools.worker.capacity import PoolCapacity, PrefetchCapacity
from celery_wheel.pools.worker.forwarding import Forwarding
from celery_wheel.pools.worker.intake import Intake, IntakeStep
from celery_wheel.pools.worker.member import Member
from celery_wheel.settings import Settings
from celery_wheel.settings.pools import pool_named, pool_queues


def install(worker: Any, settings: Settings) -> None:
    """Give a worker its `wheel_intake`, at `worker_init`. Raises `ConfigError` if two pools claim one task."""
    app = worker.app
    install_routing(app, settings)
    check_claims(app, settings)
    worker.wheel_member = member = _membership(worker, settings)
    worker.wheel_intake = Intake(PoolCapacity(worker, member) if member else PrefetchCapacity(worker))
    app.steps["consumer"].add(IntakeStep)
    if settings.pools:
        app.steps["consumer"].add(Forwarding)


def _membership(worker: Any, settings: Settings) -> Member | None:
    queues = pool_queues(settings.pools, worker.app.conf.task_default_queue)
    consumed = set(worker.app.amqp.queues.consume_from) - {worker_direct(worker.hostname).name}
    for name, queue in queues.items():
        if consumed == {queue}:
            pool = pool_named(settings.pools, name)
            helped = {queues[other]: pool_named(settings.pools, other) for other in pool.helps}
            return Member(name, pool, queue, helped)
    return None
