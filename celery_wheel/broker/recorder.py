"""Lets Celery build messages, and keeps them instead of sending them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kombu.exceptions import EncodeError

from celery_wheel.base.errors import InvalidError
from celery_wheel.broker.address import make_address
from celery_wheel.broker.links import amqp_frames as frames
from celery_wheel.broker.message import Message
from celery_wheel.compat.publishing import recording


class UnserializableError(InvalidError, EncodeError):  # type: ignore[misc]
    """A task's arguments cannot be serialized. It is kombu's error too, which callers already catch."""


class Recorder:
    """Collects the messages that Celery builds. Use one recorder for each thread.

    Pass `.producer` as `producer=` inside a `record()` block. Sends that are not given it go out at once, as
    usual. Without `follow_results`, the result backend does not listen for the recorded tasks' results; workers
    store them all the same.
    """

    def __init__(self, app: Any, follow_results: bool) -> None:
        recording.hook_celery()
        self._app = app
        self._follow_results = follow_results
        self.producer = _RecordingProducer(app.connection_for_write())

    @contextmanager
    def record(self, held: bool = False, ahead_s: float = 0) -> Iterator[list[Message]]:
        """Collect what is published, events included.

        With `held`, the caller will itself wait for any `eta`, so RabbitMQ's delay queues are not used.
        A `task-sent` event is dated `ahead_s` from now, for a caller that will send it then.
        """
        recording.hook_backend(self._app.backend)
        outer = recording.current.recording, self.producer.messages, self.producer.ahead_s
        messages: list[Message] = []
        recording.current.recording = recording.Recording(self.producer, self._follow_results, held)
        self.producer.messages, self.producer.ahead_s = messages, ahead_s
        try:
            yield messages
        finally:
            recording.current.recording, self.producer.messages, self.producer.ahead_s = outer


def is_recording(producer: object) -> bool:
    """Whether a send with this `producer=` is being recorded. Inside a chain or chord, that can be None."""
    return isinstance(producer or recording.canvas_producer(), _RecordingProducer)


class _RecordingProducer(recording.CapturingProducer):
    """A producer that appends each message to `messages`."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection, auto_declare=False)
        self.messages: list[Message] | None = None
        self.ahead_s = 0.0
        self._for_amqp = connection.transport.driver_type == "amqp"
        self._payload: object = None

    def publish(self, body: object, *args: Any, **options: Any) -> None:
        options["retry"] = False
        if self.ahead_s and isinstance(body, dict) and body.get("type") == "task-sent":
            body = {**body, "timestamp": body["timestamp"] + self.ahead_s}
        self._payload = body
        try:
            super().publish(body, *args, **options)
        except EncodeError as error:
            raise UnserializableError(
                f"The task's arguments cannot be serialized: {error}. "
                "Pass plain values, or choose another serializer.",
                "args",
            ) from error
        finally:
            self._payload = None

    def capture(self, sent: recording.Publication) -> None:
        if self.messages is None:
            raise RuntimeError("A recorder's producer was used outside its record() block.")
        properties = sent.properties
        if self._for_amqp:
            properties = {name: value for name, value in properties.items() if name in frames.PROPERTIES}
        message = Message.build(
            make_address(sent.exchange, sent.routing_key, sent.declare),
            body=sent.body,
            content_type=sent.content_type,
            content_encoding=sent.content_encoding,
            priority=sent.priority,
            headers=sent.headers,
            properties=properties,
            payload=self._payload,
        )
        if self._for_amqp:
            frames.check(message)
        self.messages.append(message)
