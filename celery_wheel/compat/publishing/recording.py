"""Makes Celery and kombu hand over the messages that they build, on a thread that is recording.

On other threads the hooks change nothing. tests/unit/broker/test_recorder.py fails when the libraries change.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

from celery import canvas
from celery.app import base
from kombu import Producer, Queue

Chain = canvas._chain
"""The class of every chain. The public `chain` is a subclass, which `a | b` does not make."""


@dataclass(slots=True)
class Publication:
    """What kombu would have given to its channel: a serialized message, and where it is to go."""

    body: bytes | str
    priority: int | None
    content_type: str
    content_encoding: str | None
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str
    routing_key: str
    declare: list[Any]


class CapturingProducer(Producer):  # type: ignore[misc]
    """A producer that runs kombu's own `publish`, which serializes and which tracers wrap, and sends nothing."""

    def capture(self, publication: Publication) -> None:
        """Receive what would have been sent."""
        raise NotImplementedError

    def _publish(
        self,
        body: bytes | str,
        priority: int | None,
        content_type: str,
        content_encoding: str | None,
        headers: dict[str, Any],
        properties: dict[str, Any],
        routing_key: str,
        mandatory: bool,
        immediate: bool,
        exchange: str,
        declare: list[Any],
        *_retrying: object,
    ) -> None:
        if isinstance(properties.get("reply_to"), Queue):
            properties["reply_to"] = properties["reply_to"].name
        self.capture(
            Publication(
                body,
                priority,
                content_type,
                content_encoding,
                headers,
                properties,
                exchange,
                routing_key,
                declare,
            )
        )


@dataclass(slots=True)
class Recording:
    """The state of one `Recorder.record()` block."""

    producer: Any
    follow_results: bool
    held: bool
    inside_canvas: bool = False
    sent_directly: set[str] = field(default_factory=set)


class _Thread(threading.local):
    recording: Recording | None = None


current = _Thread()


def canvas_producer() -> Any:
    """Return the recording producer that was given to the chain or chord now being sent, or None."""
    recording = current.recording
    return recording.producer if recording and recording.inside_canvas else None


@cache
def hook_celery() -> None:
    """Install the hooks in Celery's classes, once for the process."""
    Chain.run = _keeping_the_producer(Chain.run)
    canvas.chord.apply_async = _keeping_the_producer(canvas.chord.apply_async)
    acquire = base.Celery.producer_or_acquire
    detect_quorum_queues = base.detect_quorum_queues

    @wraps(acquire)
    def producer_or_acquire(app: Any, producer: Any = None) -> Any:
        return acquire(app, producer or canvas_producer())

    def detect_unless_held(app: Any, driver_type: str) -> Any:
        # With quorum queues, Celery sends a message that has an eta through RabbitMQ's delay queues.
        recording = current.recording
        return (False, "") if recording and recording.held else detect_quorum_queues(app, driver_type)

    base.Celery.producer_or_acquire = producer_or_acquire
    base.detect_quorum_queues = detect_unless_held


def _keeping_the_producer(send: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the sending of a chain or chord, which accepts `producer=` and then takes one from the pool."""

    @wraps(send)
    def wrapper(*args: Any, **options: Any) -> Any:
        recording = current.recording
        if not recording or recording.inside_canvas or options.get("producer") is not recording.producer:
            return send(*args, **options)
        recording.inside_canvas = True
        try:
            return send(*args, **options)
        finally:
            recording.inside_canvas = False

    return wrapper


def hook_backend(backend: Any) -> None:
    """Spare the result backend its round trips for results that nobody will wait for."""
    if "on_task_call" in vars(backend):
        return
    on_task_call = backend.on_task_call

    def on_call(producer: Any, task_id: str) -> Any:
        recording = current.recording
        if recording is None:
            return on_task_call(producer, task_id)
        if producer is not recording.producer:
            recording.sent_directly.add(task_id)
            return on_task_call(producer, task_id)
        if not recording.follow_results:
            return None
        if not hasattr(backend, "binding"):
            return on_task_call(producer, task_id)
        # The RPC backend declares its reply queue, which takes a real connection.
        with backend.app.producer_pool.acquire(block=True) as connected:
            return on_task_call(connected, task_id)

    backend.on_task_call = on_call
    backend.add_pending_result = _if_followed(backend.add_pending_result)
    backend.remove_pending_result = _if_followed(backend.remove_pending_result)


def _if_followed(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(result: Any, *args: Any, **kwargs: Any) -> Any:
        recording = current.recording
        if recording is None or recording.follow_results or result.id in recording.sent_directly:
            return method(result, *args, **kwargs)
        return result

    return wrapper
