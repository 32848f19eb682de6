"""Has Celery build one task's message, and turns that into a row."""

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
from celery_wheel.runs.sql.delays import LARGEST_MESSAGE_BYTES, NewRun

T = TypeVar("T")


class Builder(threading.local):
    """Each thread gets a recorder of its own."""

    def __init__(self, app: Any, follow_results: bool) -> None:
        self._recorder = Recorder(app, follow_results)

    def build(self, send: Callable[..., T], *args: Any, **options: Any) -> tuple[Message, T]:
        """The message that `send` would publish, and what it returns."""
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


def run_of(
    context: Context, message: Message, id: str, due_us: int, policy: str = "{}", key: str | None = None
) -> NewRun:
    stored = message.to_bytes()
    if len(stored) > LARGEST_MESSAGE_BYTES:
        raise InvalidError(
            f"The message of {message.task_name} takes {len(stored):,} bytes, and the limit is "
            f"{LARGEST_MESSAGE_BYTES:,}. Pass an id, and let the task load the data.",
            "args",
        )
    # Kombu writes 0 for a priority that was not given.
    rank = rank_of(name_of_priority(context.app, message.priority) if message.priority else None)
    task_id = None if message.task_id == id else check_name(message.task_id, "task_id")
    task, queue = check_name(message.task_name, "task"), fit_name(message.queue)
    return NewRun(id, partition_in(id), rank, due_us, task, task_id, queue, stored, None, policy, key)
