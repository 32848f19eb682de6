"""`wheel_zookeeper_options`: how nodes authenticate to the ensemble."""

from celery_wheel.core.validation import Model


class ZooKeeperOptions(Model):
    pass
