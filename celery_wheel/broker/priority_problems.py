"""Finds priorities that cannot have the effect that their author expects."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from amqp.exceptions import PreconditionFailed
from celery import Celery
from kombu import Connection, Queue

from celery_wheel.base.errors import WheelError
from celery_wheel.broker.queues import MAX_PRIORITY, asking, look_at, priority_numbers
from celery_wheel.broker.routing import install_routing
from celery_wheel.settings import Settings
from celery_wheel.settings.pools import DEFAULT_POOL, pool_named, pool_queues

_CURRENT_LEVELS = re.compile(r"'x-max-priority'.* current is (?:none|\D*(\d+))")


class Use(NamedTuple):
    """Something that sends a task, as in `Use("schedule 'digest'", "mail.digest", {"priority": "high"})`."""

    what: str
    task_name: str
    options: Mapping[str, Any]


def priority_problems(app: Celery, settings: Settings, uses: Iterable[Use] = ()) -> list[str]:
    """Return a sentence for each priority of a pool, a task or `uses` that cannot work. It changes nothing.

    Raises `BrokerError` if the broker cannot be asked.
    """
    install_routing(app, settings)
    problems = []
    users: dict[str, list[str]] = defaultdict(list)
    pools = pool_queues(settings.pools, app.conf.task_default_queue)
    for name, queue in pools.items():
        has_priority = pool_named(settings.pools, name).priority is not None
        if has_priority or name != DEFAULT_POOL:
            users[queue].append(f"pool {name!r}")
        if has_priority and app.conf.task_default_priority is not None:
            problems.append(
                f"The priority of pool {name!r} has no effect, because task_default_priority "
                "gives every task one of its own. Remove that setting."
            )
    for use in (*_tasks_with_priority(app), *uses):
        if use.options.get("priority") is not None:
            task = app.tasks.get(use.task_name)
            options = {"queue": getattr(task, "queue", None), **use.options}
            try:
                route = app.amqp.router.route(options, use.task_name, (), {}, task)
            except WheelError as error:
                problems.append(f"The priority of {use.what} cannot be used: {error}")
            except (LookupError, TypeError):
                continue  # The app's router wants the arguments of a real call.
            else:
                if "queue" in route:
                    users[route["queue"].name].append(use.what)
    if users:
        with asking(app) as connection:
            for queue, names in users.items():
                if cause := _fault(app, connection, app.amqp.queues[queue], in_pool=queue in pools.values()):
                    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                    problems.append(f"In queue {queue!r}, used by {names[0]}{others}, {cause}")
    return problems


def _tasks_with_priority(app: Celery) -> Iterator[Use]:
    for name, task in app.tasks.items():
        if task.priority != app.conf.task_default_priority:
            yield Use(f"task {name!r}", name, {"priority": task.priority})


def _fault(app: Celery, connection: Connection, queue: Queue, in_pool: bool) -> str | None:
    numbers = priority_numbers(app)
    driver = connection.transport.driver_type
    if driver == "amqp":
        return _rabbitmq_fault(connection, queue, list(numbers.values()))
    if driver != "redis":
        return f"priority has no effect, because the {driver} transport has none. Use Redis or RabbitMQ."
    if len(set(numbers.values())) < len(numbers):
        return "some named priorities are equal, because priority_steps has under four steps. Remove it."
    if not in_pool and app.conf.task_default_priority is None:
        return (
            "'critical' and 'high' cannot overtake tasks with no priority, which have Redis's highest. "
            f"Put the queue in a pool, or set task_default_priority = {numbers['normal']}."
        )
    return None


def _rabbitmq_fault(connection: Connection, queue: Queue, numbers: list[int]) -> str | None:
    arguments = queue.queue_arguments or {}
    if arguments.get("x-queue-type") == "quorum":
        return quorum_fault(connection.connection.server_properties["version"])
    levels = arguments.get("x-max-priority") or queue.max_priority or 0
    remedy = f"Set task_queue_max_priority = {MAX_PRIORITY}, and delete the queue when it is empty."
    if look_at(connection, queue.name):
        # AMQP cannot ask for a queue's arguments, but names them when a declaration differs.
        with connection.channel() as channel:
            try:
                Queue.queue_declare(queue, channel=channel)
            except PreconditionFailed as error:
                if not (current := _CURRENT_LEVELS.search(str(error))):
                    return f"priority may have no effect, because it was made otherwise ({error.reply_text})."
                levels = int(current[1] or 0)
                remedy = "Delete the queue when it is empty, and a worker makes it anew."
    if not levels:
        return f"priority has no effect, because it has no x-max-priority. {remedy}"
    if len({min(number, levels) for number in numbers}) < len(numbers):
        return f"some named priorities are equal, because its x-max-priority is {levels}. {remedy}"
    return None


def quorum_fault(version: str) -> str | None:
    """Say how a quorum queue of this version of RabbitMQ limits priorities, or return None if it does not."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release >= (4, 3):
        return None
    effect = (
        "'critical' equals 'high' and 'normal' equals 'low'"
        if release >= (4, 0)
        else "priority has no effect"
    )
    return (
        f"{effect}, because it is a quorum queue on RabbitMQ {version}. Use a classic queue, or RabbitMQ 4.3."
    )
