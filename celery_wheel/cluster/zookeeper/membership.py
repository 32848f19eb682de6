"""A node's place in the cluster: it joins, reports, leads when its turn comes, and learns what is its own."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from celery_wheel.base.errors import ConfigError, WheelError
from celery_wheel.base.process.service import RETRY_S, Service
from celery_wheel.cluster.rules.assignment import REBALANCE_AFTER_S, Assignment
from celery_wheel.cluster.rules.capacity import NodeReport, is_news
from celery_wheel.cluster.zookeeper.leader import Leader
from celery_wheel.cluster.zookeeper.session import ClusterError, Session
from celery_wheel.cluster.zookeeper.tree import Member, Tree
from celery_wheel.settings import Settings

_REOPEN_S = 1.0
_REPORT_EVERY_S = 60.0


@dataclass(frozen=True)
class View:
    """The cluster as one node sees it. While `connected` is False, the assignment must not be acted on."""

    connected: bool = False
    leader: str | None = None
    members: tuple[str, ...] = ()
    able: frozenset[str] = frozenset()
    """The members that the assignment was made for. If there are none, nobody will take over."""
    assigned: frozenset[int] = frozenset()
    assignment: Mapping[str, frozenset[int]] = field(default_factory=dict)
    error: str | None = None
    refusal: str | None = None
    """Why this node must not run at all."""
    is_foreign: bool = False
    """Whether it has found members with another database than its own, and has never been one itself."""


class Cluster(Service):
    """Keeps one node a member in ZooKeeper, and `view` up to date.

    `node_id` must be unique to the process. `owners` gives the owners that SQL knows, and must not raise. A
    leader waits `rejoin_s` for owners that have lost their sessions, as all do when ZooKeeper is wiped.

    Raises `ConfigError` for a setting that cannot work. Nothing is opened before `start`.
    """

    def __init__(
        self,
        settings: Settings,
        node_id: str,
        store_id: str,
        on_change: Callable[[], object],
        *,
        owners: Callable[[], Mapping[int, str]] = dict,
        rejoin_s: float = 3.0,
        rebalance_after_s: float = REBALANCE_AFTER_S,
    ) -> None:
        super().__init__("ZooKeeper client")
        self._settings, self._node_id, self._store_id = settings, node_id, store_id
        self._on_change, self._owners, self._rejoin_s = on_change, owners, rejoin_s
        self._rebalance_after_s = rebalance_after_s
        self._shown = (View(), math.inf)
        self._latest = self._written = NodeReport(weight=settings.weight, able=False)
        self._written_s = 0.0
        self._opened = False
        self._open_at_s = 0.0
        self._rejoined_s = -math.inf
        self._new_session()

    @property
    def view(self) -> View:
        view, trusted_until_s = self._shown
        # A process that thaws reads this before any thread has found out that its session is gone.
        return view if time.monotonic() < trusted_until_s else replace(view, connected=False)

    def report(self, report: NodeReport) -> None:
        """Pass on how this node fares. It is written at once only if the leader might act on it."""
        self._latest = report
        if is_news(self._written, report):
            self.wake()

    def stop(self, timeout_s: float = 1.0) -> None:
        """Leave the cluster. Others see it at once if ZooKeeper is in reach."""
        super().stop(timeout_s)
        self._session.close(timeout_s)
        self._show(replace(self.view, connected=False))

    def step(self) -> float | None:
        if self.view.refusal:
            return None
        if not self._opened and time.monotonic() >= self._open_at_s:
            self._opened, self._open_at_s = True, time.monotonic() + _REOPEN_S
            self._session.open()
        try:
            with self._session.explained():
                if self._session.connected:
                    return self._take_part()
            if self._session.failed:
                raise self._session.failure()
        except ConfigError as error:
            self._session.close()
            self._show(View(error=str(error), refusal=str(error), is_foreign=True))
            return None
        except Exception as error:
            is_foreign = bool(self._strangers and not self._was_member) or self.view.is_foreign
            self._show(replace(self.view, connected=False, error=str(error), is_foreign=is_foreign))
            if self._session.over:
                self._session.close()
                self._new_session()
            raise
        if self.error:
            raise ClusterError(self.error)  # A new session has mended nothing until it connects.
        return RETRY_S

    @property
    def _was_member(self) -> bool:
        return bool(self.view.members)

    def _new_session(self) -> None:
        self._session = Session(self._settings, self.wake)
        self._opened = False
        self._tree = Tree(self._session)
        self._name: str | None = None
        self._leader: Leader | None = None
        self._seen: set[str] = set()
        self._strangers: dict[str, float] = {}

    def _take_part(self) -> float:
        began_s = time.monotonic()
        members = self._members()
        me = next(member for member in members if member.name == self._name)
        report = self._latest
        if is_news(self._written, report) or began_s - self._written_s > _REPORT_EVERY_S:
            self._tree.write_report(me, report)
            self._written, self._written_s = report, began_s
        assignment = self._tree.assignment(self._store_id, self._watch)
        if members[0] == me:
            if self._leader is None:
                just_back = began_s < self._rejoined_s + self._rejoin_s
                self._leader = Leader(
                    self._tree, self.wake, self._owners, self._rejoin_s, just_back, self._rebalance_after_s
                )
            assignment = self._leader.lead(members, assignment, self._seen)
        assignment = assignment or Assignment()
        view = View(
            connected=True,
            leader=members[0].node_id,
            members=tuple(member.node_id for member in members),
            able=assignment.able,
            assigned=assignment.partitions.get(self._node_id, frozenset()),
            assignment=MappingProxyType(assignment.partitions),
        )
        self._show(view, began_s + self._session.timeout_s * 2 / 3)
        return RETRY_S if self._leader and self._leader.awaited else min(self._session.timeout_s / 4, 2.5)

    def _members(self) -> list[Member]:
        """Return the members that share this node's database, joining until it is among them exactly once."""
        while True:
            members = self._tree.members(self._watch)
            mine = [member for member in members if member.node_id == self._node_id]
            if members and members[0].store_id != self._store_id:
                for member in mine:
                    self._tree.remove(member)
                raise self._wrong_store_error(members[0])
            if [member.name for member in mine] == [self._name]:
                members = [member for member in members if member.store_id == self._store_id]
                self._seen.update(member.node_id for member in members)
                return members
            if all(member.name != self._name for member in mine):
                self._join()
            # Left by an earlier session, or by a request whose reply was lost.
            for member in mine:
                if member.name != self._name:
                    self._tree.remove(member)

    def _join(self) -> None:
        self._tree.prepare()
        self._leader, self._written, self._written_s = None, self._latest, time.monotonic()
        self._name = self._tree.join(self._store_id, self._node_id, self._written)
        if self._was_member:
            self._rejoined_s = time.monotonic()

    def _wrong_store_error(self, stranger: Member) -> WheelError:
        message = (
            f"Node {stranger.node_id} is at {self._session.root} in ZooKeeper too, with another database. "
            "Give all nodes of an app the same wheel_url, and each app its own wheel_namespace or its own "
            "path in wheel_zookeeper."
        )
        # A killed node stays listed for its timeout and one of the server's ticks, at most half as much.
        listed_s = time.monotonic() - self._strangers.setdefault(stranger.name, time.monotonic())
        alive = listed_s > 1.5 * self._session.timeout_s + 1
        # A node that was here first keeps firing, so that a stray one cannot bring a cluster down.
        return ConfigError(message) if alive and not self._was_member else ClusterError(message)

    def _watch(self, _event: object) -> None:
        self.wake()

    def _show(self, view: View, trusted_until_s: float = math.inf) -> None:
        before, self._shown = self.view, (view, trusted_until_s)
        if view != before:
            self._on_change()
