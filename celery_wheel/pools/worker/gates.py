"""Lets a set number of messages in from the broker. This is where pools reach into kombu's private parts.

Celery's prefetch counts unacknowledged messages. Most tasks are acknowledged as they start, so it cannot
say "only for a free slot", and zero means no limit.
"""

from typing import Any, Protocol

from amqp.exceptions import ConsumerCancelled, NotFound
from kombu.transport import virtual


class Gate(Protocol):
    def admit(self, count: int) -> None:
        """Let in up to this many messages. Once one has come, admit none before admitting more."""

    def give_back(self, messages: list[Any]) -> None:
        """Return messages to the head of their queue, in their order."""


def take_over(consumer: Any) -> Gate | None:
    """Replace the prefetch of Celery's consumer with a gate, if there is one for its broker."""
    driver = consumer.connection.transport.driver_type
    if driver not in ("amqp", "redis"):
        return None
    consumer.qos.callback = lambda prefetch_count: None
    consumer.task_consumer.qos(prefetch_count=0, apply_global=consumer.qos_global)
    return (RabbitGate if driver == "amqp" else RedisGate)(consumer.task_consumer)


def wake(hub: Any) -> None:
    """Kombu's loop goes to sleep on a call that one of its own calls asked for, unless it is woken."""
    hub._waker.wake()


class RabbitGate:
    """Subscribes for one batch at a time, and cancels before an acknowledgement can call for more."""

    def __init__(self, task_consumer: Any) -> None:
        self._consumer = task_consumer
        # Celery's loop makes the first subscription.
        self._consumer.qos(prefetch_count=1)
        self._prefetch = self._credit = 1

    def admit(self, count: int) -> None:
        if count < self._credit or not count:
            self._credit = 0
            # What is already on its way is delivered before this returns.
            self._consumer.cancel()
        if count and not self._credit:
            # A slightly smaller batch costs less than the round trip that would change its size.
            if not count - count // 8 <= self._prefetch <= count:
                self._consumer.qos(prefetch_count=count)
                self._prefetch = count
            self._credit = self._prefetch
            try:
                self._consumer.consume()
            except NotFound as error:
                # What a standing subscription gets when its queue is deleted. Celery then declares it anew.
                raise ConsumerCancelled(str(error)) from error

    def give_back(self, messages: list[Any]) -> None:
        for message in messages:
            message.requeue()


class RedisGate:
    """Kombu pops one message at a time, and asks `can_consume` before each."""

    def __init__(self, task_consumer: Any) -> None:
        self._channel = task_consumer.channel
        self._channel.qos.can_consume = self._can_consume
        self._credit = 0

    def admit(self, count: int) -> None:
        self._credit = count

    def give_back(self, messages: list[Any]) -> None:
        # `requeue` would put them at the tail. In one transaction, a waiting pop gets the first of them.
        channel = self._channel
        with channel.qos.pipe_or_acquire() as transaction:
            for message in reversed(messages):
                source = message.delivery_info
                channel.qos._remove_from_indices(message.delivery_tag, transaction)
                channel._do_restore_message(
                    message._raw, source["exchange"], source["routing_key"], transaction
                )
            transaction.execute()
        for message in messages:
            virtual.QoS.ack(channel.qos, message.delivery_tag)

    def _can_consume(self) -> bool:
        # A pop under way must be read: until then its message exists only in the socket.
        return self._credit > 0 or bool(self._channel._in_poll)
