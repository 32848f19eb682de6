import socket

import pytest

from celery_wheel.contrib.http import HttpError
from tests.support.servers.http_service import reply


def test_429_5xx_and_dropped_connections_are_retried_under_one_idempotency_key(service, connect, waits):
    service.answer(reply(429, retry_after=90), reply(503), b"", reply(500, retry_after=10**9), reply(200))
    call = connect(retries=5, retry_unanswered_writes=True)
    assert call("POST")["status"] == 200
    assert waits == [90, pytest.approx(3, abs=1), pytest.approx(6, abs=2), 3600]
    call("POST")
    *first, second = service.sent("idempotency-key")
    assert len(first) == 5
    assert len(set(first)) == 1
    assert second != first[0]


def test_a_write_that_got_no_answer_is_not_repeated_but_a_read_is(service, connect):
    service.answer(b"", b"", reply(200))
    with pytest.raises(HttpError, match="may have taken effect"):
        connect(retries=2)("POST")
    assert connect(retries=2)("GET")["status"] == 200
    assert [request.method for request in service.requests] == ["POST", "GET", "GET"]


def test_a_write_that_was_never_sent_is_retried(connect, closing):
    deaf = closing(socket.socket())
    deaf.bind(("127.0.0.1", 0))
    with pytest.raises(HttpError, match="attempt 2 of 2"):
        connect(base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}", retries=1)("POST")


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
