"""The command line of each pool's worker, and how soon a crashed one starts again."""

from collections.abc import Iterable

from celery_wheel.base.backoff import backoff_s
from celery_wheel.settings.pools import Pool

_FIRST_RESTART_S = 0.5
_LONGEST_RESTART_S = 30.0
# A worker that lives this long has not exited too soon.
STEADY_AFTER_S = 60.0


def worker_arguments(name: str, pool: Pool, queue: str, host: str) -> list[str]:
    """Return the arguments that follow `celery -A app` to run a pool's worker."""
    options = {
        "hostname": f"{name}@{host}",
        "queues": queue,
        "pool": pool.pool,
        "concurrency": pool.concurrency,
        "autoscale": pool.autoscale and f"{pool.autoscale[1]},{pool.autoscale[0]}",
        "prefetch-multiplier": pool.prefetch,
        "time-limit": pool.time_limit,
        "soft-time-limit": pool.soft_time_limit,
        "max-memory-per-child": pool.memory_limit and pool.memory_limit // 1024,
        "max-tasks-per-child": pool.max_tasks_per_child,
    }
    return ["worker", *(f"--{option}={value}" for option, value in options.items() if value is not None)]


def command_prefix(pool: Pool, environment: Iterable[str]) -> list[str]:
    """Return the words that run a program in the pool's sandbox.

    A container is given the names of variables and never their values, which `ps` would show.
    """
    if pool.image is None:
        return list(pool.prefix)
    passed = sorted(n for n in environment if n.startswith("CELERY_") or n == "DJANGO_SETTINGS_MODULE")
    return [
        *pool.prefix,
        *(pool.engine, "run", "--rm", "--interactive", "--init"),
        *(f"--env={name}" for name in passed),
        *pool.engine_options,
        pool.image,
    ]


def restart_delay_s(early_exits: int) -> float:
    """Return the wait before a worker starts again, after so many earlier exits in a row that came too soon."""
    return backoff_s(early_exits, _FIRST_RESTART_S, _LONGEST_RESTART_S)
