"""One site for all these tests: Flower behind a login and a prefix, a node, a worker and two databases."""

from contextlib import ExitStack
from types import SimpleNamespace
from uuid import uuid4

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import Project, Redis, free_port, wait_for
from tests.support.flower import PATIENT, Visitor
from tests.support.servers.base import program

NOTE = {"task": "proj.note", "every": "1h"}
LIMIT = "a_limit_with_the_longest_name".ljust(64, "x")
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


@app.task
def limited(customer, tenant): ...


@app.task
def fail_shard():
    from celery_wheel import current_run

    assert current_run().shard != 2


@app.task
def hold(until_file):
    while not os.path.exists(until_file):
        time.sleep(0.05)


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
            wheel_limits={
                LIMIT: {"tasks": ["proj.limited"], "rate": "1/h", "per": "customer", "fair_by": "tenant"}
            },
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


@pytest.fixture(scope="module")
def browser(site):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser.new_context(
            base_url=f"{site.url}/", http_credentials={"username": "ann", "password": "secret"}
        )
        browser.close()


@pytest.fixture
def windows(browser, site):
    """Opens windows, which must end with no script error, no alert and no request beyond the prefix."""
    pages, faults = [], []

    def open_window():
        pages.append(page := browser.new_page())
        page.set_default_timeout(60_000)
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith((site.url, "data:")) or faults.append(sent.url))
        return page

    yield open_window
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture
def page(windows):
    return windows()


def press(within, label, role="button"):
    within.get_by_role(role, name=label, exact=True).click()


def agree(page, label, answer=None):
    """Press a button, and then that of its question."""
    press(page, label)
    press(page.locator("dialog"), answer or label)
    expect(page.locator("dialog")).to_be_hidden()


def refresh(page):
    """Have a page refresh now, as it does when its tab is shown again."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
