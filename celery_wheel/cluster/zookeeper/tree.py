"""What a cluster keeps in ZooKeeper, as JSON:

ROOT/members/STORE:NODE:SEQUENCE    ephemeral; the node's report. The lowest sequence leads.
ROOT/assignment                     the leader's last decision
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from kazoo.exceptions import NoNodeError
from kazoo.security import OPEN_ACL_UNSAFE
from pydantic import TypeAdapter, ValidationError

from celery_wheel.cluster.rules.assignment import Assignment
from celery_wheel.cluster.rules.capacity import NodeReport
from celery_wheel.cluster.zookeeper.session import Session

Watch = Callable[[Any], object]
_MEMBER = re.compile(r"([^:]*):([^:]*):(\d{10})")


@dataclass(frozen=True, order=True)
class Member:
    """A node's znode. Members sort by age, and the oldest leads."""

    sequence: int
    name: str
    store_id: str
    node_id: str


@dataclass(frozen=True)
class _Decision:
    store_id: str
    assignment: Assignment


_REPORT = TypeAdapter(NodeReport)
_DECISION = TypeAdapter(_Decision)


class Tree:
    """The znodes, as one session sees them."""

    def __init__(self, session: Session) -> None:
        self._client, self._wait, self._root = session.client, session.wait, session.root
        self._members = f"{session.root}/members"
        self._assignment = f"{session.root}/assignment"
        self._stat: Any = None
        self._decision: _Decision | None = None

    def prepare(self) -> None:
        """Create what is missing, and lock what was made before there were credentials."""
        for path in (self._members, self._assignment):
            self._wait(self._client.ensure_path_async(path))
        for path in (self._root, self._members, self._assignment) if self._client.default_acl else ():
            if self._wait(self._client.get_acls_async(path))[0] == OPEN_ACL_UNSAFE:
                self._wait(self._client.set_acls_async(path, self._client.default_acl))

    def members(self, watch: Watch | None = None) -> list[Member]:
        """Return the members, oldest first, as the ensemble's own leader knows them."""
        # A session's requests are served in order, so the second need not wait to be sent.
        synced = self._client.sync_async(self._root)
        children = self._client.get_children_async(self._members, watch)
        self._wait(synced)
        try:
            names = self._wait(children)
        except NoNodeError:
            return []
        matches = filter(None, map(_MEMBER.fullmatch, names))
        return sorted(Member(int(m[3]), m[0], unquote(m[1]), unquote(m[2])) for m in matches)

    def join(self, store_id: str, node_id: str, report: NodeReport) -> str:
        """Create a member's znode, and return its name."""
        prefix = f"{self._members}/{quote(store_id, safe='')}:{quote(node_id, safe='')}:"
        request = self._client.create_async(prefix, _REPORT.dump_json(report), ephemeral=True, sequence=True)
        return str(self._wait(request)).rpartition("/")[2]

    def remove(self, member: Member) -> None:
        with suppress(NoNodeError):
            self._wait(self._client.delete_async(f"{self._members}/{member.name}"))

    def write_report(self, member: Member, report: NodeReport) -> None:
        self._wait(self._client.set_async(f"{self._members}/{member.name}", _REPORT.dump_json(report)))

    def reports(self, members: Iterable[Member], watch: Watch | None = None) -> dict[Member, NodeReport]:
        """Read the reports of those that are still members. One whose report makes no sense is unable."""
        requests = {m: self._client.get_async(f"{self._members}/{m.name}", watch) for m in members}
        reports = {}
        for member, request in requests.items():
            try:
                reports[member] = _REPORT.validate_json(self._wait(request)[0] or b"")
            except ValidationError:
                reports[member] = NodeReport(able=False)
            except NoNodeError:
                continue
        return reports

    def assignment(self, store_id: str, watch: Watch) -> Assignment | None:
        """Read the assignment. It is None if it is missing, makes no sense, or belongs to another store."""
        stat = self._wait(self._client.exists_async(self._assignment, watch))
        if stat is None:
            self.prepare()
        if stat is None or stat != self._stat:
            data, self._stat = self._wait(self._client.get_async(self._assignment, watch))
            try:
                self._decision = _DECISION.validate_json(data or b"")
            except ValidationError:
                self._decision = None
        return self._decision.assignment if self._decision and self._decision.store_id == store_id else None

    def write_assignment(self, leader: Member, assignment: Assignment) -> bool:
        """Publish an assignment. Returns False if the leader is no member now or has not read the last one."""
        decision = _Decision(leader.store_id, assignment)
        transaction = self._client.transaction()
        transaction.check(f"{self._members}/{leader.name}", -1)
        transaction.set_data(self._assignment, _DECISION.dump_json(decision), self._stat.version)
        stat = self._wait(transaction.commit_async())[-1]
        if isinstance(stat, Exception):
            return False
        self._stat, self._decision = stat, decision
        return True
