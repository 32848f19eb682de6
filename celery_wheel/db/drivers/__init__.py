"""What differs between MySQL, PostgreSQL and SQLite in opening a connection and beginning a transaction."""

from importlib import import_module

from celery_wheel.db.drivers.base import Driver


def driver_of(kind: str) -> Driver:
    """Return the driver for "mysql", "postgresql" or "sqlite". Only that one's library is imported."""
    driver: Driver = import_module(f"{__name__}.{kind}").DRIVER
    return driver
