"""Has Celery build one task's message, turns that into a run, and reads it back when the run is sent."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.ids import partition_in
from celery_wheel.base.priority import rank_of
from celery_wheel.base.text import check_name, fit_name
from celery_wheel.broker.message import Message
from celery_wheel.broker.recorder import Recorder
from celery_wheel.broker.routing import name_of_priority
from celery_wheel.context import Context
from celery_wheel.runs.rules.record import RunRecord

T = TypeVar("T")

LARGEST_MESSAGE_BYTES = 1_000_000


class MessageCapturer(threading.local):
    """Catches the message of a call in place of publishing it. Each thread gets a recorder of its own."""

    def __init__(self, app: Any, follow_results: bool) -> None:
        self._recorder = Recorder(app, follow_results)

    def build(self, send: Callable[..., T], *args: Any, **options: Any) -> tuple[Message, T]:
        """Return the message that `send` would publish, and what it returns."""
        with self._recorder.record(held=True) as messages:
            returned = send(*args, **options | {"producer": self._recorder.producer})
        tasks = [message for message in messages if message.is_task]
        if len(tasks) != 1:
            raise InvalidError(
                f"The task's apply_async sent {len(tasks)} messages through the producer that it was given, "
                "and a delay holds exactly one. Pass `producer` on in the override.",
                "signature",
            )
        return tasks[0], returned


def run_of(context: Context, message: Message, id: str, due_us: int, **fields: Any) -> RunRecord:
    """Make the waiting run that holds a finished message. `fields` are further fields of the record."""
    stored = message.to_bytes()
    if len(stored) > LARGEST_MESSAGE_BYTES:
        raise InvalidError(
            f"The message of {message.task_name} takes {len(stored):,} bytes, and the limit is "
            f"{LARGEST_MESSAGE_BYTES:,}. Pass an id, and let the task load the data.",
            "args",
        )
    return RunRecord(
        id=id,
        partition=partition_in(id),
        # Kombu writes 0 for a priority that was not given.
        rank=rank_of(name_of_priority(context.app, message.priority) if message.priority else None),
        attempt=0,
        due_us=due_us,
        next_check_us=due_us,
        task=check_name(message.task_name, "task"),
        task_id=None if message.task_id == id else check_name(message.task_id, "task_id"),
        queue=fit_name(message.queue),
        message=stored,
        **fields,
    )


def stored_message(run: RunRecord, now_us: int) -> Message:
    """Return a run's stored message as it is to be sent now. Raises `InvalidError` if it cannot be read.

    An `expires` in seconds counts again for each retry and replay. One that was given as a time still bounds
    the retries, but not a replay, which a person has asked for.
    """
    message = Message.from_bytes(run.message or b"")
    if message.expires_us is None:
        return message
    if run.attempt and run.retry_attempt != run.attempt and message.can_retime:
        if run.expires_after_us is not None:
            from_us = max(now_us, run.next_check_us or 0)
            message = message.retimed(from_us + run.expires_after_us - message.expires_us, eta=False)
        elif run.replayed_attempt is not None:
            message = message.with_headers(expires=None)
    # RabbitMQ would drop it in silence once it had expired. A worker reports that, as Celery does.
    return message._replace(expires_us=None, ttl_ms=None)
