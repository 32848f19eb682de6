"""How long kazoo waits on a connection."""

import socket
import threading
from contextlib import closing

import pytest

from celery_wheel.cluster.zookeeper.sockets import SocketHandler
from celery_wheel.settings.zookeeper import ZooKeeperOptions

SESSION_S, FOREVER_S = 0.3, 86_400


@pytest.fixture
def link():
    handler = SocketHandler(ZooKeeperOptions())
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = handler.create_connection(server.getsockname(), "localhost", SESSION_S)
        with closing(ours), closing(server.accept()[0]) as theirs:
            yield lambda: handler.select([ours], [], [], FOREVER_S)[0], ours, theirs


def test_a_server_that_accepts_and_never_answers_is_given_up(link):
    readable, _, _ = link
    assert readable() == []


def test_once_it_has_answered_kazoo_chooses_how_long_to_wait(link):
    readable, ours, theirs = link
    theirs.sendall(b"1")
    assert readable() == [ours]
    ours.recv(1)
    threading.Timer(SESSION_S, theirs.sendall, [b"2"]).start()
    assert readable() == [ours]
