"""Clients and commands on lists of databases."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
from celery import Celery
from click.testing import CliRunner

from celery_wheel import ConfigError, Wheel, every
from celery_wheel.cli import wheel as wheel_command
from tests.support import PASSWORD, PATIENT_CALLS


@pytest.fixture
def files(tmp_path):
    """The URLs of four SQLite files, which do not exist yet."""
    return [f"sqlite:///{tmp_path / name}.sqlite3" for name in "abcd"]


@pytest.fixture
def client():
    """Makes a `Wheel` that knows nothing yet, as in a new process."""
    made = []

    def make(*urls, name="shop", lease_s=0.05, **settings):
        app = Celery(name, set_as_current=False)
        app.conf.update(PATIENT_CALLS, wheel_url=urls, broker_url="memory://", **settings)
        app.task(name="tick", shared=False)(_tick)
        made.append(Wheel(app))
        with suppress(ConfigError):  # A list that is refused is so again at its first use.
            for database in made[-1].context.store.databases:
                database.lease_s = lease_s
        return made[-1]

    yield make
    for wheel in made:
        if wheel.context._store:
            wheel.context.store.close()


@pytest.fixture
def fill():
    """Stores schedules and delays in many partitions."""

    def fill(wheel, count=12):
        names = [f"job {number}" for number in range(count)]
        wheel.schedules.put_many(
            [{"name": name, "task": "tick", "schedule": every(hours=1)} for name in names]
        )
        tick = wheel.app.tasks["tick"]
        wheel.delay_many([{"signature": tick.s("é'\\%s"), "key": name} for name in names], after=3600)
        wheel.workflows.put("flow", {"one": {"task": "tick"}})
        return wheel

    return fill


@pytest.fixture
def command():
    """Runs `celery wheel ...` in this process, and checks its exit code."""

    def run(wheel, *arguments, code=0, env=None):
        obj = SimpleNamespace(app=wheel.app)
        result = CliRunner().invoke(wheel_command, arguments, obj=obj, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert PASSWORD not in result.output
        return result

    return run


def _tick(*arguments):
    pass
