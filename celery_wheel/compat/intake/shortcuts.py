"""Saves system calls in each turn of the consumer's loop. The benchmark `pools_rate` shows the gain.

Once the broker's round trips are gone, these are most of what an empty task costs the worker's main process.
"""

import inspect
import select
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.concurrency.asynpool import AsynPool

_TICK_EVERY_S = 0.02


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


def read_ends_with_starts(consumer: Any) -> None:
    """Have the loop read two messages from a child when both are there, as a short task's start and end are.

    Celery reads one in each turn, and registers the pipe with the poller again after it.
    """
    hub, pool = consumer.hub, getattr(consumer.pool, "_pool", None)
    if not isinstance(pool, AsynPool) or "_recv_message" in vars(handler := pool._result_handler):
        return
    make_reader, receive = handler._make_process_result, handler._recv_message

    def is_between_messages(fd: int) -> bool:
        return bool(hub.readers.get(fd) == (handler.handle_event, (fd,)))

    def add_reader_if_new(fd: int, *callback: Any) -> None:
        if not is_between_messages(fd):
            hub.add_reader(fd, *callback)

    def read_up_to_two(read: Callable[[int], object], fd: int) -> None:
        read(fd)
        if is_between_messages(fd) and _is_readable(fd):
            read(fd)

    handler._recv_message = lambda _add_reader, *rest: receive(add_reader_if_new, *rest)
    handler._make_process_result = lambda hub: partial(read_up_to_two, make_reader(hub))


def _is_readable(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))


def skip_needless_polling_calls(consumer: Any) -> Callable[[], None]:
    """Stop the loop from repeating in every turn what changes nothing. Returns a function that undoes this.

    The pool removes writers that are not there. kombu's Redis transport registers all its sockets again, which is
    urgent only when it has a BRPOP to send.
    """
    hub, channel = consumer.hub, consumer.task_consumer.channel
    remove_writer = hub.remove_writer
    redis_ticks = {tick for tick in hub.on_tick if _polls_redis(tick, consumer.connection.transport)}
    tick_at_s = 0.0

    def remove_writer_if_known(fd: Any) -> None:
        if fd in hub.writers or not isinstance(fd, int):
            remove_writer(fd)

    def tick_if_needed() -> None:
        nonlocal tick_at_s
        if (now_s := time.monotonic()) >= tick_at_s or channel.qos.can_consume():
            tick_at_s = now_s + _TICK_EVERY_S
            for tick in redis_ticks:
                tick()

    def undo() -> None:
        hub.remove_writer = remove_writer
        # The next connection brings a tick of its own.
        hub.on_tick.discard(tick_if_needed)

    hub.remove_writer = remove_writer_if_known
    if redis_ticks:
        hub.on_tick.difference_update(redis_ticks)
        hub.on_tick.add(tick_if_needed)
    return undo


def _polls_redis(tick: Any, transport: Any) -> bool:
    """Whether this is the function that kombu's Redis transport gave the loop. kombu keeps no reference to it."""
    if transport.driver_type != "redis" or getattr(tick, "__module__", "") != "kombu.transport.redis":
        return False
    return inspect.getclosurevars(tick).nonlocals.get("cycle") is transport.cycle
