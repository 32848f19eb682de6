"""A single reading of the cluster, which joins nothing and writes nothing."""

import threading
from dataclasses import dataclass

from celery_wheel.cluster.zookeeper.session import Session
from celery_wheel.cluster.zookeeper.tree import Tree
from celery_wheel.settings import Settings


@dataclass(frozen=True)
class Probe:
    """What ZooKeeper shows of a cluster."""

    path: str
    members: tuple[str, ...]
    leader: str | None
    store_id: str | None
    """The id of the store that the members use."""
    session_timeout_s: float
    """The timeout that the server granted, which may not be what `wheel_session_timeout` asks."""


def probe(settings: Settings, timeout_s: float = 3.0) -> Probe:
    """Connect and read the members. Raises `ClusterError` or `ConfigError`, saying what to mend."""
    answered = threading.Event()

    def on_state() -> None:
        # After one host has failed, another may still answer.
        if session.connected or session.over:
            answered.set()

    session = Session(settings, on_state)
    session.open()
    try:
        if not answered.wait(timeout_s):
            raise session.failure()
        with session.explained():
            members = Tree(session).members()
    finally:
        session.close(wait_s=1.0)
    leader = next(iter(members), None)
    return Probe(
        path=session.root,
        members=tuple(member.node_id for member in members),
        leader=leader.node_id if leader else None,
        store_id=leader.store_id if leader else None,
        session_timeout_s=session.timeout_s,
    )
