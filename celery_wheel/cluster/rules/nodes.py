"""What nodes tell each other and their operators through SQL."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from celery_wheel.base.errors import ConfigError
from celery_wheel.base.resources import Resources

# The upper bounds of the buckets in which lateness is counted. A last bucket takes the rest.
LATENESS_BOUNDS_S = (0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)


class Health(NamedTuple):
    """The answers to a node's /live and /ready."""

    # Why only a restart will help, if so.
    dead: str | None
    # Why it cannot fire, or cannot take its share, for now.
    unready: str | None


@dataclass(frozen=True)
class Totals:
    """What a node has counted since it started."""

    sent: int = 0
    missed: int = 0
    skipped: int = 0
    failed: int = 0
    lateness_sum_s: float = 0.0
    lateness_buckets: tuple[int, ...] = (0,) * (len(LATENESS_BOUNDS_S) + 1)


@dataclass(frozen=True)
class NodeStatus:
    """A node's own account of itself, written with each heartbeat."""

    # Two nodes with the same value can see each other's processes.
    machine: str = ""
    pid: int = 0
    # Whether it can fire this database's partitions.
    able: bool = False
    # Whether it asks all nodes to write their heartbeats quickly, and to look again at who owns what.
    alert: bool = False
    # Whether it does so when it is asked to. The first release does not.
    answers_alerts: bool = False
    leader: bool = False
    # Whether it is connected. None if it runs without ZooKeeper.
    zookeeper: bool | None = None
    problem: str | None = None
    weight: float = 1.0
    resources: Resources = field(default_factory=Resources)
    firings_per_s: float = 0.0
    p99_lateness_s: float = 0.0
    # Firings a second, by partition.
    loads: dict[int, float] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)


@dataclass(frozen=True)
class StoredNode:
    """A node as its last heartbeat in one database shows it, with the number of partitions that it owns."""

    id: str
    started_us: int
    defined_us: int
    seen_us: int
    expires_us: int
    partitions: int
    status: NodeStatus

    @property
    def role(self) -> str:
        if self.status.zookeeper is None:
            return "leader" if self.partitions else "standby"
        return "leader" if self.status.leader else "member"


@dataclass(frozen=True)
class Sample:
    """What one node sent in the seconds up to `at_us`."""

    at_us: int
    sent: int
    missed: int
    median_lateness_us: int
    p99_lateness_us: int


def authority_of(node_id: str, defined_us: int) -> str:
    """Name one node's set of entries from code. Of two such names, the greater is the later."""
    return f"{defined_us:020d} {node_id}"


def latest_authority(live: Iterable[StoredNode]) -> str | None:
    return max((authority_of(node.id, node.defined_us) for node in live), default=None)


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[3]) < 65_536:
        raise ConfigError("wheel_node_address is not a host and port. Write it like '0.0.0.0:9808'.")
    return found[1] or found[2], int(found[3])


def quantile(values: Sequence[tuple[int, int]], share: float) -> int:
    """Return a quantile of sorted values, each of which is paired with how often it occurred."""
    ranks = list(accumulate(count for _, count in values))
    return values[bisect_left(ranks, share * ranks[-1])][0] if values else 0
