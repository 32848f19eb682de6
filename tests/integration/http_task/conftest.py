import pytest
from celery import Celery
from celery.signals import task_retry

from celery_wheel.contrib.http import register
from celery_wheel.settings.connections import HTTP_TASK
from tests.integration.http_task.credentials import SECRET
from tests.support.servers.http_service import serving


@pytest.fixture
def service():
    with serving() as service:
        yield service


@pytest.fixture
def other():
    with serving() as service:
        yield service


@pytest.fixture
def connect(service, monkeypatch):
    """Configure the connection `partner`, and return a function that runs the task on it, with retries."""
    monkeypatch.setenv("PARTNER_SECRET", SECRET)

    def connect(**options):
        app = Celery(set_as_current=False)
        app.conf.wheel_connections = {"partner": {"base_url": f"{service.url}/v2", "retries": 0, **options}}
        register(app)
        task = app.tasks[HTTP_TASK]
        return lambda *args, **kwargs: task.apply(("partner", *args), kwargs).get(disable_sync_subtasks=False)

    return connect


@pytest.fixture
def waits():
    waits = []

    def record(reason, **_):
        waits.append(reason.when)

    task_retry.connect(record)
    yield waits
    task_retry.disconnect(record)
