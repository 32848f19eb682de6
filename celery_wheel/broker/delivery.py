"""Undoes what the broker and kombu did to a message on its way to a worker."""

import re
from collections.abc import Iterable
from typing import Any

from kombu.common import Broadcast
from kombu.compression import compress
from kombu.transport.native_delayed_delivery import MAX_NUMBER_OF_BITS_TO_USE
from kombu.transport.virtual.exchange import TopicExchange

from celery_wheel.base.errors import InvalidError
from celery_wheel.broker.address import Address, make_address

# Native delayed delivery spells the delay in binary at the start of the routing key.
_DELAY_PREFIX = re.compile(rf"^(?:[01]\.){{{MAX_NUMBER_OF_BITS_TO_USE}}}")
_BROKERS_HEADER = re.compile(r"redelivered|x-(?:death|delivery-count|acquired-count|(?:first|last)-death-.*)")
# RabbitMQ refuses a `user_id` that is not the publisher's own.
_NOT_RELAYED = frozenset(("application_headers", "content_type", "content_encoding", "user_id"))


def body_as_sent(delivery: Any) -> Any:
    """Return the body, compressed again if kombu has decompressed it."""
    if delivery.errors:
        raise InvalidError("The message cannot be relayed, because its body could not be read.", "message")
    method = delivery.headers.get("compression")
    return compress(delivery.body, method)[0] if method else delivery.body


def headers_as_sent(delivery: Any) -> dict[str, Any]:
    """Return the headers without those in which the broker noted this delivery."""
    return {name: value for name, value in delivery.headers.items() if not _BROKERS_HEADER.fullmatch(name)}


def properties_as_sent(delivery: Any) -> dict[str, Any]:
    """Return the properties that another publisher may send."""
    return {name: value for name, value in delivery.properties.items() if name not in _NOT_RELAYED}


def reaches_many(exchange: str | None, routing_key: str | None, queues: Any) -> bool:
    """Whether the app means a message with this address to run more than once."""
    found = _bound(queues.values(), exchange, routing_key or "") if exchange else []
    return len(found) > 1 or any(queue.exchange and queue.exchange.type == "fanout" for queue in found)


def source_queue(delivery: Any, queues: Any) -> Address:
    """Return the address of the queue that a delivery came from, or raise `InvalidError` if it cannot be told.

    It names the queue itself, because through its exchange other bound queues would get a second copy.
    """
    delivery_info = delivery.delivery_info
    exchange = delivery_info.get("exchange")
    routing_key, delayed = _DELAY_PREFIX.subn("", delivery_info.get("routing_key") or "")
    if not exchange:
        return make_address("", routing_key, [queues[routing_key]] if routing_key in queues else [])
    # A delayed message arrives under the name of the exchange that held it.
    through = None if delayed else exchange
    found = _bound(queues.consume_from.values(), through, routing_key)
    if len(found) != 1 or isinstance(found[0], Broadcast):
        raise InvalidError(
            f"The message from exchange {exchange!r} with routing key {routing_key!r} cannot be relayed, "
            "because it does not belong to exactly one of this worker's lasting queues.",
            "queue",
        )
    return make_address("", found[0].name, found)


def _bound(queues: Iterable[Any], exchange: str | None, routing_key: str) -> list[Any]:
    return [
        queue
        for queue in queues
        if any(_matches(binding, exchange, routing_key) for binding in (queue, *queue.bindings))
    ]


def _matches(binding: Any, exchange: str | None, routing_key: str) -> bool:
    if not binding.exchange or exchange not in (None, binding.exchange.name):
        return False
    if binding.exchange.type == "direct":
        return bool(binding.routing_key == routing_key)
    if binding.exchange.type == "topic":
        return bool(re.match(TopicExchange(None).key_to_pattern(binding.routing_key), routing_key))
    return True
