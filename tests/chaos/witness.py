"""A watcher that outlasts the broker's death."""

import json
from contextlib import suppress

from tests.support import Watcher
from tests.support.messages import _message


class Witness(Watcher):
    """The broker keeps each message until it has been noted, so one that is missing was never in the broker."""

    def _consume(self, connection):
        connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        channel, (queue,) = connection.default_channel, self._queues
        queue(channel).declare()
        self._consuming.set()
        if connection.transport.driver_type == "redis":
            self._from_redis(channel, queue.name)
        else:
            self._from_rabbitmq(connection, channel, queue.name)

    def _from_redis(self, channel, queue):
        # Nothing is taken, and new messages come in at the list's head.
        while not self._closing.wait(0.005):
            for text in reversed(channel.client.lrange(queue, 0, -1 - len(self.messages))):
                self.messages.append(_message(channel, queue, json.loads(text)))

    def _from_rabbitmq(self, connection, channel, queue):
        def note(raw):
            self.messages.append(_message(channel, queue, raw))
            channel.basic_ack(raw.delivery_tag)

        channel.basic_consume(queue, callback=note)
        while not self._closing.is_set():
            with suppress(TimeoutError):
                connection.drain_events(timeout=0.2)
