"""Who a node is, and how it stands. The vitals write this, and the other services read it."""

import os
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from celery_wheel.cluster.rules.nodes import NodeStatus, StoredNode
from celery_wheel.cluster.zookeeper import Cluster, View


def _machine() -> str:
    """The same for two processes only if they can see each other. Containers may share a host's name."""
    process_space = ""
    with suppress(OSError):
        process_space = os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {process_space}"


@dataclass
class Presence:
    uses_zookeeper: bool
    id: str = field(default_factory=lambda: f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}")
    status: NodeStatus = field(default_factory=lambda: NodeStatus(_machine(), os.getpid()))
    cluster: Cluster | None = None
    stopping: bool = False

    @property
    def view(self) -> View:
        return self.cluster.view if self.cluster else View()

    def can_rely_on(self, other: StoredNode) -> bool:
        """A node that was killed on this very machine need not be waited for."""
        is_gone = other.status.machine == self.status.machine and not psutil.pid_exists(other.status.pid)
        return other.id != self.id and other.status.able and not is_gone
