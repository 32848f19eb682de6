"""`wheel_pools`: which tasks each pool serves, and how its workers run."""

import re
import shlex
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import permutations, product
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, field_validator, model_validator

from celery_wheel.base.errors import ConfigError, suggest
from celery_wheel.base.validation import CheckedPriority, Model, OneOrMany, Seconds, check_short_names

DEFAULT_POOL = "default"

_SMALLEST_MEMORY_LIMIT_BYTES = 10**6
# Celery accepts these keys' options with any pool type, and silently ignores them with the others.
_POOL_TYPES_THAT_HONOUR = {
    "autoscale": ("prefork",),
    "memory_limit": ("prefork",),
    "max_tasks_per_child": ("prefork",),
    "soft_time_limit": ("prefork",),
    "time_limit": ("prefork", "gevent"),
}


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _percent(value: object) -> object:
    if isinstance(value, float) and 0 < value < 1:
        raise ValueError(f"this is a percentage, so write {value * 100:g} and not {value}.")
    return value.removesuffix("%") if isinstance(value, str) else value


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"give a whole number, not {value}.")
    return value


Words = Annotated[tuple[str, ...], BeforeValidator(_words), Field(repr=False)]
Percent = Annotated[float, Field(ge=1, le=100), BeforeValidator(_percent)]
Count = Annotated[int, Field(ge=1, le=10_000), BeforeValidator(_not_a_flag)]
TaskPatterns = Annotated[tuple[Annotated[str, Field(min_length=1, max_length=255)], ...], OneOrMany]
TimeLimit = Annotated[Seconds, Field(gt=0)]


class Pool(Model):
    """One entry of `wheel_pools`."""

    tasks: TaskPatterns = ()
    queue: str | None = None
    priority: CheckedPriority | None = None
    helps: Annotated[tuple[str, ...], OneOrMany] = ()

    pool: Literal["prefork", "threads", "gevent", "eventlet", "solo"] | None = None
    concurrency: Count | None = None
    autoscale: tuple[Annotated[int, Field(ge=0)], Count] | None = None
    prefetch: Count | None = None
    time_limit: TimeLimit | None = None
    soft_time_limit: TimeLimit | None = None
    memory_limit: ByteSize | None = None
    max_tasks_per_child: Annotated[int, Field(ge=1)] | None = None

    cpu_threshold: Percent | None = None
    memory_threshold: Percent | None = None

    prefix: Words = ()
    image: Annotated[str, Field(pattern=r"^[^\s-]\S*$")] | None = None
    engine: Literal["docker", "podman"] = "docker"
    engine_options: Words = ()

    @property
    def sandbox(self) -> tuple[object, ...]:
        """Everything that says what the pool's workers run inside, for comparing two pools."""
        return self.prefix, self.image, self.engine, self.engine_options

    @field_validator("queue")
    @classmethod
    def _fits_a_command_line(cls, queue: str | None) -> str | None:
        if queue is not None and not re.fullmatch(r"[^\s,]{1,200}", queue):
            raise ValueError(
                f"{queue!r} cannot name a queue. Use 1 to 200 characters, with no comma or space."
            )
        return queue

    @field_validator("memory_limit")
    @classmethod
    def _has_a_unit(cls, limit: ByteSize | None) -> ByteSize | None:
        if limit is not None and limit < _SMALLEST_MEMORY_LIMIT_BYTES:
            raise ValueError(f"{int(limit)} bytes is too little for any worker. Give a unit, as in '512MB'.")
        return limit

    @model_validator(mode="after")
    def _keys_agree(self) -> "Pool":
        if self.autoscale and self.concurrency:
            raise ValueError("concurrency and autoscale are both set. Keep one.")
        if self.autoscale and self.autoscale[0] > self.autoscale[1]:
            raise ValueError(f"autoscale is (fewest, most), so write {self.autoscale[::-1]}.")
        if self.time_limit and self.soft_time_limit and self.soft_time_limit > self.time_limit:
            raise ValueError("soft_time_limit is longer than time_limit, so it would never be reached.")
        if self.pool == "solo" and (self.concurrency or 1) > 1:
            raise ValueError("a solo pool runs one task at a time. Remove concurrency, or use prefork.")
        if not self.image and (self.engine_options or self.engine != "docker"):
            raise ValueError("engine and engine_options say how to run an image, but image is not set.")
        for key, types in _POOL_TYPES_THAT_HONOUR.items():
            if getattr(self, key) and self.pool and self.pool not in types:
                raise ValueError(f"{key} has no effect in a {self.pool} pool. Remove it, or use prefork.")
        return self


def _check_pools(pools: dict[str, Pool]) -> dict[str, Pool]:
    check_short_names(pools, "pool")
    if DEFAULT_POOL in pools and pools[DEFAULT_POOL].queue:
        raise ValueError("the default pool serves Celery's default queue. Name it in task_default_queue.")
    for (name, pool), (other_name, other) in permutations(pools.items(), 2):
        if DEFAULT_POOL not in (name, other_name) and (pool.queue or name) == (other.queue or other_name):
            raise ValueError(f"pools {name!r} and {other_name!r} have the same queue. Give each its own.")
        for pattern, other_pattern in product(pool.tasks, other.tasks):
            if other_pattern == pattern or fnmatchcase(other_pattern, pattern):
                raise ValueError(_claimed_twice(other_pattern, name, other_name))
    for name, pool in pools.items():
        for helped in pool.helps:
            _check_help(pools, name, helped)
    return pools


def _check_help(pools: Mapping[str, Pool], name: str, helped_name: str) -> None:
    if helped_name not in pools and helped_name != DEFAULT_POOL:
        hint = suggest(helped_name, [*pools, DEFAULT_POOL])
        raise ValueError(f"pool {name!r} helps {helped_name!r}, but there is no such pool.{hint}")
    pool, helped = pools[name], pool_named(pools, helped_name)
    cannot = f"pool {name!r} cannot help {helped_name!r}"
    if helped_name == name:
        raise ValueError(f"pool {name!r} helps itself. Name only other pools.")
    if pool.sandbox != helped.sandbox:
        raise ValueError(
            f"{cannot}, since a task would enter or leave a sandbox. "
            "They must have the same prefix, image, engine and engine_options."
        )
    for key in ("time_limit", "soft_time_limit"):
        if getattr(helped, key) and pool.pool and pool.pool not in _POOL_TYPES_THAT_HONOUR[key]:
            raise ValueError(f"{cannot}, since a {pool.pool} pool cannot keep its {key}. Use prefork.")
    if isinstance(pool.priority, int) != isinstance(helped.priority, int):
        raise ValueError(
            f"{cannot}, since only one has a number for its priority, so their order is unclear. "
            "Give both a name, or both a number."
        )


Pools = Annotated[dict[str, Pool], AfterValidator(_check_pools)]


def pool_queues(pools: Mapping[str, Pool], default_queue: str) -> dict[str, str]:
    """Return the queue of each pool by the pool's name. Where there is any pool, there is a default pool."""
    queues = {name: pool.queue or name for name, pool in pools.items() if name != DEFAULT_POOL}
    for name, queue in queues.items():
        if queue == default_queue:
            raise ConfigError(
                f"wheel_pools: pool {name!r} has the queue {queue!r}, which is Celery's default queue. "
                f"Call the pool {DEFAULT_POOL!r}, or give it another queue."
            )
    return {**queues, DEFAULT_POOL: default_queue} if pools else {}


def pool_named(pools: Mapping[str, Pool], name: str) -> Pool:
    """Return a pool by its name. The default pool exists even where the settings leave it out."""
    return Pool() if name == DEFAULT_POOL and name not in pools else pools[name]


def pool_of_task(pools: Mapping[str, Pool], task_name: str) -> str:
    """Return the name of the pool that serves a task. Raises `ConfigError` if two claim it."""
    names = [name for name, pool in pools.items() if any(fnmatchcase(task_name, p) for p in pool.tasks)]
    if len(names) > 1:
        raise ConfigError(f"wheel_pools: {_claimed_twice(task_name, *names[:2])}")
    return names[0] if names else DEFAULT_POOL


def _claimed_twice(task: str, first: str, second: str) -> str:
    return f"pools {first!r} and {second!r} both claim {task!r}. Narrow their tasks so that only one does."
