"""Publish one message at a time, through any transport that kombu has."""

from collections.abc import Callable, Sequence
from typing import Any

from kombu import Producer
from kombu.exceptions import ChannelError
from kombu.transport.virtual import NotEquivalentError

from celery_wheel.broker.links.link import Link, Parcel, RefusedError, now_us, refusal
from celery_wheel.broker.message import Message


class KombuLink(Link[Message]):
    def __init__(self, app: Any, connect: Callable[[], Any]) -> None:
        super().__init__(app, connect)
        self._channel = self._connection.default_channel
        self._producer = Producer(self._channel, auto_declare=False)

    @staticmethod
    def encode(message: Message) -> Message:
        return message

    def send(self, parcels: Sequence[Parcel]) -> dict[int, str]:
        outgoing, refused = self._admit(parcels)
        for index, message in outgoing:
            try:
                self._publish(message)
            except ChannelError as error:
                if message.is_task:
                    refused[index] = refusal(message.address, error)
        return refused

    def ping(self) -> None:
        """kombu has no request that every transport answers, so this proves only that a channel opens."""
        self._connection.channel().close()

    def _declare_entity(self, entity: Any) -> None:
        try:
            entity.declare(channel=self._channel)
        except (ChannelError, NotEquivalentError) as error:
            raise RefusedError(error) from None

    def _publish(self, message: Message) -> None:
        ttl_ms = message.ttl_ms_at(now_us())
        self._producer.publish(
            message.body,
            exchange=message.address.exchange,
            routing_key=message.address.routing_key,
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            priority=message.priority,
            headers=message.headers,
            expiration=None if ttl_ms is None else ttl_ms / 1000,
            **message.properties,
        )
