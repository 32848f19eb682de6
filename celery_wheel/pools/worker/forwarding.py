"""Passes on a pool's task that a producer without `Wheel(app)` left in the default queue."""

import logging
from functools import partial
from typing import Any

from celery import bootsteps

from celery_wheel.base.errors import BrokerError, ConfigError
from celery_wheel.broker.address import make_address
from celery_wheel.broker.message import Message
from celery_wheel.broker.publisher import Publisher
from celery_wheel.broker.routing import PINNED_HEADER
from celery_wheel.compat.worker.consumer import Handler, intercept_messages
from celery_wheel.pools.worker.member import member_of
from celery_wheel.settings.pools import DEFAULT_POOL

logger = logging.getLogger(__name__)

_RETRY_S = 1.0


class Forwarding(bootsteps.StartStopStep):  # type: ignore[misc]
    """The step of Celery's consumer that forwards. A body goes on as it came, so its signature still holds."""

    def include_if(self, consumer: Any) -> bool:
        member = member_of(consumer.controller)
        queues = (*consumer.app.amqp.queues.consume_from, *(member.helped if member else ()))
        return consumer.app.conf.task_default_queue in queues

    def create(self, consumer: Any) -> None:
        self._consumer = consumer
        self._app = consumer.app
        self._publisher = Publisher(self._app, waits_out_alarms=False)
        self._mentioned: set[str | None] = set()
        consumer.controller.wheel_intake.may_be_forwarded = self._is_misplaced
        intercept_messages(consumer, self._receive)

    def shutdown(self, consumer: Any) -> None:
        self._publisher.close()

    def _receive(self, handle: Handler, delivery: Any) -> None:
        try:
            message = self._rerouted(delivery)
        except Exception as error:
            # Its producer would have refused it. It may be meant for a sandbox, so it does not run here.
            self._consumer.on_invalid_task(None, delivery, error)
            return
        if message is None:
            handle(delivery)
        else:
            self._forward(delivery, message)

    def _is_misplaced(self, delivery: Any) -> bool:
        """Whether a pool's task was sent to the default queue, and not on purpose."""
        amqp, headers = self._app.amqp, delivery.headers or {}
        name, here = headers.get("task"), amqp.default_queue
        if name is None or headers.get(PINNED_HEADER):
            return False
        if delivery.delivery_info.get("routing_key") not in (here.name, here.routing_key):
            return False
        try:
            return bool(amqp.wheel_routing.pool_of_task(name) != DEFAULT_POOL)
        except (ConfigError, TypeError):
            return True  # Routing it raises the same error, which `_receive` reports.

    def _rerouted(self, delivery: Any) -> Message | None:
        """The message as a producer with routing would have sent it, unless that is to here."""
        if not self._is_misplaced(delivery):
            return None
        amqp = self._app.amqp
        name, here = delivery.headers["task"], amqp.default_queue
        task = self._app.tasks.get(name)
        args, kwargs, _ = delivery.decode()
        # Kombu writes 0 for a priority that was not given.
        priority = delivery.properties.get("priority") or getattr(task, "priority", None)
        options = {"queue": getattr(task, "queue", None), "priority": priority}
        route = amqp.router.route(options, name, args, kwargs, task)
        queue = route.get("queue", here)
        if queue.name == here.name:
            return None
        delivery.properties["priority"] = route.get("priority")
        message = Message.from_delivery(delivery, self._app).with_headers(**route.get("headers", {}))
        return message._replace(address=make_address("", queue.name, [queue]))

    def _forward(self, delivery: Any, message: Message) -> None:
        try:
            refusal = self._publisher.send([self._publisher.prepare([message])]).get(0)
        except BrokerError as error:
            refusal = str(error)
        if refusal:
            logger.error("%r could not be passed on, and will be tried again. %s", message, refusal)
            requeue = partial(
                delivery.reject_log_error, logger, self._consumer.connection_errors, requeue=True
            )
            self._consumer.timer.call_after(_RETRY_S, self._consumer.call_soon, (requeue,))
            return
        delivery.ack()
        if message.task_name not in self._mentioned:
            self._mentioned.add(message.task_name)
            logger.warning(
                "Task %s came to the default queue, and was passed on to %s. "
                "Create Wheel(app) in the process that sends it, so that it goes there directly.",
                message.task_name,
                message.queue,
            )
