"""Finds what in the broker or its settings would keep messages from arriving. It changes nothing there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple
from uuid import uuid4

from amqp import Message
from amqp.exceptions import AccessRefused, ChannelError
from celery import Celery
from kombu import Connection, Queue

from celery_wheel.base.errors import BrokerError, ConfigError
from celery_wheel.broker.links.link import TIMEOUT_S
from celery_wheel.broker.queues import PoolQueue, asking
from celery_wheel.broker.routing import install_routing
from celery_wheel.compat.publishing import sqs_channel
from celery_wheel.compat.publishing.amqp_connection import BLOCKED
from celery_wheel.settings import Settings

# For each scheme, the module that kombu needs and the extra that brings it.
_CLIENTS = {
    "redis": ("redis", "celery-wheel[redis]"),
    "sentinel": ("redis", "celery-wheel[redis]"),
    "sqs": ("boto3", "celery[sqs]"),
}
_START_UP_TIMEOUT_S = 1.0


class Problem(NamedTuple):
    """One finding, with its cause and mend. After an error some messages cannot be sent at all."""

    level: Literal["warning", "error"]
    text: str


def check_broker_settings(app: Celery) -> None:
    """Raise `ConfigError` if no broker could be reached with the app's settings. It opens no connection."""
    url = str(app.conf.broker_write_url)
    for scheme, (module, extra) in _CLIENTS.items():
        if url.startswith(scheme) and find_spec(module) is None:
            raise ConfigError(f"broker_url begins with {scheme}, which needs the extra {extra}.")
    try:
        connection = app.connection_for_write()
        connection.get_transport_cls()
    except (ImportError, KeyError) as error:
        raise ConfigError(f"kombu cannot load the transport that broker_url names: {error}.") from None
    if url.startswith("sentinel") and not connection.transport_options.get("master_name"):
        raise ConfigError("broker_url names Sentinel. Add its master_name to broker_transport_options.")


def check_broker_at_start(app: Celery, settings: Settings) -> None:
    """Raise `ConfigError` if the settings cannot work, or the broker would refuse a pool's queue.

    A broker that is down is no reason not to start. Nor is one of the app's own queues, which may be unused.
    """
    check_broker_settings(app)
    if settings.pools and app.connection_for_write().transport.driver_type in ("amqp", "sqs"):
        install_routing(app, settings)
        pool_queues = [queue for queue in app.amqp.queues.values() if isinstance(queue, PoolQueue)]
        with suppress(BrokerError):
            problems = _problems(app, pool_queues, _START_UP_TIMEOUT_S)
            if errors := [problem.text for problem in problems if problem.level == "error"]:
                raise ConfigError(" ".join(errors))


def broker_problems(app: Celery, settings: Settings, timeout_s: float = TIMEOUT_S) -> list[Problem]:
    """Examine the broker for all of the app's queues. Raises `BrokerError` if it cannot be asked."""
    install_routing(app, settings)
    return _problems(app, list(app.amqp.queues.values()), timeout_s)


def _problems(app: Celery, queues: Sequence[Queue], timeout_s: float) -> list[Problem]:
    with asking(app, timeout_s) as connection:
        examine = _EXAMINERS.get(connection.transport.driver_type)
        return list(dict.fromkeys(examine(connection, queues))) if examine else []


def _redis_problems(connection: Connection, _queues: Sequence[Queue]) -> Iterator[Problem]:
    from redis.exceptions import ResponseError  # An optional dependency.

    try:
        info = connection.default_channel.client.info()
    except ResponseError:
        yield Problem(
            "warning",
            "This Redis user may not run INFO, so bursts cannot be kept below maxmemory. Grant it +info.",
        )
        return
    if info.get("role") == "slave":
        yield Problem("error", "broker_url leads to a Redis replica. Name the master, or use sentinel://.")
    if info.get("maxmemory") and (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        yield Problem(
            "warning",
            f"Redis's maxmemory-policy is {policy}, so when it is full it may delete a whole queue. "
            "Set it to noeviction.",
        )


def _sqs_problems(connection: Connection, queues: Sequence[Queue]) -> Iterator[Problem]:
    channel = connection.default_channel
    for queue in queues if channel.predefined_queues else ():
        if not sqs_channel.has_queue(channel, queue.name):
            yield Problem(
                "error",
                f"The queue {queue.name!r} is not among predefined_queues in broker_transport_options. "
                f"Create it in SQS, and add it there as {channel.canonical_queue_name(queue.name)!r}.",
            )


def _rabbitmq_problems(connection: Connection, queues: Sequence[Queue]) -> Iterator[Problem]:
    alarms: list[str] = []
    connection.connection.on_blocked = alarms.append
    try:
        for queue in queues:
            for right, request in _rights_needed(queue).items():
                if _is_denied(connection, request):
                    yield Problem(
                        "error",
                        f"The RabbitMQ user {connection.userid!r} lacks {right}, so no task can be sent to the "
                        f"queue {queue.name!r}. Grant it with `rabbitmqctl set_permissions`.",
                    )
    except TimeoutError:
        if not alarms:
            raise
        connection.collect()
        yield Problem("warning", f"{BLOCKED} Let workers drain its queues, or give it more room.")


def _rights_needed(queue: Queue) -> dict[str, Callable[[Any], object]]:
    """Name each right that sending to the queue takes, with a request that needs it and has no effect.

    AMQP cannot ask for a user's rights, but RabbitMQ checks them before it looks at a request's arguments.
    """
    name, exchange = queue.name, queue.exchange
    is_named = bool(exchange and exchange.name)
    # Celery sends to a direct exchange's queue through the default exchange.
    through = exchange.name if is_named and exchange.type != "direct" else ""
    rights: dict[str, Callable[[Any], object]] = {}
    if not queue.no_declare:
        rights[f"the configure right on the queue {name!r}"] = lambda channel: channel.queue_declare(
            name, durable=True, auto_delete=False, arguments={"x-expires": -1}
        )
    if is_named and not queue.no_declare:
        rights[
            f"the write right on the queue {name!r} or the read right on the exchange {exchange.name!r}"
        ] = lambda channel: channel.queue_unbind(name, exchange.name, str(uuid4()))
        if not (exchange.no_declare or exchange.passive or exchange.name.startswith("amq.")):
            rights[f"the configure right on the exchange {exchange.name!r}"] = lambda channel: (
                channel.exchange_declare(exchange.name, "direct", arguments={"alternate-exchange": 0})
            )
    rights[f"the write right on the exchange {through or 'amq.default'!r}"] = lambda channel: (
        _publish_and_roll_back(channel, through)
    )
    return rights


def _publish_and_roll_back(channel: Any, exchange: str) -> None:
    channel.tx_select()
    channel.basic_publish(Message(b""), exchange, str(uuid4()))
    channel.tx_rollback()


def _is_denied(connection: Connection, request: Callable[[Any], object]) -> bool:
    channel, is_denied = connection.channel(), False
    try:
        request(channel)
    except ChannelError as error:
        is_denied = isinstance(error, AccessRefused)
    channel.close()
    return is_denied


_EXAMINERS = {"amqp": _rabbitmq_problems, "redis": _redis_problems, "sqs": _sqs_problems}
