"""The command line of each pool's worker, and how soon a crashed one starts again."""

from collections.abc import Iterable

from celery_wheel.settings.pools import Pool

_FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 30.0
_STEADY_AFTER_S = 60.0


def worker_arguments(name: str, pool: Pool, queue: str, host: str) -> list[str]:
    """What follows `celery -A app`."""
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


def enclosure(pool: Pool, environment: Iterable[str]) -> list[str]:
    """What precedes the program. A container is given the names of variables, never their values."""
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


def next_backoff_s(last_backoff_s: float, lived_s: float) -> float:
    """Doubles while a worker keeps dying young."""
    if lived_s >= _STEADY_AFTER_S:
        return _FIRST_BACKOFF_S
    return min(max(last_backoff_s * 2, _FIRST_BACKOFF_S), _LONGEST_BACKOFF_S)
