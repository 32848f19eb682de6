"""What the intake needs of Celery's consumer: its loop, its prefetch, and whether the user chose that."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from celery_wheel.compat.intake.shortcuts import (
    read_ends_with_starts,
    skip_needless_polling_calls,
    task_writer,
)
from celery_wheel.compat.worker.consumer import is_shutting_down

Work = Callable[[], float | None]

_DEFAULT_MULTIPLIER = 4
_SHORTEST_DRAIN_S = 0.001


def before_each_poll(consumer: Any, work: Work) -> Callable[[], None]:
    """Have the consumer's loop call `work` whenever it is about to wait. Returns a function that undoes this.

    `work` returns the longest that the loop may then wait, or None for as long as it likes.
    """
    return (_before_hub_polls if consumer.hub else _before_draining)(consumer, work)


def take_shortcuts(consumer: Any) -> Callable[[], None]:
    """Give a loop that has no work to do before its polls the same savings. Returns a function that undoes this."""
    has_use = consumer.hub and consumer.connection.transport.driver_type == "amqp"
    return _before_hub_polls(consumer, lambda: None) if has_use else lambda: None


def _before_draining(consumer: Any, work: Work) -> Callable[[], None]:
    connection, is_hooked = consumer.connection, True
    drain_events = connection.drain_events

    def work_and_drain(timeout: float) -> None:
        # It stays for the whole timeout, since Celery 5.7 waits 0.1 s on another connection between two calls.
        until_s = time.monotonic() + timeout
        while is_hooked and not is_shutting_down() and (left_s := until_s - time.monotonic()) > 0:
            consumer.perform_pending_operations()
            wait_s = work()
            with suppress(socket.timeout):
                drain_events(timeout=max(left_s if wait_s is None else wait_s, _SHORTEST_DRAIN_S))

    def undo() -> None:
        nonlocal is_hooked
        is_hooked, connection.drain_events = False, drain_events

    connection.drain_events = work_and_drain
    return undo


def _before_hub_polls(consumer: Any, work: Work) -> Callable[[], None]:
    # `on_tick` is the public hook, but has no order. This comes after the acknowledgements that `call_soon` makes,
    # and before the ticks in which the pool writes its tasks and the transport sends its BRPOP.
    hub = consumer.hub
    fire_timers, write_tasks = hub.fire_timers, task_writer(consumer)
    read_ends_with_starts(consumer)
    stop_skipping = skip_needless_polling_calls(consumer)

    def work_and_fire(*args: Any, **options: Any) -> float:
        wait_s = work()
        if not is_shutting_down():
            write_tasks()
        delay_s: float = fire_timers(*args, **options)
        return 0 if hub._ready else delay_s if wait_s is None else min(wait_s, delay_s)

    hub.fire_timers = work_and_fire
    # The loop fires timers only while it has one.
    timer = hub.call_repeatedly(1.0, lambda: None)

    def undo() -> None:
        hub.fire_timers = fire_timers
        stop_skipping()
        timer.cancel()

    return undo


def unacknowledged(consumer: Any) -> int:
    """The number of messages that a worker on Redis has taken, and neither acknowledged nor returned."""
    qos = consumer.task_consumer.channel.qos
    return len(qos._delivered) - len(qos._dirty)


def prefetch_is_disabled(app: Any) -> bool:
    """Whether `worker_disable_prefetch` is on. Celery 5.5 has no such setting, and ignores it."""
    defaults = app.conf.maps[-1]
    return "worker_disable_prefetch" in defaults and bool(app.conf.worker_disable_prefetch)


def chosen_multiplier(consumer: Any) -> int | None:
    """The prefetch multiplier, if the user set one, even to Celery's default."""
    conf, command = consumer.app.conf, click.get_current_context(silent=True)
    source = command and command.get_parameter_source("prefetch_multiplier")
    names = ("worker_prefetch_multiplier", "celeryd_prefetch_multiplier")
    is_chosen = (
        consumer.prefetch_multiplier != _DEFAULT_MULTIPLIER
        or source in (click.core.ParameterSource.COMMANDLINE, click.core.ParameterSource.ENVIRONMENT)
        or any(str(key).lower().endswith(names) for given in conf.maps[:-1] for key in list(given))
    )
    return consumer.prefetch_multiplier if is_chosen else None
