import inspect
import json
import pickle
import subprocess
import sys

import pytest
from celery import Celery

from celery_wheel.base.errors import InvalidError
from celery_wheel.contrib.http import HttpError, register
from celery_wheel.settings.connections import HTTP_TASK, Call
from tests.integration.http_task.credentials import BEARER, SECRET
from tests.support.servers.http_service import reply, serving


def test_registering_is_idempotent_loads_nothing_and_a_missing_extra_is_named():
    script = """
import sys
from celery import Celery
from celery_wheel.contrib.http import register
app, bystander = Celery(), Celery()
register(app), register(app)
assert not app.configured
task = app.tasks["celery_wheel.http"]
register(app)
assert app.tasks[task.name] is task and task.name not in bystander.tasks
assert not {"httpx", "authlib"} & sys.modules.keys()
app.conf.wheel_connections = {"partner": {"base_url": sys.argv[1]}}
sys.modules["httpx"] = None
print(task.apply(["partner"]).result)
"""
    with serving() as service:
        output = subprocess.check_output([sys.executable, "-Werror", "-c", script, service.url], text=True)
    assert "needs httpx. Install celery-wheel[http]" in output


def test_the_task_takes_exactly_the_keywords_that_are_checked_at_definition():
    app = Celery(set_as_current=False)
    register(app)
    checked = [field.alias or name for name, field in Call.model_fields.items()]
    assert list(inspect.signature(app.tasks[HTTP_TASK].run).parameters) == checked


def test_a_call_sends_what_it_was_given_and_returns_plain_json(service, connect):
    service.answer(reply(201, {"id": 7}, etag="v1", set_cookie="session=1"))
    result = connect(headers={"X-Version": "1", "X-Team": "ops"})(
        "POST", "/new orders?a=1", params={"b": ["x&y", 2]}, headers={"x-version": "2"}, json={"n": "é"}
    )
    headers = {"content-type": "application/json", "etag": "v1"}
    assert result == {"status": 201, "headers": headers, "body": {"id": 7}}
    [request] = service.requests
    assert (request.method, request.path) == ("POST", "/v2/new%20orders?a=1&b=x%26y&b=2")
    assert (request.headers.get_all("x-version"), request.headers["x-team"]) == (["2"], "ops")
    assert json.loads(request.body) == {"n": "é"}


def test_a_body_may_be_a_form_or_text(service, connect):
    connect()("PUT", form={"a": "b c"})
    connect()("PUT", text="é")
    assert [request.body for request in service.requests] == [b"a=b+c", "é".encode()]
    assert service.sent("content-type") == ["application/x-www-form-urlencoded", "text/plain; charset=utf-8"]


@pytest.mark.parametrize(
    ("content", "kind", "body"),
    [
        (b"", "application/json", None),
        (b"[1]", "application/problem+json; charset=utf-8", [1]),
        (b"[1]", "text/plain", "[1]"),
        (b"caf\xe9", "text/plain; charset=latin-1", "café"),
        (b"plain", "text/plain; charset=unheard-of", "plain"),
        (b"\x89PNG", "image/png", None),
        *(
            (text.encode(), "application/json", text)
            for text in ("{cut", "[NaN]", "[" * 99 + "]" * 99, "[" * 9999, '{"__type__": 1, "__value__": 2}')
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_body_is_json_only_when_it_is_safe_to_store_as_json(service, connect, content, kind, body):
    service.answer(reply(200, content, content_type=kind))
    assert connect()()["body"] == body


def test_a_bad_call_is_refused_on_the_worker_too(service, connect):
    with pytest.raises(InvalidError, match="path"):
        connect()("GET", "../admin")
    assert not service.requests


def test_a_4xx_fails_at_once_unless_it_is_allowed(service, connect):
    service.answer(reply(404, {"error": "no such order"}))
    with pytest.raises(
        HttpError, match=r"DELETE /orders/7 on connection 'partner'.*404.*no such order"
    ) as caught:
        connect(retries=3)("DELETE", "/orders/7")
    assert len(service.requests) == 1
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.status, str(copy)) == (404, str(caught.value))
    assert connect()("DELETE", "/orders/7", allow_statuses=[404])["status"] == 404


def test_redirects_under_the_base_url_are_followed(service, connect):
    service.answer(reply(307, location="../b#top"), reply(303, location=f"{service.url}/v2/c"), reply(200))
    connect(auth=BEARER)("POST", "x/a", text="hello")
    assert [(each.method, each.path, each.body) for each in service.requests] == [
        ("POST", "/v2/x/a", b"hello"),
        ("POST", "/v2/b", b"hello"),
        ("GET", "/v2/c", b""),
    ]
    assert service.sent("authorization") == [f"Bearer {SECRET}"] * 3


@pytest.mark.parametrize(
    "location",
    ["http://{other}/v2/a", "//{other}/v2/a", "/admin", "/v2-admin", "../admin", "%2e%2e/admin", "..\\admin"],
)
def test_a_redirect_out_of_the_base_url_is_not_followed(service, other, connect, location):
    service.answer(reply(302, location=location.format(other=other.url.removeprefix("http://"))))
    with pytest.raises(HttpError, match="was not followed"):
        connect(auth=BEARER, retries=2)("GET", "a")
    assert (len(service.requests), other.requests) == (1, [])


def test_a_redirect_loop_ends_and_a_write_is_not_turned_into_a_read(service, connect):
    service.answer(reply(301, location="/v2/again"))
    with pytest.raises(HttpError, match="more than 5 times"):
        connect()()
    with pytest.raises(HttpError, match="whether the POST took effect"):
        connect()("POST")
    assert connect()("POST", allow_statuses=[301])["headers"] == {"location": "/v2/again"}


def test_the_proxy_of_the_environment_is_used(service, other, connect, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    connect()("GET", "orders")
    assert ([request.path for request in other.requests], service.requests) == (
        [f"{service.url}/v2/orders"],
        [],
    )
