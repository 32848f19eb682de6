"""Loopback ports."""

import random
import socket

from tests.support.reaper import run_folder

HOST = "127.0.0.1"

# Below the range of outgoing connections, so none of them takes the port of a server that is restarting.
# Browsers refuse port 10080.
_PORTS = range(10_100, 32_000)


def free_port():
    """A port that nothing listens on, and that no other process of this run is given."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        try:
            (run_folder() / f"{port}.port").touch(exist_ok=False)
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            continue
        return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
