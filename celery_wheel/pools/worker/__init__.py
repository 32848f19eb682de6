"""A worker's part in `wheel_pools`. It is in a pool if it consumes that pool's queue and no other."""

from typing import Any

from celery_wheel.broker.routing import check_claims, install_routing
from celery_wheel.pools.worker.forwarding import Forwarding
from celery_wheel.pools.worker.intake import Intake
from celery_wheel.pools.worker.member import Member
from celery_wheel.settings import Settings
from celery_wheel.settings.pools import pool_named, pool_queues


def install(worker: Any, settings: Settings) -> None:
    """Call at `worker_init`. Raises `ConfigError` if two pools claim one of the app's tasks."""
    app = worker.app
    install_routing(app, settings)
    if not settings.pools:
        return
    app.steps["consumer"].update((Forwarding, Intake))
    for name, queue in pool_queues(settings.pools, app.conf.task_default_queue).items():
        if list(app.amqp.queues.consume_from) == [queue]:
            worker.wheel_member = Member(name, pool_named(settings.pools, name), queue)
    check_claims(app, settings)
