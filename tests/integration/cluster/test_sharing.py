"""Members share the partitions through real ZooKeeper, and keep apart from other clusters."""

from dataclasses import replace

import pytest

from celery_wheel.cluster.rules.assignment import Assignment
from celery_wheel.cluster.rules.capacity import NodeReport
from celery_wheel.cluster.zookeeper import ClusterError, probe
from celery_wheel.cluster.zookeeper.session import Session
from celery_wheel.cluster.zookeeper.tree import Tree
from tests.integration.cluster.members import EVERYTHING, SHORT_S, settings, shared
from tests.support import free_port, wait_for


def test_nodes_share_the_partitions_under_the_oldest(start, zookeeper_hosts):
    nodes = [start(name, zookeeper_hosts) for name in ("z", "beat@host:1/é", "a")]
    assert [len(held) for held in shared(*nodes).values()] == pytest.approx([85] * 3, abs=2)
    assert {node.view.leader for node in nodes} == {"z"}
    wait_for(lambda: all(node.views[-1] == node.view for node in nodes))


@pytest.mark.parametrize("leaving", [0, 1], ids=["the leader", "a follower"])
def test_a_stopping_node_hands_over_before_it_leaves(start, zookeeper_hosts, leaving):
    nodes = [start(name, zookeeper_hosts) for name in "abc"]
    before = shared(*nodes)
    node = nodes.pop(leaving)
    node.report(NodeReport(able=False))
    wait_for(lambda: node.view.able == {other.id for other in nodes} and not node.view.assigned)
    handed_over = node.view.assignment
    node.stop()
    assert not node.view.connected
    assert shared(*nodes) == handed_over
    assert all(before[other.id] < other.view.assigned for other in nodes)


def test_the_last_node_learns_that_nobody_will_take_over(start, zookeeper_hosts):
    node = start("a", zookeeper_hosts)
    shared(node)
    node.report(NodeReport(able=False))
    wait_for(lambda: not node.view.able)
    assert node.view.assigned == EVERYTHING


def test_reported_load_moves_partitions_and_outlives_the_leader(start, zookeeper_hosts):
    a, b, c = (start(name, zookeeper_hosts, rebalance_after_s=0) for name in "abc")
    hot = frozenset(sorted(shared(a, b, c)["a"])[:6])
    a.report(NodeReport(loads=dict.fromkeys(hot, 50.0)))
    wait_for(lambda: [len(node.view.assigned & hot) for node in (a, b, c)] == [2, 2, 2])
    a.stop()
    d = start("d", zookeeper_hosts, rebalance_after_s=0)
    assert [len(held & hot) for held in shared(b, c, d).values()] == [2, 2, 2]


def test_an_idle_cluster_writes_nothing(start, zookeeper_hosts, stranger):
    node = start("a", zookeeper_hosts)
    before = shared(node)
    client, path = stranger(zookeeper_hosts), "/celery_wheel-default"
    (member,) = client.get_children(f"{path}/members")
    node.report(NodeReport(rate=1))
    other = start("b", zookeeper_hosts)
    assert shared(node, other) != before
    assert client.exists(f"{path}/members/{member}").version == 0
    assert client.exists(f"{path}/assignment").version == 2


def test_a_stale_leader_cannot_overwrite_an_assignment(zookeeper_hosts):
    session = Session(settings(zookeeper_hosts), lambda: None)
    session.open()
    try:
        wait_for(lambda: session.connected)
        old, new = Tree(session), Tree(session)
        old.prepare()
        for tree, name in ((old, "old"), (new, "new")):
            tree.join("store", name, NodeReport())
            assert tree.assignment("store", None) is None
        first, second = new.members()
        assert new.write_assignment(second, Assignment({"new": EVERYTHING}))
        assert not old.write_assignment(first, Assignment({"old": EVERYTHING}))
        new.remove(first)
        old.assignment("store", None)
        assert not old.write_assignment(first, Assignment({"old": EVERYTHING}))
        assert old.assignment("store", None).partitions == {"new": EVERYTHING}
    finally:
        session.close(5)


def test_a_cluster_mends_znodes_that_were_spoiled_or_deleted(start, zookeeper_hosts, stranger):
    nodes = [start(name, zookeeper_hosts) for name in "ab"]
    shared(*nodes)
    client, path = stranger(zookeeper_hosts), "/celery_wheel-default"
    client.create(f"{path}/members/junk")
    client.set(f"{path}/assignment", b"\x80junk")
    wait_for(lambda: client.get(f"{path}/assignment")[0].startswith(b"{"))
    for name in [*(f"members/{name}" for name in client.get_children(f"{path}/members")), "assignment"]:
        client.delete(f"{path}/{name}")
    wait_for(lambda: len(client.get_children(f"{path}/members")) == 2 and client.exists(f"{path}/assignment"))
    shared(*nodes)


def test_a_node_with_another_database_is_refused_and_disturbs_nobody(start, zookeeper_hosts):
    a = start("a", zookeeper_hosts)
    stray = start("stray", zookeeper_hosts, store_id="other", joined=False, session_timeout=1)
    assert "wheel_url" in wait_for(lambda: stray.view.refusal)
    assert not any(view.connected for view in stray.views)
    assert {view.members for view in a.views} == {("a",)}


def test_a_killed_node_of_another_database_is_waited_out(start, zookeeper_hosts, proxy):
    link = proxy(zookeeper_hosts)
    shared(start("old", link.url, store_id="other", session_timeout=SHORT_S))
    link.cut()
    assert shared(start("new", zookeeper_hosts)) == {"new": EVERYTHING}


def test_namespaces_are_separate_clusters(start, zookeeper_hosts):
    for name in "ab":
        assert shared(start(name, zookeeper_hosts, store_id=name, namespace=name)) == {name: EVERYTHING}


def test_a_probe_tells_what_is_there_and_creates_nothing(start, zookeeper_hosts, stranger):
    asked = settings(zookeeper_hosts, session_timeout=600)
    empty = probe(asked, 30)
    assert (empty.members, empty.leader, empty.store_id, empty.session_timeout_s) == ((), None, None, 60)
    assert stranger(zookeeper_hosts).get_children("/") == []
    shared(start("b", zookeeper_hosts), start("a", zookeeper_hosts))
    assert probe(asked, 30) == replace(empty, members=("b", "a"), leader="b", store_id="store")


def test_a_probe_names_the_setting_when_nothing_answers():
    with pytest.raises(ClusterError, match=r"out of reach.*wheel_zookeeper"):
        probe(settings(f"127.0.0.1:{free_port()}"), 0.2)
