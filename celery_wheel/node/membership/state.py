"""The state of a node that all its services share."""

import os
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from celery_wheel.cluster.rules.nodes import NodeStatus, StoredNode
from celery_wheel.cluster.zookeeper import Cluster, View


def new_node_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"


def _first_status() -> NodeStatus:
    # Containers may share a host's name, and yet be unable to see each other's processes.
    process_space = ""
    with suppress(OSError):
        process_space = os.readlink("/proc/self/ns/pid")
    machine = f"{socket.gethostname()} {psutil.boot_time():.0f} {process_space}"
    return NodeStatus(machine, os.getpid(), answers_alerts=True)


@dataclass
class NodeState:
    """A node's id, its status and its place in ZooKeeper. The health monitor writes it, and others read it."""

    id: str
    uses_zookeeper: bool
    status: NodeStatus = field(default_factory=_first_status)
    cluster: Cluster | None = None
    stopping: bool = False

    @property
    def view(self) -> View:
        return self.cluster.view if self.cluster else View()

    def has_exited(self, other: StoredNode) -> bool:
        """Whether another node ran on this very machine and its process is gone, which needs no waiting."""
        return other.status.machine == self.status.machine and not psutil.pid_exists(other.status.pid)
