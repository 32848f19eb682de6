"""One site for all these tests: Flower behind a login and a prefix, a node, a worker and two databases."""

from contextlib import ExitStack
from types import SimpleNamespace
from uuid import uuid4

import pytest

from tests.support import Project, Redis, free_port, wait_for
from tests.support.flower import PATIENT, Visitor

APP = """
@app.task
def note(*args, **kwargs):
    record("noted", args=args, kwargs=kwargs)
    return args


@app.task
def fail_once(text):
    if not os.path.exists(current_task.request.id):
        open(current_task.request.id, "w").close()
        raise ValueError(text)


app.conf.beat_schedule = {"nightly": {"task": "proj.note", "schedule": 86_400}}
"""


@pytest.fixture(scope="session")
def site(mariadb_server, tmp_path_factory):
    with ExitStack() as stack:
        project = stack.enter_context(Project(tmp_path_factory.mktemp("flower")))
        node_address = f"127.0.0.1:{free_port()}"
        project.write(
            PATIENT + APP,
            broker_url=stack.enter_context(Redis()).url,
            result_backend=stack.enter_context(Redis()).url,
            wheel_url=[mariadb_server.create_database() for _ in range(2)],
            wheel_node_address=node_address,
            wheel_pools={"reports": {"tasks": ["reports.*"]}},
            timezone="Europe/Paris",
        )
        project.beat()
        project.worker("--task-events", "--queues=celery", wait=False)
        url = project.flower("--basic-auth=ann:secret", "--url-prefix=ops/flower").url + "/ops/flower"
        visitor = stack.enter_context(Visitor(url, auth=("ann", "secret")))

        def is_up():
            status = visitor.api("GET", "/status")
            return (
                status["workers"] and status["schedules"]["active"] and status["partitions"]["owned"] == 256
            )

        wait_for(is_up, 120, ignore=AssertionError)
        yield SimpleNamespace(project=project, url=url, visitor=visitor, node_url=f"http://{node_address}")


@pytest.fixture
def api(site):
    return site.visitor.api


@pytest.fixture
def name():
    """One that no other test uses."""
    return f"test-{uuid4().hex[:8]}"


@pytest.fixture
def await_run(api):
    def wait(id, state, path="/runs"):
        wait_for(lambda: api("GET", f"{path}/{id}")["state"] == state, 60)
        return api("GET", f"{path}/{id}")

    return wait
