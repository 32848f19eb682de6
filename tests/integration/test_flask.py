import pytest
from celery import Celery, _state, current_task
from flask import Flask, current_app

from celery_wheel import ConfigError, InvalidError, current_run, every
from celery_wheel.contrib.flask import FlaskWheel
from celery_wheel.testing import Timeline


@pytest.fixture(autouse=True)
def _celery_globals(monkeypatch):
    monkeypatch.setattr(_state, "default_app", _state.default_app)
    monkeypatch.setattr(_state._tls, "current_app", _state._tls.current_app)
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))


def create_app(wheel, name="shop", **settings):
    app = Flask(name)
    app.config["CELERY"] = {"broker_url": "memory://", **settings}
    wheel.init_app(app)
    return app


def test_entries_defined_before_and_after_the_app_run_in_its_context(closing):
    wheel = FlaskWheel()

    @wheel.periodic(every("1m"), name="before")
    def before():
        return current_app.name, current_run().schedule, current_task.request.id

    app = create_app(wheel)
    wheel.periodic(every("90s"), name="after")(before)

    sent = closing(Timeline(app.extensions["celery"])).advance("90s")
    assert [one.run() for one in sent] == [("shop", "before", sent[0].id), ("shop", "after", sent[1].id)]


def test_each_app_of_a_factory_has_its_own_store_and_opens_it_only_when_used(tmp_path):
    wheel = FlaskWheel()
    one, two = (create_app(wheel, name, wheel_url=f"sqlite:///{tmp_path / name}") for name in ("one", "two"))
    assert not list(tmp_path.iterdir())
    with one.app_context():
        wheel.schedules.put("a", "elsewhere", 60, external=True)
        assert len(wheel.schedules.list()) == 1
    with two.app_context():
        assert len(wheel.schedules.list()) == 0


def test_an_existing_celery_app_is_used_and_may_be_shared(closing):
    wheel, celery = FlaskWheel(), Celery("mine", broker="memory://")

    @wheel.periodic(60)
    def tick(): ...

    first, second = Flask("first"), Flask("second")
    first.extensions["celery"] = celery
    assert wheel.init_app(first) is wheel.init_app(second, celery) is celery
    assert len(closing(Timeline(celery)).advance(60)) == 1


def test_mistakes_are_refused_at_once():
    wheel = FlaskWheel()
    with pytest.raises(ConfigError, match="init_app"):
        wheel.schedules.list()
    with pytest.raises(ConfigError, match='no "CELERY" dict'):
        FlaskWheel(Flask("bare"))
    with pytest.raises(ConfigError, match="Did you mean 'wheel_url'"):
        create_app(wheel, wheel_ulr="x")
    with pytest.raises(InvalidError, match="needs a schedule"):
        wheel.periodic(print)
