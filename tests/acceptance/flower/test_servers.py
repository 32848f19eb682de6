"""The pages on each kind of server, with one database down, and behind a real OAuth login."""

import re
import time
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from tornado.web import create_signed_value

from tests.acceptance.flower.conftest import APP
from tests.support import PASSWORD, wait_for
from tests.support.flower import PATIENT, Visitor
from tests.support.servers.http_service import reply, serving

OPEN = {"FLOWER_UNAUTHENTICATED_API": "true"}


def cancel_replay_and_resume(visitor, name):
    api = visitor.api

    def reach(path, state):
        wait_for(lambda: api("GET", path)["state"] == state, 60)

    id = api("POST", "/runs", {"task": "proj.note", "after": "1h", "key": f"{name}-ÉCHÉANCE"})["id"]
    assert visitor.press(f"runs?q={name}-échéance", "Cancel") == "Cancelled a run of proj.note."
    reach(f"/runs/{id}", "cancelled")
    assert visitor.press(f"runs/{id}", "Replay") == "Replayed a run of proj.note."
    reach(f"/runs/{id}", "succeeded")

    api(
        "PUT", f"/workflows/{name}", {"steps": {"a": {"task": "proj.fail_once", "args": ["no"], "shards": 2}}}
    )
    id = api("POST", f"/workflows/{name}/start", {"key": f"{name}-key"})["id"]
    reach(f"/workflow-runs/{id}", "failed")
    assert visitor.get(f"/wheel/workflow-runs/{id}/steps/a").text.count("ValueError: no") == 3
    assert re.search(r"\d+ runs failed in the last day", visitor.get("/wheel").text)
    assert visitor.press(f"workflows?q={name}-k", "Resume all") == f"Resumed a run of {name}."
    reach(f"/workflow-runs/{id}", "succeeded")


def test_cancel_replay_and_resume_on_mysql_and_redis(site, name):
    cancel_replay_and_resume(site.visitor, name)


def test_cancel_replay_and_resume_on_postgresql_and_rabbitmq(
    project, postgresql_url, rabbitmq_url, closing, name
):
    project.write(PATIENT + APP, wheel_url=postgresql_url, broker_url=rabbitmq_url)
    project.beat()
    project.worker(wait=False)
    cancel_replay_and_resume(closing(Visitor(project.flower(env=OPEN).url)), name)


def test_with_one_database_down_no_page_claims_to_be_whole(project, mariadb_server, proxy, closing):
    link = proxy(mariadb_server.create_database())
    project.write(
        PATIENT + APP, broker_url="memory://", wheel_url=[mariadb_server.create_database(), link.url]
    )
    visitor = closing(Visitor(project.flower(env=OPEN).url))
    names = [f"s{number}" for number in range(12)]
    visitor.api(
        "PATCH", "/schedules", {"schedules": [{"name": n, "task": "proj.note", "every": 60} for n in names]}
    )

    link.cut()
    for path in ("", "/schedules", "/runs", "/runs?q=s", "/workflows", "/cluster"):
        page = visitor.get(f"/wheel{path}")
        assert (page.status_code, "cannot be read" in page.text, PASSWORD in page.text) == (503, True, False)
    statuses = {name: visitor.get(f"/wheel/schedules/{name}").status_code for name in names}
    assert set(statuses.values()) == {200, 503}
    healthy = min(statuses, key=statuses.get)
    assert visitor.press(f"schedules/{healthy}", "Pause") == f"Paused {healthy}."

    link.heal()
    wait_for(lambda: visitor.get("/wheel/schedules").text.count('name="seen"') == len(names), 60)


@pytest.fixture
def provider():
    """Stands in for Okta, the one provider of Flower's whose address may be plain HTTP."""

    def answer(request):
        path, query = urlsplit(request.path).path, parse_qs(urlsplit(request.path).query)
        if path == "/v1/authorize":
            back = urlencode({"code": "c0de", "state": query["state"][0]})
            return reply(302, Location=f"{query['redirect_uri'][0]}?{back}")
        if path == "/v1/token":
            return reply(body={"access_token": "t0ken"})
        return reply(body={"email": service.email, "email_verified": True})

    with serving() as service:
        service.answer(answer)
        yield service


def test_an_oauth_login_opens_the_pages_until_it_expires(project, provider, sqlite_url, closing):
    project.write(PATIENT + APP, broker_url="memory://", wheel_url=sqlite_url)
    options = [
        "--auth=ann@example.test",
        "--auth-provider=flower.views.auth.OktaLoginHandler",
        "--cookie-secret=s",
    ]
    options += ["--oauth2-key=a", "--oauth2-secret=b", "--oauth2-redirect-uri=/login"]
    flower = project.flower(*options, env={"FLOWER_OAUTH2_OKTA_BASE_URL": provider.url.rstrip("/")})
    visitor, entry = closing(Visitor(flower.url)), {"task": "proj.note", "every": "1h"}

    def log_in(email):
        provider.email = email
        to_login = visitor.get("/wheel/schedules").headers["Location"]
        to_provider = visitor.get(to_login).headers["Location"]
        assert to_provider.startswith(provider.url)
        return visitor.get(visitor.get(to_provider).headers["Location"]).status_code

    assert log_in("bob@example.test") == 403
    visitor.api("GET", "/schedules", status=401)
    assert log_in("ann@example.test") == 302
    assert "New schedule" in visitor.get("/wheel/schedules").text
    visitor.api("PUT", "/schedules/a", entry, status=403)
    visitor.headers["X-XSRFToken"] = visitor.cookies["_xsrf"]
    visitor.api("PUT", "/schedules/a", entry)
    assert visitor.press("schedules/a", "Pause") == "Paused a."

    # The same session, as it is 32 days later.
    old = create_signed_value("s", "user", "ann@example.test", clock=lambda: time.time() - 32 * 86_400)
    visitor.cookies.delete("user")
    visitor.cookies["user"] = old.decode()
    assert visitor.get("/wheel/schedules/a").status_code == 302
    assert visitor.api("POST", "/schedules/a/resume", status=401)["error"] == "Log in first."
    visitor.cookies.delete("user")
    assert log_in("ann@example.test") == 302
    assert visitor.api("GET", "/schedules/a")["state"] == "paused"
