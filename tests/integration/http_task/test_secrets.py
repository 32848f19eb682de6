import logging
import traceback
from urllib.parse import quote

import httpx
import pytest

from celery_wheel.base.errors import ConfigError
from celery_wheel.contrib.http import HttpError
from tests.integration.http_task.credentials import BEARER, ECHO, NAMED, SECRET, basic
from tests.support.servers.http_service import reply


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


def test_other_users_of_httpx_still_log(service, connect, caplog):
    connect()()
    caplog.set_level(logging.INFO)
    httpx.get(service.url)
    assert "HTTP Request: GET" in caplog.text
