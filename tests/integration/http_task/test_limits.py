import gzip
import ssl
import subprocess
import tracemalloc
from itertools import repeat

import pytest

from celery_wheel.contrib.http import HttpError
from tests.support.servers.http_service import reply, serving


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
