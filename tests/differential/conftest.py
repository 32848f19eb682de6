from contextlib import contextmanager

import pytest

from tests.differential.sides import Events, Side
from tests.support import Project, Redis
from tests.support.waiting import PATIENT_CALLS


@contextmanager
def _vhost(server):
    url = server.create_vhost()
    yield url
    server.delete_vhost(url)


@pytest.fixture
def sides(request, tmp_path, closing, mariadb_url):
    """Makes the plain side and ours, each with its own broker and result backend."""

    def make(broker, source="", **settings):
        made = []
        for name, own in (("plain", {}), ("wheel", {"wheel_url": mariadb_url, **PATIENT_CALLS})):
            redis_url = broker_url = closing(Redis()).url
            if broker == "rabbitmq":
                broker_url = closing(_vhost(request.getfixturevalue("rabbitmq_server")))
            defaults = {
                "broker_url": broker_url,
                "result_backend": redis_url,
                "accept_content": ["json", "pickle"],
                "task_send_sent_event": True,
                "worker_lost_wait": 1,
                "ONCE": {"backend": "celery_once.backends.Redis", "settings": {"url": redis_url}},
            }
            project, events = closing(Project(tmp_path / name)), closing(Events(broker_url))
            made.append(Side(project, events, source, **defaults | settings | own))
        return made

    return make
