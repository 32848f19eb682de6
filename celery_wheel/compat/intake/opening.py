"""Puts a gate on the connection of Celery's consumer."""

import logging
from collections.abc import Collection
from typing import Any

from celery.concurrency import solo

from celery_wheel.compat.intake.gate import Gate
from celery_wheel.compat.intake.rabbitmq_gate import RabbitGate
from celery_wheel.compat.worker.unacked import tag_prefix

logger = logging.getLogger(__name__)


def open_redis_gate(consumer: Any, helped: Collection[str]) -> Gate | None:
    """Return a gate if the broker is Redis and lets the worker run Lua."""
    if consumer.connection.transport.driver_type != "redis":
        return None
    # These import redis-py, which is installed only where it is used.
    from celery_wheel.compat.intake.redis_gate import RedisGate, allows_scripts
    from celery_wheel.compat.intake.redis_pipeline import Pipeline

    if not allows_scripts(consumer.task_consumer.channel):
        logger.warning("Redis does not let this worker use EVAL, so it takes tasks as plain Celery does.")
        return None
    # What the last connection could not send is sent on this one.
    pipeline = vars(consumer).setdefault("wheel_pipeline", Pipeline())
    # Without a loop, Celery acknowledges from the task's greenlet. In a solo pool, a task can come before the flush.
    flushes_later = consumer.hub is not None and not isinstance(consumer.pool, solo.TaskPool)
    prefix = tag_prefix(consumer.controller.wheel_tracker.id)
    return RedisGate(consumer.task_consumer, helped, pipeline, flushes_later, prefix)


def open_rabbitmq_gate(consumer: Any, own: str, helped: Collection[str]) -> Gate | None:
    """Return a gate for a pool's queue and those that it helps, if the broker is RabbitMQ."""
    return RabbitGate(consumer, own, helped) if consumer.connection.transport.driver_type == "amqp" else None
