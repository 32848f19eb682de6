"""Saves system calls in each turn of the consumer's loop. The benchmark `pools_rate` shows the gain.

Once the broker's round trips are gone, these are most of what an empty task costs the worker's main process.
"""

import select
from collections.abc import Callable
from typing import Any

from celery.concurrency.asynpool import AsynPool


def task_writer(consumer: Any) -> Callable[[], None]:
    """Return a function that writes the pool's waiting tasks to its idle children, for the loop to call.

    Celery would first ask the poller whether their pipes are writable, which an idle child's always is.
    """
    hub, pool = consumer.hub, getattr(consumer.pool, "_pool", None)
    if not isinstance(pool, AsynPool):
        return lambda: None

    def write() -> None:
        if pool.outbound_buffer and (idle := pool._all_inqueues - pool._busy_workers - pool._active_writes):
            for job, _ in zip(pool.outbound_buffer, idle, strict=False):
                _join_header_and_body(job)
            hub.consolidate_callback(list(idle))

    return write


def _join_header_and_body(job: Any) -> None:
    """Sent apart, each wakes the child. Celery stops writing after the header, and a pipe takes this much whole."""
    header, body, size = job._payload
    if size and len(header) + size <= select.PIPE_BUF:
        job._payload = memoryview(bytes(header) + bytes(body)), body, 0


def skip_needless_polling_calls(consumer: Any) -> Callable[[], None]:
    """Stop the loop from registering the same Redis sockets, and removing absent writers, in every turn.

    kombu's Redis transport registers a new socket with the poller itself. Returns a function that undoes this.
    """
    hub = consumer.hub
    add, remove_writer = hub.add, hub.remove_writer
    transport = consumer.connection.transport
    on_readable = transport.on_readable if transport.driver_type == "redis" else None

    def add_unless_known(
        fd: Any, callback: Any, flags: int, args: Any = (), consolidate: bool = False
    ) -> None:
        if not (on_readable and callback == on_readable and hub.readers.get(fd) == (callback, args)):
            add(fd, callback, flags, args, consolidate)

    def remove_writer_if_known(fd: Any) -> None:
        if fd in hub.writers or not isinstance(fd, int):
            remove_writer(fd)

    def undo() -> None:
        hub.add, hub.remove_writer = add, remove_writer

    hub.add, hub.remove_writer = add_unless_known, remove_writer_if_known
    return undo
