"""Turns a finished message into a row."""

from celery_wheel.broker.message import Message
from celery_wheel.broker.routing import name_of_priority
from celery_wheel.client.context import Context
from celery_wheel.core.errors import InvalidError
from celery_wheel.core.priority import rank_of
from celery_wheel.core.text import check_name, fit_name
from celery_wheel.store.delays import LARGEST_MESSAGE_BYTES, NewRun


def run_of(context: Context, message: Message, id: str, due_us: int) -> NewRun:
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
    task = check_name(message.task_name, "task")
    return NewRun(id, int(id[-2:], 16), rank, due_us, task, task_id, fit_name(message.queue), stored)
