"""An app with a few tasks, its `Wheel`, and its commands run in this process."""

from types import SimpleNamespace

import pytest
from celery import Celery
from click.testing import CliRunner

from celery_wheel import Wheel
from celery_wheel.cli import wheel as wheel_command
from tests.support import PATIENT_CALLS


@pytest.fixture
def make_wheel():
    made = []

    def make(url):
        app = Celery("shop", set_as_current=False)
        app.conf.update(PATIENT_CALLS, wheel_url=url, timezone="Europe/Paris", broker_url="memory://")
        app.task(name="shop.report", shared=False)(_report)
        app.task(name="shop.digest", shared=False)(_digest)
        made.append(Wheel(app))
        return made[-1]

    yield make
    for wheel in made:
        if wheel.context.settings.url:
            wheel.context.store.close()


def _report(*args, **kwargs):
    pass


def _digest(user_id):
    pass


@pytest.fixture
def wheel(make_wheel, sqlite_url):
    return make_wheel(sqlite_url)


@pytest.fixture
def command(wheel, tmp_path, monkeypatch):
    """Runs `celery wheel ...` in a scratch folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0, input=None, app=wheel.app):
        obj = SimpleNamespace(app=app)
        result = CliRunner().invoke(wheel_command, arguments, obj=obj, input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
