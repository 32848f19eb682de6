"""Declares the pools' queues, numbers their priorities, and asks the broker what waits in a queue."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from amqp.protocol import queue_declare_ok_t
from celery import Celery
from kombu import Connection, Queue
from kombu.exceptions import ChannelError, OperationalError

from celery_wheel.base.priority import PRIORITY_NAMES, PriorityName
from celery_wheel.broker.connections import broker_error, connect
from celery_wheel.broker.links.link import TIMEOUT_S
from celery_wheel.compat.publishing import redis_channel, sqs_channel
from celery_wheel.settings import Settings
from celery_wheel.settings.pools import DEFAULT_POOL, Pool, pool_queues

MAX_PRIORITY = 9
# Quorum queues from RabbitMQ 4.0 favour 5 and above, and take an unset priority for 4.
_AMQP_NUMBERS = (9, 7, 4, 0)
_REDIS_STEPS = (0, 3, 6, 9)
_NOT_FOUND = "404"


@dataclass(frozen=True)
class QueueState:
    """What the broker says of a pool's queue.

    `consumers` is None where the broker does not know. A worker with no free slot is not counted.
    """

    pool: str
    queue: str
    depth: int
    consumers: int | None


class PoolQueue(Queue):  # type: ignore[misc]
    """A pool's queue. One that exists is taken as it is, since RabbitMQ refuses other arguments."""

    def queue_declare(self, nowait: bool = False, passive: bool = False, channel: Any = None) -> Any:
        channel = channel or self.channel
        connection = channel.connection.client
        if connection.transport.driver_type == "amqp" and not passive:
            passive = look_at(connection, self.name) is not None
        return super().queue_declare(nowait=nowait, passive=passive, channel=channel)


def add_pool_queues(app: Celery, queues: Any, pools: Mapping[str, Pool]) -> None:
    """Add the pools' queues to Celery's table. One that the app declares stays, as its other producers expect."""
    own = {getattr(queue, "name", queue) for queue in app.conf.task_queues or ()}
    types = [(queue.queue_arguments or {}).get("x-queue-type") for queue in queues.values()]
    if "quorum" in (app.conf.task_default_queue_type, app.conf.get("task_create_missing_queue_type"), *types):
        arguments: dict[str, Any] = {"x-queue-type": "quorum"}
    else:
        # The type is named because a virtual host's default may be quorum, which refuses `x-max-priority`.
        arguments = {"x-queue-type": "classic", "x-max-priority": queues.max_priority or MAX_PRIORITY}
    for pool, name in pool_queues(pools, app.conf.task_default_queue).items():
        if pool != DEFAULT_POOL and name not in own:
            queue = PoolQueue(name, queues.new_missing(name).exchange, name, queue_arguments=dict(arguments))
            (queues.select_add if name in queues.consume_from else queues.add)(queue)


def priority_numbers(app: Celery) -> dict[PriorityName, int]:
    """Spread the names over the levels that the app's broker keeps apart. Opens no connection."""
    connection = app.connection_for_write()
    if connection.get_transport_cls().driver_type == "redis":
        steps = [
            s for s in connection.transport_options.get("priority_steps", _REDIS_STEPS) if s <= MAX_PRIORITY
        ]
        last = len(PRIORITY_NAMES) - 1
        numbers = [steps[round(rank * (len(steps) - 1) / last)] for rank in range(last + 1)]
    else:
        top = min(app.conf.task_queue_max_priority or MAX_PRIORITY, MAX_PRIORITY)
        numbers = [round(number * top / MAX_PRIORITY) for number in _AMQP_NUMBERS]
    return dict(zip(PRIORITY_NAMES, numbers, strict=True))


def look_at(connection: Connection, queue: str) -> Any:
    """Return a queue's `message_count` and `consumer_count`, or None if the broker has no such queue."""
    if connection.transport.driver_type == "redis":
        count = redis_channel.waiting_count(connection.default_channel, queue)
        return queue_declare_ok_t(queue, count, 0) if count else None
    if connection.transport.driver_type == "sqs" and not sqs_channel.has_queue(
        connection.default_channel, queue
    ):
        return None
    # RabbitMQ closes the channel on which a missing queue was asked for.
    with connection.channel() as channel:
        try:
            return channel.queue_declare(queue=queue, passive=True)
        except ChannelError as error:
            if str(error.reply_code) == _NOT_FOUND:
                return None
            raise


def queue_depth(connection: Connection, queue: str) -> int:
    """Count the messages that wait in a queue, at every priority, but not those that a worker holds."""
    found = look_at(connection, queue)
    return int(found.message_count) if found else 0


def queue_states(app: Celery, settings: Settings) -> list[QueueState]:
    """Return each pool's state, the default pool's last. Raises `BrokerError` if the broker cannot be asked."""
    states = []
    with asking(app) as connection:
        counts_consumers = connection.transport.driver_type == "amqp"
        for pool, queue in pool_queues(settings.pools, app.conf.task_default_queue).items():
            _, depth, consumers = look_at(connection, queue) or (queue, 0, 0)
            states.append(QueueState(pool, queue, depth, consumers if counts_consumers else None))
    return states


@contextmanager
def asking(app: Celery, timeout_s: float = TIMEOUT_S) -> Iterator[Connection]:
    """Open a connection for a question that a person waits on, so it is tried once and not for long.

    An error of the broker inside the block is raised as `BrokerError`.
    """
    try:
        connection = connect(app, timeout_s)
    except Exception as error:
        raise broker_error(app, error) from None
    try:
        yield connection
    except (OperationalError, *_errors_of(connection)) as error:
        # A broker that has failed would not answer a goodbye.
        connection.collect()
        raise broker_error(app, error) from None
    finally:
        connection.release()


def _errors_of(connection: Connection) -> tuple[type[Exception], ...]:
    errors: tuple[type[Exception], ...] = (*connection.connection_errors, *connection.channel_errors)
    return (*errors, sqs_channel.request_error()) if connection.transport.driver_type == "sqs" else errors
