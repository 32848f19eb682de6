import gzip
import html
import inspect
import json
import logging
import multiprocessing
import pickle
import ssl
import subprocess
import sys
import threading
import traceback
import tracemalloc
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from itertools import count, repeat
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, quote_plus

import httpx
import pytest
from celery import Celery
from celery.signals import task_retry

from celery_wheel.contrib.http import HttpError, auth, register
from celery_wheel.core.connections import HTTP_TASK, Call
from celery_wheel.core.errors import ConfigError, InvalidError
from tests.support.http_service import reply, serving

SECRET = 'hunter2/+= "&sesame'
NAMED = {"env": "PARTNER_SECRET"}
BEARER = {"type": "bearer", "token": NAMED}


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
def oauth(other):
    """The auth of a connection whose token endpoint is `other`, which gives token-1, token-2 and so on."""
    numbers = count(1)
    other.answer(lambda _: reply(200, {"access_token": f"token-{next(numbers)}", "expires_in": "600"}))
    yield {"type": "oauth2", "token_url": f"{other.url}/token", "client_id": "wheel", "client_secret": NAMED}
    auth._grants.clear()  # A later test may be given the same port.


@pytest.fixture
def waits():
    waits = []

    def record(reason, **_):
        waits.append(reason.when)

    task_retry.connect(record)
    yield waits
    task_retry.disconnect(record)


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


def test_429_5xx_and_dropped_connections_are_retried_under_one_idempotency_key(service, connect, waits):
    service.answer(reply(429, retry_after=90), reply(503), b"", reply(500, retry_after=10**9), reply(200))
    call = connect(retries=5)
    assert call("POST")["status"] == 200
    assert waits == [90, pytest.approx(3, abs=1), pytest.approx(6, abs=2), 3600]
    call("POST")
    *first, second = service.sent("idempotency-key")
    assert len(first) == 5
    assert len(set(first)) == 1
    assert second != first[0]


def test_retries_end_with_the_last_error(service, connect):
    service.answer(reply(502, b"x" * 200))
    with pytest.raises(HttpError, match=r"answered 502.*attempt 3 of 3") as caught:
        connect(retries=2, max_response_bytes=100)()
    assert (caught.value.status, len(service.requests)) == (502, 3)


def test_the_idempotency_key_can_be_given_renamed_or_left_out(service, connect):
    connect()(headers={"Idempotency-Key": "order-7"})
    connect(idempotency_header=None)()
    connect(idempotency_header="X-Request-Id")()
    assert service.sent("idempotency-key") == ["order-7", None, None]
    assert service.sent("x-request-id")[2]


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


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_the_deadline_ends_a_reply_whose_headers_or_body_drip_for_ever(service, connect, start):
    service.drip(start)
    with pytest.raises(HttpError, match=r"timeout of 0\.5 s"):
        connect(timeout=0.5)()


def test_a_silent_service_meets_the_read_timeout(service, connect):
    service.answer(lambda _: service.stopping.wait() and b"")
    with pytest.raises(HttpError, match="ReadTimeout"):
        connect(read_timeout=0.1)()


def test_tls_is_verified_and_the_deadline_holds_through_it(connect, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(tls) as service:
        with pytest.raises(HttpError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(base_url=service.url)()
        assert connect(base_url=service.url, ca_file=certificate)()["status"] == 200
        service.drip(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        with pytest.raises(HttpError, match="timeout of 1 s"):
            connect(base_url=service.url, ca_file=certificate, timeout=1)()


def test_the_size_limit_is_exact_and_ends_an_endless_body(service, connect):
    call = connect(max_response_bytes=100, retries=2)
    service.answer(reply(200, b"x" * 100), reply(200, gzip.compress(b"x" * 100), content_encoding="gzip"))
    assert call()["body"] == call()["body"] == "x" * 100
    service.answer(reply(200, b"x" * 101), lambda _: repeat(b"HTTP/1.1 200 OK\r\n\r\n"))
    for _ in range(2):
        with pytest.raises(HttpError, match=r"answered 200.*max_response_bytes, 100"):
            call()
    assert len(service.requests) == 4


def test_a_compressed_body_is_never_inflated_past_the_limit(service, connect):
    call = connect()
    call()
    service.answer(reply(200, gzip.compress(bytes(40_000_000)), content_encoding="gzip"))
    tracemalloc.start()
    try:
        with pytest.raises(HttpError, match="max_response_bytes"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("encoding", "message"), [("gzip", "not valid gzip"), ("br", "compressed with br")])
def test_a_body_that_cannot_be_inflated_is_an_error(service, connect, encoding, message):
    service.answer(reply(200, b"nonsense", content_encoding=encoding))
    with pytest.raises(HttpError, match=message):
        connect()()


def basic(text):
    return f"Basic {b64encode(text.encode()).decode()}"


@pytest.mark.parametrize(
    ("options", "header", "value"),
    [
        (BEARER, "authorization", f"Bearer {SECRET}"),
        ({"type": "basic", "username": "ann", "password": NAMED}, "authorization", basic(f"ann:{SECRET}")),
        ({"type": "basic", "username": NAMED}, "authorization", basic(f"{SECRET}:")),
        ({"type": "api_key", "key": NAMED}, "x-api-key", SECRET),
        ({"type": "api_key", "key": NAMED, "header": "Auth", "prefix": "Token "}, "auth", f"Token {SECRET}"),
    ],
)
def test_each_kind_of_auth_sends_its_header_and_hides_its_echo(service, connect, options, header, value):
    service.answer(lambda request: reply(200, request.headers[header].encode()))
    assert connect(auth=options)()["body"] in ("[redacted]", f"{value.split()[0]} [redacted]")
    assert service.sent(header) == [value]


def test_a_rotated_secret_file_is_picked_up_even_during_a_call(service, connect, tmp_path):
    file = tmp_path / "token"
    call = connect(auth={"type": "bearer", "token": {"file": file}})
    file.write_text("first\n")
    call()
    file.write_text("second\n")
    service.answer(lambda _: file.write_text("third\n") and reply(401), reply(200))
    call()
    assert service.sent("authorization") == ["Bearer first", "Bearer second", "Bearer third"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "token cannot be read"),
        (b"\n", "token is missing or empty"),
        (b"hunter2\nmore", "one line"),
        (b"hunter2\xff", "one line"),
        ("hunter2é".encode(), "not ASCII"),
    ],
)
def test_an_unusable_secret_is_named_and_nothing_is_sent(service, connect, tmp_path, content, message):
    if content:
        (tmp_path / "token").write_bytes(content)
    with pytest.raises(ConfigError, match=message) as caught:
        connect(auth={"type": "bearer", "token": {"file": tmp_path / "token"}})()
    assert "hunter2" not in repr(caught.value)
    assert not service.requests


ECHO = " ".join([SECRET, quote(SECRET, safe=""), quote_plus(SECRET), html.escape(SECRET), json.dumps(SECRET)])


def test_an_echoed_secret_reaches_neither_the_result_nor_the_log(service, connect, caplog):
    caplog.set_level(logging.DEBUG)
    service.answer(reply(307, location=f"b?t={quote(SECRET)}"), reply(200, {SECRET: [ECHO]}, etag=ECHO))
    result = connect(auth=BEARER)("GET", "a")
    hidden = '[redacted] [redacted] [redacted] [redacted] "[redacted]"'
    assert (result["body"], result["headers"]["etag"]) == ({"[redacted]": [hidden]}, hidden)
    assert "answered 200" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_short_secret_is_hidden_without_spoiling_words_that_contain_it(service, connect, monkeypatch):
    monkeypatch.setenv("PARTNER_SECRET", "4711")
    service.answer(reply(200, ["Bearer%204711", 4711, 147110, "a4711"]))
    assert connect(auth=BEARER)()["body"] == ["Bearer%20[redacted]", "[redacted]", 147110, "a4711"]


@pytest.mark.parametrize(
    "answer",
    [
        reply(403, {"got": ECHO}),
        reply(500, b"x" * 290 + SECRET.encode()),
        reply(302, location=f"/login/{quote(SECRET)}"),
        f"not HTTP {SECRET}\r\n\r\n".encode(),
    ],
    ids=["refusal", "cut excerpt", "redirect", "protocol error"],
)
def test_an_echoed_secret_reaches_no_error_traceback_or_log(service, connect, caplog, answer):
    caplog.set_level(logging.DEBUG)
    service.answer(answer)
    with pytest.raises(HttpError, match=r"\[redac") as caught:
        connect(auth=BEARER, retries=1)()
    assert caught.value.__context__ is None
    frames = [frame for frame, _ in traceback.walk_tb(caught.tb) if frame.f_code.co_filename != __file__]
    assert "hunter2" not in f"{caught.value!r} {[frame.f_locals for frame in frames]} {caplog.text}"


def test_the_proxy_of_the_environment_is_used(service, other, connect, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    connect()("GET", "orders")
    assert ([request.path for request in other.requests], service.requests) == (
        [f"{service.url}/v2/orders"],
        [],
    )


def test_other_users_of_httpx_still_log(service, connect, caplog):
    connect()()
    caplog.set_level(logging.INFO)
    httpx.get(service.url)
    assert "HTTP Request: GET" in caplog.text


def test_an_oauth2_token_is_kept_until_shortly_before_it_expires(service, other, connect, oauth, monkeypatch):
    call = connect(auth={**oauth, "scope": "read write"})
    for passed_s in (0, 400, 590):
        monkeypatch.setattr(auth, "time", SimpleNamespace(monotonic=lambda now_s=passed_s: now_s))
        call()
    assert service.sent("authorization") == ["Bearer token-1", "Bearer token-1", "Bearer token-2"]
    assert other.sent("authorization") == [basic(f"wheel:{quote(SECRET, safe='')}")] * 2
    assert other.requests[0].body == b"grant_type=client_credentials&scope=read+write"


def test_client_credentials_may_go_in_the_form_and_a_rotated_one_is_used(other, connect, oauth, monkeypatch):
    call = connect(auth={**oauth, "client_auth": "post", "audience": "api"})
    call()
    monkeypatch.setenv("PARTNER_SECRET", "rotated")
    call()
    forms = [parse_qs(request.body.decode()) for request in other.requests]
    assert [form["client_secret"] for form in forms] == [[SECRET], ["rotated"]]
    assert (forms[0]["client_id"], forms[0]["audience"]) == (["wheel"], ["api"])


def test_a_401_renews_the_token_once(service, connect, oauth):
    call = connect(auth=oauth, retries=3)
    service.answer(reply(401), reply(200, ["token-1", "token-2"]), reply(401))
    assert call()["body"] == ["[redacted]"] * 2
    with pytest.raises(HttpError, match="answered 401"):
        call()
    assert service.sent("authorization") == [f"Bearer token-{n}" for n in (1, 2, 2, 3)]


def test_threads_share_one_token_and_one_renewal(service, other, connect, oauth):
    together = threading.Barrier(6, timeout=60)

    def refuse_the_first_token(request):
        if request.headers["authorization"] != "Bearer token-1":
            return reply(200)
        together.wait()
        return reply(401)

    service.answer(refuse_the_first_token)
    call = connect(auth=oauth)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: call()["status"], range(6))) == [200] * 6
    assert len(other.requests) == 2


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_forked_during_a_token_request_is_not_left_waiting(other, connect, oauth):
    asked, forked = threading.Event(), threading.Event()
    token = reply(200, {"access_token": "token-1"})
    other.answer(lambda _: asked.set() or (forked.wait(60) and token), token)
    call = connect(auth=oauth, timeout=30)
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(call)
        assert asked.wait(60)
        child = multiprocessing.get_context("fork").Process(target=call)
        child.start()
        forked.set()
        child.join()
    assert (child.exitcode, parent.result()["status"]) == (0, 200)


def test_a_busy_token_endpoint_is_retried(other, connect, oauth, waits):
    other.answer(reply(429, retry_after=45), *other.answers)
    assert connect(auth=oauth, retries=1)()["status"] == 200
    assert waits == [45]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (reply(401, {"error": "invalid_client", "error_description": ECHO}), "401.*invalid_client"),
        (reply(400, {"access_token": "hunter2"}), "400"),
        (reply(307, location="/elsewhere"), "307"),
        (reply(200, b"<html>"), "200 with no usable token"),
        (reply(200, {"access_token": 7}), "200 with no usable token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_token_request_fails_the_call(service, other, connect, oauth, answer, message):
    other.answer(answer)
    with pytest.raises(HttpError, match=f"the token endpoint answered {message}") as caught:
        connect(auth=oauth, retries=2)()
    assert "hunter2" not in str(caught.value)
    assert (len(other.requests), service.requests) == (1, [])
