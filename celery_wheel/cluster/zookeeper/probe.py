"""One look at the cluster, which joins nothing and writes nothing."""

import threading
from dataclasses import dataclass

from celery_wheel.cluster.zookeeper.session import Session
from celery_wheel.cluster.zookeeper.tree import Tree
from celery_wheel.settings import Settings


@dataclass(frozen=True)
class Probe:
    path: str
    members: tuple[str, ...]
    leader: str | None
    store_id: str | None
    """Of the database that the members use."""
    session_timeout_s: float
    """As the server granted it, which may not be what `wheel_session_timeout` asks."""


def probe(settings: Settings, timeout_s: float = 3.0) -> Probe:
    """Raises `ClusterError` or `ConfigError`, saying what to mend."""
    answered = threading.Event()
    session = Session(settings, answered.set)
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
