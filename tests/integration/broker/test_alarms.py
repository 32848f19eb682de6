"""RabbitMQ blocks publishers while it has a memory or disk alarm."""

import math
import ssl
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from celery_wheel.broker.checks import broker_problems
from celery_wheel.broker.links.link import Postponed
from celery_wheel.context import Context
from tests.support import RabbitMQ, drain, free_port, wait_for
from tests.support.recording import make_app, record

# An alarm holds for the whole server, so these tests need one of their own.
pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def tls_port():
    return free_port()


@pytest.fixture(scope="module")
def server(certificate, tls_port):
    tls = dict(zip(("ssl_options.certfile", "ssl_options.keyfile"), certificate, strict=True))
    with RabbitMQ({"listeners.ssl.default": f"{RabbitMQ.host}:{tls_port}", **tls}) as server:
        yield server


@pytest.fixture
def app(server):
    return make_app(server.create_vhost())


@pytest.mark.parametrize("uses_tls", [False, True])
def test_a_burst_waits_out_an_alarm_on_one_connection_and_nothing_repeats(
    server, publisher_for, tls_port, certificate, uses_tls
):
    url = server.create_vhost()
    if uses_tls:
        trust = {"ca_certs": str(certificate[0]), "cert_reqs": ssl.CERT_REQUIRED}
        app = make_app(url.replace(f":{server.port}/", f":{tls_port}/"), broker_use_ssl=trust)
    else:
        app = make_app(url)
    publisher = publisher_for(app, timeout_s=2)
    # More than the sockets' buffers hold, so that a write is left half done.
    encoded_runs = [publisher.prepare(record(app, number, "x" * 50_000)) for number in range(400)]
    assert publisher.send(encoded_runs[:1]) == {}
    with ThreadPoolExecutor() as threads:
        with server.memory_alarm():
            sending = threads.submit(publisher.send, encoded_runs[1:])
            assert "alarm" in wait_for(lambda: publisher.blocked_reason)
            assert not wait([sending], timeout=7).done
            assert publisher.since_blocked_s == 0
        assert sending.result(60) == {}
    assert publisher.blocked_reason is None
    assert 0 < publisher.since_blocked_s < math.inf
    assert [message.args[0] for message in drain(url)] == list(range(400))


def test_a_thread_with_other_work_gives_up_once_and_writes_no_more(server, app, publisher_for):
    publisher = publisher_for(app, timeout_s=2, waits_out_alarms=False)
    first, second = ([publisher.prepare(record(app, number))] for number in (1, 2))
    with server.memory_alarm():
        for encoded_runs in (first, second, second):
            assert isinstance(publisher.send(encoded_runs)[0], Postponed)
            publisher.ping()
    wait_for(lambda: publisher.send(second) == {})
    assert sorted(message.args[0] for message in drain(app.conf.broker_url)) == [1, 2]


def test_check_names_an_alarm(server, app):
    with server.memory_alarm():
        (problem,) = broker_problems(app, Context.of(app).settings, timeout_s=2)
    assert "alarm" in problem.text
