import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace
from urllib.parse import parse_qs, quote

import pytest

from celery_wheel.contrib.http import HttpError, auth
from tests.integration.http_task.credentials import ECHO, NAMED, SECRET, basic
from tests.support.servers.http_service import reply


@pytest.fixture
def oauth(other):
    """The auth of a connection whose token endpoint is `other`, which gives token-1, token-2 and so on."""
    numbers = count(1)
    other.answer(lambda _: reply(200, {"access_token": f"token-{next(numbers)}", "expires_in": "600"}))
    yield {"type": "oauth2", "token_url": f"{other.url}/token", "client_id": "wheel", "client_secret": NAMED}
    auth._grants.clear()  # A later test may be given the same port.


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
