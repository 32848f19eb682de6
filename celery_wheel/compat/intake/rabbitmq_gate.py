"""Lets messages in from RabbitMQ one batch at a time."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from amqp.exceptions import ConsumerCancelled, NotFound
from celery.utils.quorum_queues import detect_quorum_queues

from celery_wheel.compat.intake.gate import Ask

_SOURCE = "wheel_queue"


class RabbitGate:
    """Subscribes for one batch, and cancels before an acknowledgement can call for more.

    Only the pools' queues are treated so. Any other, such as that of `worker_direct`, keeps a standing
    subscription with Celery's prefetch, since cancelling it would delete an auto-deleting queue.
    """

    def __init__(self, consumer: Any, own: str, helped: Collection[str]) -> None:
        self._consumer, self._own, self._gated = consumer.task_consumer, own, {own, *helped}
        self._channel = self._consumer.channel
        self._standing_prefetch = consumer.initial_prefetch_count
        self._prefetch = 0
        self._subscribed: list[str] = []
        self._has_delivered = False
        # A quorum queue counts each return as a failed delivery, and drops a message that passes its limit.
        self.can_fetch_ahead = not detect_quorum_queues(consumer.app, "amqp")[0]

        consumer.qos.callback(prefetch_count=0)
        consumer.qos.callback = lambda prefetch_count: None
        self._consumer.consume = self._consume_other_queues

    def admit(self, asks: Sequence[Ask]) -> None:
        try:
            if self._has_delivered:
                # More can arrive while this waits, so the caller has to count again.
                self._cancel()
            elif self._subscribed or asks:
                self._subscribe_for(asks)
        except NotFound as error:
            # This is what a standing subscription gets when its queue is deleted. Celery then declares it anew.
            raise ConsumerCancelled(str(error)) from error

    def queue_of(self, message: Any) -> str | None:
        queue: str | None = message.delivery_info.get(_SOURCE)
        return queue

    def give_back(self, messages: Sequence[Any]) -> None:
        self._cancel()
        for message in messages:
            message.requeue()

    def flush(self) -> None:
        """Do nothing. Each acknowledgement is written as it is made, and has no reply to wait for."""

    def close(self) -> None:
        self._cancel()

    def _subscribe_for(self, asks: Sequence[Ask]) -> None:
        wanted = [(ask.queue or self._own, ask.up_to) for ask in asks]
        wanted = [(queue, up_to) for queue, up_to in wanted if queue in self._consumer._queues]
        queues = sorted({queue for queue, _ in wanted})
        # Subscriptions cannot rank queues, so with several they only wait for the first message.
        count = max(up_to for _, up_to in wanted) if len(queues) == 1 else 1
        if self._subscribed:
            if queues == self._subscribed and count >= self._prefetch:
                return
            self._cancel()
        if not queues or (len(queues) > 1 and self._get_in_order(wanted)):
            return
        # A slightly smaller batch costs less than the round trip that would change its size.
        if not count - count // 8 <= self._prefetch <= count:
            self._set_prefetch(count)
        self._subscribed = queues
        for name in queues:
            queue = self._consumer._queues[name]
            queue.consume(self._consumer._add_tag(queue), partial(self._on_delivery, name), no_ack=False)

    def _get_in_order(self, wanted: Sequence[tuple[str, int]]) -> int:
        count = 0
        for queue, up_to in wanted:
            while count < up_to and (raw := self._channel.basic_get(queue)) is not None:
                count += 1
                self._deliver(queue, raw)
        return count

    def _cancel(self) -> None:
        """What is already on its way is delivered before this returns."""
        while self._subscribed:
            if tag := self._consumer._active_tags.pop(self._subscribed.pop(), None):
                self._channel.basic_cancel(tag)
        self._has_delivered = False

    def _on_delivery(self, queue: str, raw: Any) -> None:
        self._has_delivered = True
        self._deliver(queue, raw)

    def _deliver(self, queue: str, raw: Any) -> None:
        raw.delivery_info[_SOURCE] = queue
        if raw.delivery_info["redelivered"] and "x-delivery-count" in (raw.headers or ()):
            # The virtual host made it a quorum queue, which the app's settings do not show.
            self.can_fetch_ahead = False
        self._consumer._receive_callback(raw)

    def _consume_other_queues(self, no_ack: bool | None = None) -> None:
        for queue in self._consumer.queues:
            if queue.name not in self._gated:
                self._set_prefetch(self._standing_prefetch)
                self._consumer._basic_consume(queue, no_ack=no_ack, nowait=False)

    def _set_prefetch(self, count: int) -> None:
        """It applies to the subscriptions that are made from now on."""
        self._consumer.qos(prefetch_count=count)
        self._prefetch = count
