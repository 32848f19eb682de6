"""`wheel_pools`: which tasks each pool serves, and how its workers run."""

from celery_wheel.core.validation import Model


class Pool(Model):
    tasks: tuple[str, ...] = ()


Pools = dict[str, Pool]
