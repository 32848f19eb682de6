"""Raw messages from a queue, on either broker, with no worker in between."""

import threading
import time
from dataclasses import dataclass
from datetime import datetime

import kombu
from amqp import NotFound

from tests.support.waiting import wait_for


@dataclass(frozen=True)
class Message:
    queue: str
    arrived_at: float  # As time.time(), when it was read.
    raw: kombu.Message

    @property
    def headers(self):
        return self.raw.headers

    @property
    def properties(self):
        return self.raw.properties

    @property
    def id(self):
        return self.headers["id"]

    @property
    def task(self):
        return self.headers["task"]

    @property
    def args(self):
        return self.raw.decode()[0]

    @property
    def kwargs(self):
        return self.raw.decode()[1]

    @property
    def due_at(self):
        """The `wheel_due_at` header, as time.time() would give it."""
        return datetime.fromisoformat(self.headers["wheel_due_at"].replace("Z", "+00:00")).timestamp()


def drain(broker_url, queue="celery", **transport_options):
    """Take all that waits in `queue`, in the order a worker would get it. A missing queue is empty."""
    messages = []
    with kombu.Connection(broker_url, transport_options=transport_options) as connection:
        channel = connection.default_channel
        try:
            while raw := channel.basic_get(queue, no_ack=True):
                messages.append(_message(channel, queue, raw))
        except NotFound:
            pass
    return messages


class Watcher:
    """Consumes queues in a thread, and notes in `messages` when each message came. It outlasts outages.

    A queue is a name, which is declared as Celery declares it by default, or a `kombu.Queue`.
    """

    def __init__(self, broker_url, *queues, **transport_options):
        self.messages = []
        self._connection = kombu.Connection(broker_url, transport_options=transport_options)
        self._queues = [
            kombu.Queue(queue, kombu.Exchange(queue), queue) if isinstance(queue, str) else queue
            for queue in queues or ["celery"]
        ]
        self._consuming = threading.Event()
        self._closing = threading.Event()
        self._error = None
        self._thread = threading.Thread(target=self._run, name="watcher", daemon=True)
        self._thread.start()
        if not self._consuming.wait(60):
            self.close()
            raise RuntimeError("The watcher could not start consuming.") from self._error

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def wait(self, count=1, timeout=60):
        """Wait until `count` messages have come, and return all that have."""
        __tracebackhide__ = True
        try:
            wait_for(lambda: len(self.messages) >= count, timeout)
        except AssertionError:
            message = f"Waited {timeout} s for {count} messages; {len(self.messages)} came."
            raise AssertionError(message) from self._error
        return list(self.messages)

    def close(self):
        self._closing.set()
        self._thread.join(5)  # No longer, for the broker may be frozen.

    def _run(self):
        while not self._closing.is_set():
            connection = self._connection.clone()
            try:
                self._consume(connection)
                connection.release()
            except connection.connection_errors + connection.channel_errors as error:
                self._error = error
                connection.collect()
                self._closing.wait(0.1)

    def _consume(self, connection):
        connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        channel = connection.default_channel
        for queue in self._queues:
            queue(channel).declare()
            channel.basic_consume(
                queue.name,
                no_ack=True,
                consumer_tag=queue.name,
                callback=lambda raw, name=queue.name: self.messages.append(_message(channel, name, raw)),
            )
        self._consuming.set()
        while not self._closing.is_set():
            try:
                connection.drain_events(timeout=0.2)
            except TimeoutError:
                continue


def _message(channel, queue, raw):
    arrived_at = time.time()
    return Message(
        queue, arrived_at, raw if isinstance(raw, kombu.Message) else channel.message_to_python(raw)
    )
