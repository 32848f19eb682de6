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
from celery_wheel.settings import Settings
from celery_wheel.settings.pools import DEFAULT_POOL, Pool, claimant, pool_named, pool_queues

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
    amqp.Queues = _transparent(routing.make_queues)
    amqp.Router = _transparent(routing.make_router)
    if "queues" in vars(amqp):
        add_pool_queues(app, amqp.queues, settings.pools)
    vars(amqp).pop("router", None)


def check_claims(app: Celery, settings: Settings) -> None:
    """Raise `ConfigError` if two pools claim one of the app's tasks, or one takes the default queue."""
    pool_queues(settings.pools, app.conf.task_default_queue)
    for task_name in app.tasks:
        claimant(settings.pools, task_name)


def named_priority(
    app: Celery, settings: Settings, task_name: str, priority: Priority | None
) -> Priority | None:
    """The priority given, else the task's, else that of the pool that claims it."""
    if priority is None:
        priority = getattr(app.tasks.get(task_name), "priority", None)
    if priority is None and settings.pools:
        priority = pool_named(settings.pools, _routing(app, settings).claimant(task_name)).priority
        return "normal" if priority is None else priority
    return priority


def name_of_priority(app: Celery, number: object) -> PriorityName | None:
    """The name that stands for this number on the app's broker, if one does."""
    routing = getattr(app.amqp, "wheel_routing", None)
    numbers = routing.numbers if routing else priority_numbers(app)
    return next((name for name, known in numbers.items() if known == number), None)


def _routing(app: Celery, settings: Settings) -> "Routing":
    install_routing(app, settings)
    routing: Routing = app.amqp.wheel_routing
    return routing


class Routing:
    """Stands in for the two factories of `app.amqp`, so that it outlives a change to `task_routes`."""

    def __init__(self, app: Celery, pools: Mapping[str, Pool]) -> None:
        self.pools = pools
        self.claimant = lru_cache(maxsize=10_000)(partial(claimant, pools))
        self._app = app
        self._warn_once = lru_cache(maxsize=1024)(self._warn_if_in_vain)

    @cached_property
    def numbers(self) -> dict[PriorityName, int]:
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

    def make_queues(self, *args: Any, **kwargs: Any) -> Any:
        amqp = self._app.amqp
        queues = type(amqp).Queues(amqp, *args, **kwargs)
        add_pool_queues(self._app, queues, self.pools)
        return queues

    def make_router(self, *args: Any, **kwargs: Any) -> Any:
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
        pool = self.claimant(name)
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
            if queue == self._queues[DEFAULT_POOL] and self.claimant(name) != DEFAULT_POOL:
                headers[PINNED_HEADER] = True
            if priority is None:
                priority = options["priority"] = self._priority_in(queue)
        # Celery lets a number through as text, which is how an environment variable gives it.
        if isinstance(priority, str) and not priority.isdigit():
            if priority in ("critical", "high") and queue:
                self._warn_once(options["queue"])
            options["priority"] = self.numbers[check_priority(priority)]  # type: ignore[index]
        return options

    def _warn_if_in_vain(self, queue: Queue) -> None:
        """Neither can be put right here, since the queue is shared with producers that know nothing of us."""
        driver = self._app.connection_for_write().get_transport_cls().driver_type
        arguments = queue.queue_arguments or {}
        if driver == "redis":
            in_vain = queue.name not in self._priorities and self._app.conf.task_default_priority is None
        else:
            has_levels = queue.max_priority or arguments.get("x-max-priority")
            in_vain = not has_levels and arguments.get("x-queue-type") != "quorum"
        if in_vain:
            logger.warning(
                "An urgent task does not overtake ordinary ones in the queue %r. "
                "Give it a pool of its own in wheel_pools, or see `celery wheel check` for another mend.",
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
    """Tell the scheduler that this wrapper does not care when a message is built."""
    wrapper = partial(function, *args)
    vars(wrapper)["wheel_transparent"] = True
    return wrapper
