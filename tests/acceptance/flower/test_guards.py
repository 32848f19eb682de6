"""Every route, under each of Flower's rules."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing as closed
from datetime import date

import pytest
from kombu.utils.json import dumps
from tornado.web import create_signed_value

from celery_wheel import Wheel
from celery_wheel.flower.site import ROUTES
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.workflows.sql import lifecycle
from tests.support import PASSWORD, wait_for
from tests.support.fleet import claim
from tests.support.flower import PATIENT, Visitor, path_of
from tests.support.recording import make_app

REST = [route for route in ROUTES if not route.path.startswith("/wheel") or route.method != "GET"]
PAGES = [route for route in ROUTES if route not in REST]
# Worked out apart from `Route.changes`, which is under test.
CHANGING = [route for route in REST if route.method != "GET" and not route.path.endswith("/preview")]
READING = [route for route in ROUTES if route not in CHANGING]
LET_IN = {200, 201, 400, 404}
REDACTING = """
def format_task(task):
    for field in ("kwargs", "result", "exception", "traceback"):
        setattr(task, field, (getattr(task, field) or "").replace("'pin': 'x4711'", "PIN HIDDEN"))
    return task
"""


def walk(visitor, routes, **options):
    return {visitor.request(route.method, path_of(route), **options).status_code for route in routes}


@pytest.fixture
def visit(project, closing, sqlite_url):
    def start(*arguments, wheel_url=sqlite_url, env=None):
        project.write(PATIENT, broker_url="memory://", **({"wheel_url": wheel_url} if wheel_url else {}))
        return closing(Visitor(project.flower(*arguments, env=env).url))

    return start


def test_every_route_needs_the_password_and_the_prefix(site, closing):
    assert walk(site.visitor, ROUTES) <= LET_IN
    assert walk(site.visitor, ROUTES, auth=None) == walk(site.visitor, ROUTES, auth=("ann", "guess")) == {401}
    unprefixed = closing(Visitor(site.url.removesuffix("/ops/flower"), auth=("ann", "secret")))
    assert walk(unprefixed, ROUTES) == {404}


@pytest.mark.parametrize("headers", [{"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://elsewhere.test"}])
def test_another_site_can_change_nothing(site, headers):
    assert walk(site.visitor, CHANGING, headers=headers) == {403}


def test_without_a_login_pages_only_show_what_flower_would_and_rest_is_closed(visit, project):
    (project.folder / "flowerconfig.py").write_text(REDACTING)
    visitor = visit()
    assert walk(visitor, PAGES) <= LET_IN
    assert walk(visitor, REST) == {401}
    page = visitor.get("/wheel/schedules").text
    assert "Flower has no login" in page
    assert "New schedule" not in page
    assert "No node is alive" in visitor.get("/wheel").text

    call = [
        "--args",
        '["hunter2"]',
        "--options",
        '{"argsrepr": "a password"}',
        "--kwargs",
        '{"pin": "x4711"}',
    ]
    project.run("wheel", "schedules", "put", "a", "elsewhere", "--external", "--every=1h", *call)
    page = visitor.get("/wheel/schedules/a").text
    assert "PIN HIDDEN" in page
    assert not re.search("hunter2|x4711", page + visitor.get("/wheel/schedules/a/edit").text)


def test_format_task_hides_parts_of_a_runs_story(project, visit, sqlite_url, closing):
    (project.folder / "flowerconfig.py").write_text(REDACTING)
    visitor = visit(env={"FLOWER_UNAUTHENTICATED_API": "true"})
    call = {"args": ["hunter2"], "kwargs": {"pin": "x4711"}, "options": {"argsrepr": "a password"}}
    id = visitor.api("POST", "/runs", {"task": "elsewhere", "external": True, **call}, status=201)["id"]
    store = Wheel(make_app("memory://", wheel_url=sqlite_url)).context.store
    (database,), said = closing(closed(store)).databases, "<b>'pin': 'x4711'</b>"
    assert claim(database, Ticket(id, 0))
    ending = Ending(id, "failed", 1, said, 0, "w", traceback=f"Traceback\n{said}")
    database.transact(lambda connection: lifecycle.end(connection, database, [ending], 1))

    told, page = visitor.api("GET", f"/runs/{id}"), visitor.get(f"/wheel/runs/{id}").text
    assert (told["args"], told["kwargs"]) == ("a password", "{PIN HIDDEN}")
    assert [(one["number"], one["traceback"]) for one in told["attempts"]] == [
        (0, "Traceback\n<b>PIN HIDDEN</b>")
    ]
    assert visitor.api("GET", f"/runs/{id}/attempts")["items"] == told["attempts"]
    assert "Traceback\n&lt;b&gt;PIN HIDDEN" in page
    lists = visitor.get("/wheel/runs").text + str(visitor.api("GET", "/runs"))
    assert not re.search("hunter2|x4711", page + str(told) + lists)


def test_format_task_hides_parts_of_workflows_and_of_what_a_change_answers(
    project, visit, sqlite_url, closing
):
    # It goes by the task's name, which a workflow run's error must therefore come with.
    only_known = REDACTING.replace(
        "    for", "    if task.name not in ('pay', 'workflow:order'):\n        return task\n    for"
    )
    (project.folder / "flowerconfig.py").write_text(only_known)
    visitor, secret = visit(env={"FLOWER_UNAUTHENTICATED_API": "true"}), {"pin": "x4711"}
    pay = {"task": "pay", "external": True}
    visitor.api("PUT", "/workflows/order", {"steps": {"good": pay, "dated": pay, "bad": pay}})
    visitor.api("PUT", "/schedules/a", {**pay, "every": "1h", "pause_after_failures": 1})
    answers = [flow := visitor.api("POST", "/workflows/order/start", {"kwargs": secret, "key": "k"})]
    ids = {name: step["run_id"] for name, step in flow["steps"].items()}
    store = Wheel(make_app("memory://", wheel_url=sqlite_url)).context.store
    (database,) = closing(closed(store)).databases
    results = {"good": secret, "dated": {"on": date(2031, 1, 2), "token": "hunter2"}}
    endings = [
        Ending(ids[name], "succeeded", 1, None, 0, "w", result=dumps(one)) for name, one in results.items()
    ]
    for id in (ids["bad"], visitor.api("POST", "/schedules/a/trigger")["id"]):
        endings.append(Ending(id, "failed", 1, f"KeyError: {secret}", 0, "w"))
    assert all(claim(database, Ticket(one.id, 0)) for one in endings)
    database.transact(lambda connection: lifecycle.end(connection, database, endings, 1))

    run = f"/workflow-runs/{flow['id']}"
    read = (
        "/workflow-runs",
        run,
        f"{run}/steps/good/result",
        f"{run}/steps/bad/runs",
        "/schedules",
        "/schedules/a",
    )
    answers += [visitor.api("GET", path) for path in read]
    answers += [visitor.api("GET", "/workflows/order/find", key="k")]
    shown = ("/workflows", run, f"{run}/steps/good", f"{run}/steps/bad", "/schedules", "/schedules/a")
    answers += [visitor.get(f"/wheel{path}").text for path in shown]
    answers += [visitor.api("POST", f"{run}/{change}") for change in ("resume", "cancel")]
    assert [one for one in map(str, answers) if "x4711" in one or "PIN HIDDEN" not in one] == []
    dated = visitor.get(f"/wheel{run}/steps/dated").raise_for_status().text
    assert "2031-01-02" in dated
    assert "hunter2" not in dated


def test_an_open_api_still_refuses_changes_from_another_site(visit):
    visitor = visit(env={"FLOWER_UNAUTHENTICATED_API": "true"})
    assert walk(visitor, CHANGING, headers={"Sec-Fetch-Site": "same-origin"}) <= LET_IN
    for headers in ({"Sec-Fetch-Site": "same-site"}, {"Origin": "http://elsewhere.test"}, {"Origin": "null"}):
        assert walk(visitor, CHANGING, headers=headers) == {403}


def test_read_only_mode_refuses_every_change(visit):
    visitor = visit("--read-only", env={"FLOWER_UNAUTHENTICATED_API": "true"})
    assert walk(visitor, READING) <= LET_IN
    assert walk(visitor, CHANGING) == {403}
    assert "read-only" in visitor.get("/wheel/runs").text


def test_an_oauth_session_is_needed_and_so_is_its_xsrf_token(visit):
    provider = ["--oauth2-key=a", "--oauth2-secret=b", "--oauth2-redirect-uri=http://127.0.0.1/login"]
    visitor = visit("--auth=ann@example.test", "--cookie-secret=salt", *provider)
    assert walk(visitor, PAGES) == {302}
    assert walk(visitor, REST, headers={"Authorization": "Bearer none"}) == {401}

    visitor.cookies["user"] = create_signed_value("salt", "user", "ann@example.test").decode()
    assert walk(visitor, PAGES) <= LET_IN
    assert walk(visitor, CHANGING) == {403}
    assert walk(visitor, CHANGING, headers={"X-XSRFToken": visitor.cookies["_xsrf"]}) <= LET_IN


def test_without_wheel_url_flower_is_as_it_was(visit):
    visitor = visit(wheel_url=None)
    assert walk(visitor, PAGES) == {404}
    assert "Scheduler" not in visitor.get("/tasks").text
    assert "celery_wheel" not in visitor.get("/metrics").text


def test_with_sql_down_our_pages_say_so_and_flowers_own_work(visit, mariadb_url, proxy, closing):
    link = proxy(mariadb_url)
    visitor = visit(wheel_url=link.url, env={"FLOWER_UNAUTHENTICATED_API": "true"})
    wait_for(lambda: "celery_wheel_store_up 1.0" in visitor.get("/metrics").text)

    link.freeze()
    threads = closing(ThreadPoolExecutor(41))
    scrape = threads.submit(visitor.get, "/metrics")
    waiting = [threads.submit(visitor.get, "/wheel/schedules") for _ in range(40)]
    # This one runs on Flower's executor.
    assert visitor.get("/api/workers?refresh=1").status_code == 200
    assert "Scheduler" in visitor.get("/tasks").text
    assert not all(one.done() for one in waiting)

    link.cut()
    assert {one.result().status_code for one in waiting} == {503}
    assert "celery_wheel_store_up 0.0" in scrape.result().text
    page = visitor.get("/wheel")
    assert (page.status_code, "cannot be read" in page.text) == (503, True)
    assert PASSWORD not in page.text + visitor.api("GET", "/runs", status=503)["error"]
    link.heal()
    wait_for(lambda: visitor.get("/wheel").status_code == 200, 60)
