"""The places in Celery's consumer through which a message passes, and its remote commands."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery.utils.quorum_queues import detect_quorum_queues
from celery.worker import state
from celery.worker.control import Panel

Handler = Callable[[Any], object]


def intercept_messages(consumer: Any, receive: Callable[[Handler, Any], object]) -> None:
    """Pass each task message to `receive`, with the handler that would have got it. The last to ask is first."""
    create = consumer.create_task_handler
    consumer.create_task_handler = lambda: partial(receive, create())


def intercept_requests(consumer: Any, admit: Handler) -> Handler:
    """Pass each request that is ready for the pool, past its ETA and rate limit, to `admit`.

    Returns the function that hands a request to the pool.
    """
    process: Handler = consumer.on_task_request
    consumer.on_task_request = admit
    return process


def before_strategies(consumer: Any, prepare: Callable[[], object]) -> None:
    """Call `prepare` whenever the consumer is about to make the tasks' strategies, as at each connection."""
    consumer.update_strategies = partial(_in_turn, prepare, consumer.update_strategies)


def before_closing(consumer: Any, prepare: Callable[[], object]) -> None:
    """Call `prepare` before the consumer drops what has not begun, at a shutdown or on losing the broker."""
    consumer.on_close = consumer.blueprint.on_close = partial(_in_turn, prepare, consumer.on_close)


def after_stopping(worker: Any, before_the_broker: Callable[[], object], last: Callable[[], object]) -> None:
    """Call two functions once the pool has stopped: before and after unacknowledged messages go back."""
    blueprint = worker.blueprint
    blueprint.on_stopped = partial(_in_turn, before_the_broker, blueprint.on_stopped, last)


def _in_turn(*functions: Callable[[], object]) -> None:
    for function in functions:
        function()


def intercept_received_events(consumer: Any, withhold: Callable[[dict[str, Any]], bool]) -> None:
    """Offer each `task-received` event to `withhold`, and send it only if that returns False."""
    events = consumer.event_dispatcher
    if not events or "send" in vars(events):
        return
    send = events.send

    def send_unless_withheld(type: str, *args: Any, **fields: Any) -> Any:
        return None if type == "task-received" and withhold(fields) else send(type, *args, **fields)

    events.send = send_unless_withheld


def can_change_prefetch(consumer: Any) -> bool:
    """Whether `change_prefetch` works on this connection, and a message can be requeued without harm."""
    return bool(
        consumer.hub
        and consumer.qos.value
        and consumer.connection.transport.driver_type == "amqp"
        # A quorum queue counts each requeue as a failure, and an auto-deleting one goes with its subscription.
        and not detect_quorum_queues(consumer.app, "amqp")[0]
        and not any(queue.auto_delete for queue in consumer.task_consumer.queues)
    )


def change_prefetch(consumer: Any, by: int) -> None:
    """Change the prefetch count at once, on the consumer's thread. Messages may be delivered meanwhile."""
    qos = consumer.qos
    (qos.increment_eventually if by > 0 else qos.decrement_eventually)(abs(by))
    qos.update()
    # From RabbitMQ 4 on, a new count applies only to a new subscription.
    if consumer.connection.qos_semantics_matches_spec:
        consumer.task_consumer.cancel()
        consumer.task_consumer.consume()


def is_shutting_down() -> bool:
    """Whether the worker has been asked to stop. These flags hold an exit code, which may be 0."""
    return state.should_stop is not None or state.should_terminate is not None


def busy_slots(waiting: int) -> int:
    """Count the tasks that the pool has been given, if this many of Celery's reserved requests are held back."""
    # On losing the broker, Celery 5.5 also strikes the running tasks from the reserved ones.
    return max(len(state.reserved_requests) - waiting, len(state.active_requests))


def is_idle() -> bool:
    return not state.reserved_requests


def running_tasks() -> int:
    return len(state.active_requests)


def wrap_command(name: str, wrapper: Callable[..., Any]) -> None:
    """Have a remote command and its aliases call `wrapper(command, worker, **arguments)`."""
    command = Panel.data[name]

    @wraps(command)
    def wrapped(panel: Any, **arguments: Any) -> Any:
        return wrapper(partial(command, panel, **arguments), panel.consumer.controller, **arguments)

    Panel.data.update({alias: wrapped for alias, one in Panel.data.items() if one is command})
