"""Keeps the default suite short, by leaving a slow test's further variants to `-m soak`."""

import pytest


def soaking(*cases):
    return [pytest.param(case, marks=pytest.mark.soak) for case in cases]


def usually_on_database(kind):
    """Has `database_url` be of this kind, and of the others only in a soak."""
    return _usually("database_url", kind, ("sqlite", "mariadb", "postgresql"))


def usually_on_broker(kind):
    """Has `broker_url` be of this kind, and of the other only in a soak."""
    return _usually("broker_url", kind, ("redis", "rabbitmq"))


def _usually(fixture, usual, kinds):
    others = (kind for kind in kinds if kind != usual)
    return pytest.mark.parametrize(fixture, [usual, *soaking(*others)], indirect=True)
