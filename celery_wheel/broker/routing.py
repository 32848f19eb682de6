"""Sends each task to its pool's queue, and turns named priorities into the broker's numbers."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

from celery import Celery
from kombu import Queue

from celery_wheel.base.priority import Priority, PriorityName
from celery_wheel.base.validation import check_priority
from celery_wheel.broker.queues import add_pool_queues, priority_numbers
from celery_wheel.compat.routing import built_queues, replace_factories
from celery_wheel.settings import Settings
from celery_wheel.settings.pools import DEFAULT_POOL, Pool, pool_named, pool_of_task, pool_queues

logger = logging.getLogger(__name__)

# Marks a pool's task that was sent to the default queue on purpose, so that no worker forwards it.
PINNED_HEADER = "wheel_pinned"
# When a message for a pool was built, in Unix seconds. Workers measure their waiting time from it.
QUEUED_HEADER = "wheel_queued_at"

Options = dict[str, Any]


def install_routing(app: Celery, settings: Settings) -> None:
    """Route what `app` sends from now on. Reads no Celery setting until the app itself would."""
    amqp = app.amqp
    installed = getattr(amqp, "wheel_routing", None)
    if installed is not None and installed.pools == settings.pools:
        return
    routing = amqp.wheel_routing = Routing(app, settings.pools)
    replace_factories(amqp, _transparent(routing.make_queues), _transparent(routing.make_router))
    if (queues := built_queues(amqp)) is not None:
        add_pool_queues(app, queues, settings.pools)


def check_claims(app: Celery, settings: Settings) -> None:
    """Raise `ConfigError` if two pools claim one of the app's tasks, or one takes the default queue."""
    pool_queues(settings.pools, app.conf.task_default_queue)
    for task_name in app.tasks:
        pool_of_task(settings.pools, task_name)


def named_priority(
    app: Celery, settings: Settings, task_name: str, priority: Priority | None
) -> Priority | None:
    """Return the priority given, else the task's, else that of the pool that claims it."""
    if priority is None:
        priority = getattr(app.tasks.get(task_name), "priority", None)
    if priority is None and settings.pools:
        priority = pool_named(settings.pools, _routing(app, settings).pool_of_task(task_name)).priority
        return "normal" if priority is None else priority
    return priority


def name_of_priority(app: Celery, number: object) -> PriorityName | None:
    """Return the name that stands for this number on the app's broker, if one does."""
    routing = getattr(app.amqp, "wheel_routing", None)
    numbers = routing.numbers if routing else priority_numbers(app)
    return next((name for name, known in numbers.items() if known == number), None)


def _routing(app: Celery, settings: Settings) -> "Routing":
    install_routing(app, settings)
    routing: Routing = app.amqp.wheel_routing
    return routing


class Routing:
    """The routing of one app. It replaces two factories of `app.amqp`, and so outlives a change to `task_routes`."""

    def __init__(self, app: Celery, pools: Mapping[str, Pool]) -> None:
        self.pools = pools
        self.pool_of_task = lru_cache(maxsize=10_000)(partial(pool_of_task, pools))
        self._app = app
        self._warn_once = lru_cache(maxsize=1024)(self._warn_if_ineffective)

    @cached_property
    def numbers(self) -> dict[PriorityName, int]:
        """The number that each named priority has on the app's broker."""
        return priority_numbers(self._app)

    @cached_property
    def _queues(self) -> dict[str, str]:
        return pool_queues(self.pools, self._app.conf.task_default_queue)

    @cached_property
    def _priorities(self) -> dict[str, Priority | None]:
        return {queue: pool_named(self.pools, name).priority for name, queue in self._queues.items()}

    @cached_property
    def _inherits(self) -> bool:
        return bool(self._app.conf.task_inherit_parent_priority)

    @cached_property
    def _is_redis(self) -> bool:
        return bool(self._app.connection_for_write().get_transport_cls().driver_type == "redis")

    @cached_property
    def _unset_on_redis(self) -> int:
        """The number of a task that has no priority outside pools. Redis serves 0 first."""
        default = self._app.conf.task_default_priority
        return self.numbers[default] if default in self.numbers else int(default or 0)

    def make_queues(self, *args: Any, **kwargs: Any) -> Any:
        """Build Celery's table of queues, with the pools' queues in it."""
        amqp = self._app.amqp
        queues = type(amqp).Queues(amqp, *args, **kwargs)
        add_pool_queues(self._app, queues, self.pools)
        return queues

    def make_router(self, *args: Any, **kwargs: Any) -> Any:
        """Build Celery's router, with the pools after the app's own routes and with named priorities."""
        amqp = self._app.amqp
        make = partial(type(amqp).Router, amqp, *args, **kwargs)
        router = make()
        if self.pools:
            router.routes = [_transparent(self._route_to_pool, make())]
        router.route = _transparent(self._route_with_priority, router.route)
        return router

    def _route_to_pool(
        self, own: Any, name: str, args: Any, kwargs: Any, options: Options, task: Any = None
    ) -> Options | None:
        route = own.lookup_route(name, args, kwargs, options, task)
        route = {"queue": route} if isinstance(route, str) else route
        pool = self.pool_of_task(name)
        if pool == DEFAULT_POOL or _has_destination(options) or (route and _has_destination(route)):
            return route
        return {**(route or {}), "queue": self._queues[pool]}

    def _route_with_priority(
        self, route: Callable[..., Options], options: Options, name: str, *args: Any, **kwargs: Any
    ) -> Options:
        options = route(options, name, *args, **kwargs)
        priority = options.get("priority")
        queue = getattr(options.get("queue"), "name", "")
        if self.pools and queue in self._priorities:
            options["headers"] = headers = {**(options.get("headers") or {}), QUEUED_HEADER: time.time()}
            if queue == self._queues[DEFAULT_POOL] and self.pool_of_task(name) != DEFAULT_POOL:
                headers[PINNED_HEADER] = True
            if priority is None:
                priority = options["priority"] = self._priority_in(queue)
        # Celery lets a number through as text, which is how an environment variable gives it.
        if isinstance(priority, str) and not priority.isdigit():
            options["priority"] = self.numbers[check_priority(priority)]  # type: ignore[index]
            if priority in ("critical", "high"):
                if self._is_redis and queue not in self._priorities:
                    options["priority"] = min(options["priority"], self._unset_on_redis)
                if queue:
                    self._warn_once(options["queue"])
        return options

    def _warn_if_ineffective(self, queue: Queue) -> None:
        """Warn if an urgent task cannot overtake. Mending that would change other producers' messages or queue."""
        arguments = queue.queue_arguments or {}
        if self._is_redis:
            is_ineffective = (
                queue.name not in self._priorities and self._app.conf.task_default_priority is None
            )
        else:
            has_levels = queue.max_priority or arguments.get("x-max-priority")
            is_ineffective = not has_levels and arguments.get("x-queue-type") != "quorum"
        if is_ineffective:
            logger.warning(
                "An urgent task does not overtake ordinary ones in the queue %r. "
                "Give it a pool of its own in wheel_pools, or see `celery wheel check` for another way.",
                queue.name,
            )

    def _priority_in(self, queue: str) -> Priority:
        priority = self._priorities[queue]
        if priority is None and self._inherits and (parent := self._app.current_worker_task):
            priority = (parent.request.delivery_info or {}).get("priority")
        return "normal" if priority is None else priority


def _has_destination(options: Options) -> bool:
    return bool(options.get("queue") or options.get("exchange") or options.get("routing_key"))


def _transparent(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Bind arguments to a function, and mark it as one that lets the scheduler build a message ahead of time."""
    wrapper = partial(function, *args)
    vars(wrapper)["wheel_transparent"] = True
    return wrapper
