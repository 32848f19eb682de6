"""What `compat/kazoo.py` learns from kazoo's private parts. These fail when kazoo changes them."""

import logging
import socket

import pytest

from celery_wheel.compat.kazoo import ObservedClient
from tests.support import wait_for
from tests.support.ports import HOST, free_port


@pytest.fixture
def connect():
    clients = []

    def connect(hosts, timeout=10, **options):
        clients.append(ObservedClient(hosts, timeout, on_change=lambda: None, **options))
        clients[-1].start_async()
        return clients[-1]

    yield connect
    for client in clients:
        client.stop()
        client.close()


def test_the_granted_timeout_is_the_servers_and_no_password_is_logged(connect, zookeeper_hosts, caplog):
    caplog.set_level(1)
    logging.getLogger("witness").debug("The log is being captured.")
    hosts = zookeeper_hosts.partition("/")[0]
    within, beyond = connect(hosts, 7.001, auth_data=[("digest", "me:secret")]), connect(hosts, 86_400)
    for client in (within, beyond):
        wait_for(lambda client=client: client.connected)
        client.exists("/")
    assert within.granted_timeout_s == pytest.approx(7.001, abs=0.0011)
    assert 7 < beyond.granted_timeout_s < 86_400
    assert (within.connect_problem, within.has_given_up) == (None, False)
    assert [record.name for record in caplog.records] == ["witness"]


def test_a_client_remembers_its_last_transaction_until_told_to_forget_it(connect, zookeeper_hosts):
    client = connect(zookeeper_hosts)
    wait_for(lambda: client.connected)
    client.ensure_path("/written")
    assert client.last_zxid > 0
    client.forget_last_transaction()
    assert client.last_zxid == 0


def test_a_refused_connection_is_named_and_so_is_giving_up(connect):
    client = connect(f"{HOST}:{free_port()}", connection_retry={"max_tries": 1})
    wait_for(lambda: client.has_given_up)
    assert "refused" in client.connect_problem


def test_a_host_that_does_not_resolve_is_named(connect, monkeypatch):
    def unknown(*_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    client = connect(f"{HOST}:{free_port()}")
    assert "cannot resolve" in wait_for(lambda: client.connect_problem)
