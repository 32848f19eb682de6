"""Nodes against real ZooKeeper."""

import logging
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError

from celery_wheel.cluster import Cluster, ClusterError, leader, probe
from celery_wheel.cluster.session import Session
from celery_wheel.cluster.tree import Tree
from celery_wheel.core.assignment import Assignment, NodeReport
from celery_wheel.core.errors import ConfigError, StoreError
from celery_wheel.core.identity import PARTITIONS
from celery_wheel.settings import Settings
from tests.support import PASSWORD, Ensemble, Process, ZooKeeper, free_port, wait_for
from tests.support.servers.base import unique_name

EVERYTHING = frozenset(range(PARTITIONS))
# For a session that must not expire however busy the machine is, and for one that the test waits out.
LONG_S, SHORT_S = 30, 2


def settings(hosts, session_timeout=LONG_S, namespace="default", **options):
    return Settings(
        url="sqlite://",
        zookeeper=hosts,
        session_timeout=session_timeout,
        namespace=namespace,
        zookeeper_options=options,
    )


class Node(Cluster):
    """Keeps every view that it was told about."""

    def __init__(self, settings, node_id, store_id, **keywords):
        super().__init__(settings, node_id, store_id, lambda: self.views.append(self.view), **keywords)
        self.id, self.views = node_id, []


@pytest.fixture
def start():
    nodes = []

    def start(name, hosts, store_id="store", owners=dict, joined=True, **options):
        node = Node(settings(hosts, **options), name, store_id, owners=owners)
        nodes.append(node)
        node.report(NodeReport())
        node.start()
        if joined:
            wait_for(lambda: node.view.connected)
        return node

    yield start
    for node in nodes:
        node.stop()


@pytest.fixture
def stranger():
    """Makes a client without credentials."""
    clients = []

    def connect(hosts):
        clients.append(KazooClient(hosts, timeout=LONG_S))
        clients[-1].start(60)
        return clients[-1]

    yield connect
    for client in clients:
        client.stop()
        client.close()


@pytest.fixture
def patient(monkeypatch):
    """Waits for absent owners for longer than a busy machine can hold them up."""
    monkeypatch.setattr(leader, "REJOIN_S", 60)


def shared(*nodes):
    """The assignment, once all agree that it divides everything between them."""

    def agreed():
        views = [node.view for node in nodes]
        assert all(view.connected and view.assigned for view in views), views
        assert all(view.assignment == views[0].assignment for view in views)
        assert all(sorted(view.members) == sorted(node.id for node in nodes) for view in views)
        assert sorted(partition for view in views for partition in view.assigned) == sorted(EVERYTHING)
        return dict(views[0].assignment)

    return wait_for(agreed, ignore=AssertionError)


def assignments_shown(*nodes):
    return [dict(view.assignment) for node in nodes for view in node.views if view.assignment]


def forget_views(*nodes):
    for node in nodes:
        node.views.clear()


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


def test_reported_load_moves_partitions_and_outlives_the_leader(start, zookeeper_hosts, monkeypatch):
    monkeypatch.setattr("celery_wheel.core.assignment._PATIENCE_S", 0)
    monkeypatch.setattr(leader, "_REVIEW_S", 0)
    a, b, c = (start(name, zookeeper_hosts) for name in "abc")
    hot = frozenset(sorted(shared(a, b, c)["a"])[:6])
    a.report(NodeReport(loads=dict.fromkeys(hot, 50.0)))
    wait_for(lambda: [len(node.view.assigned & hot) for node in (a, b, c)] == [2, 2, 2])
    a.stop()
    d = start("d", zookeeper_hosts)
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


LEADER_PROCESS = """
import signal, sys, time
from celery_wheel.cluster import Cluster
from celery_wheel.core.assignment import NodeReport
from celery_wheel.settings import Settings
settings = Settings(url="sqlite://", zookeeper=sys.argv[1], session_timeout=2)
node = Cluster(settings, "a", "store", lambda: None)
node.report(NodeReport())
def look(*_):
    view = node.view
    print("thawed:" + (" stale" if view.connected and view.leader == "a" else ""), flush=True)
signal.signal(signal.SIGCONT, look)
node.start()
while True:
    time.sleep(0.001)
"""


def test_a_frozen_leader_is_replaced_knows_it_on_thawing_and_rejoins(start, zookeeper_hosts, tmp_path):
    process = Process([sys.executable, "-c", LEADER_PROCESS, zookeeper_hosts], tmp_path / "log")
    try:
        wait_for(lambda: probe(settings(zookeeper_hosts), 30).leader == "a")
        b = start("b", zookeeper_hosts)
        wait_for(lambda: len(b.view.assigned) == 128)
        process.freeze()
        shared(b)
        process.thaw()
        wait_for(lambda: len(b.view.assigned) == 128)
        assert b.view.leader == "b"
        wait_for(lambda: "thawed:" in process.tail())
        assert "stale" not in process.tail()
    finally:
        process.kill()
    shared(b)


def test_a_node_behind_a_silent_link_says_so_and_never_shows_its_old_share(start, zookeeper_hosts, proxy):
    link = proxy(zookeeper_hosts)
    a, b = start("a", link.url, session_timeout=SHORT_S), start("b", zookeeper_hosts)
    shared(a, b)
    link.freeze()
    shared(b)
    assert not a.view.connected
    wait_for(lambda: "out of reach" in (a.view.error or ""))
    a.report(NodeReport(able=False))
    forget_views(a)
    link.heal()
    wait_for(lambda: a.view.connected and a.view.members == ("b", "a"))
    assert not any(view.assigned for view in a.views if view.connected)


def test_the_only_node_rejoins_after_its_session_expires(start, zookeeper_hosts, proxy):
    link = proxy(zookeeper_hosts)
    node = start("a", link.url, session_timeout=SHORT_S)
    shared(node)
    link.cut()
    wait_for(lambda: not probe(settings(zookeeper_hosts), 30).members)
    link.heal()
    shared(node)
    assert node.view.error is None


@pytest.mark.usefixtures("patient")
def test_nothing_moves_when_every_session_expires_together(start, zookeeper_hosts, proxy):
    links = [proxy(zookeeper_hosts) for _ in "ab"]
    a, b = (start(n, link.url, session_timeout=4) for n, link in zip("ab", links, strict=True))
    before = shared(a, b)
    for link in links:
        link.cut()
    wait_for(lambda: not probe(settings(zookeeper_hosts), 30).members)
    links[1].heal()
    wait_for(lambda: b.view.connected)
    assert (b.view.members, b.view.assignment) == (("b",), before)
    links[0].heal()
    assert shared(a, b) == before


def test_a_broken_connection_costs_neither_the_session_nor_the_leaders_watches(start, zookeeper_hosts, proxy):
    link = proxy(zookeeper_hosts)
    a, b = start("a", link.url), start("b", zookeeper_hosts)
    shared(a, b)
    link.cut()
    wait_for(lambda: not a.view.connected)
    b.report(NodeReport(able=False))
    link.heal()
    wait_for(lambda: a.view.connected and a.view.assigned == EVERYTHING)
    assert a.view.leader == "a"


def test_a_node_that_starts_without_zookeeper_joins_unaided(start, zookeeper_hosts, proxy):
    link = proxy(zookeeper_hosts)
    link.cut()
    node = start("a", link.url, joined=False)
    assert "refused" in wait_for(lambda: node.view.error)
    assert (node.view.connected, node.view.assigned) == (False, frozenset())
    link.heal()
    shared(node)


def test_stopping_does_not_wait_for_a_silent_server_and_leaves_no_thread(start, zookeeper_hosts, proxy):
    link = proxy(zookeeper_hosts)
    threads = set(threading.enumerate())
    node = start("a", link.url)
    link.freeze()
    node.stop(0.1)
    assert not node.view.connected
    link.cut()
    wait_for(lambda: not [t for t in set(threading.enumerate()) - threads if "asyncio" not in t.name])


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("wipe", [False, True], ids=["restarted", "wiped"])
def test_nothing_moves_when_zookeeper_comes_back(start, closing, proxy, wipe):
    server, in_sql = closing(ZooKeeper()), {}
    late = proxy(server.hosts)
    hosts = [server.hosts, server.hosts, late.url]
    nodes = [start(n, f"{h}/made/by/us", owners=lambda: in_sql) for n, h in zip("abc", hosts, strict=True)]
    before = shared(*nodes)
    in_sql.update(Assignment(before).owners)
    late.cut()
    server.kill()
    wait_for(lambda: not any(node.view.connected for node in nodes))
    forget_views(*nodes)
    server.restart(wipe)
    wait_for(lambda: all(node.view.connected and node.view.assigned for node in nodes[:2]))
    late.heal()
    assert shared(*nodes) == before
    assert all(shown == before for shown in assignments_shown(*nodes))


def test_owners_that_do_not_come_back_are_given_up(start, zookeeper_hosts):
    node = start("a", zookeeper_hosts, owners=lambda: dict.fromkeys(range(100), "dead"))
    shared(node)
    assert assignments_shown(node)[0] == {"dead": frozenset(range(100)), "a": frozenset(range(100, 256))}


def test_a_leader_that_cannot_ask_sql_still_assigns(start, zookeeper_hosts):
    def owners():
        raise StoreError("down")

    assert shared(start("a", zookeeper_hosts, owners=owners)) == {"a": EVERYTHING}


def test_an_ensemble_that_loses_its_own_leader_moves_nothing(start, closing):
    ensemble = closing(Ensemble())
    nodes = [start(name, f"{ensemble.hosts}/app") for name in "abc"]
    before = shared(*nodes)
    forget_views(*nodes)
    ensemble.leader().kill()
    wait_for(lambda: all(node.views for node in nodes))
    assert shared(*nodes) == before
    assert all(shown == before for shown in assignments_shown(*nodes))
    nodes.pop(0).stop()
    shared(*nodes)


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
    reports = {"a": NodeReport(), "b": NodeReport()}
    assert probe(asked, 30) == replace(
        empty, members=("b", "a"), leader="b", store_id="store", reports=reports
    )


def test_a_probe_names_the_setting_when_nothing_answers():
    with pytest.raises(ClusterError, match=r"out of reach.*wheel_zookeeper"):
        probe(settings(f"127.0.0.1:{free_port()}"), 0.2)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A server that knows one SASL user, and has a second port that demands TLS with a client certificate."""
    folder = tmp_path_factory.mktemp("secure")
    for name in ("server", "client"):
        command = (
            f"openssl req -x509 -nodes -newkey rsa:2048 -subj /CN={name} -keyout {name}.key -out {name}.crt"
        )
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    (folder / "server.pem").write_text(
        (folder / "server.key").read_text() + (folder / "server.crt").read_text()
    )
    (folder / "jaas.conf").write_text(
        f'Server {{ org.apache.zookeeper.server.auth.DigestLoginModule required user_app="{PASSWORD}"; }};'
    )
    config = {
        "authProvider.1": "org.apache.zookeeper.server.auth.SASLAuthenticationProvider",
        "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
        "secureClientPortAddress": "127.0.0.1",
        "secureClientPort": free_port(),
        "ssl.keyStore.location": folder / "server.pem",
        "ssl.trustStore.location": folder / "client.crt",
        "ssl.trustStore.type": "PEM",
    }
    jars = Path("/usr/share/java").glob("netty-*[a-km-z].jar")
    with ZooKeeper(
        config, properties={"java.security.auth.login.config": folder / "jaas.conf"}, jars=jars
    ) as zk:
        zk.tls_port = config["secureClientPort"]
        files = {"ca_file": "server.crt", "cert_file": "client.crt", "key_file": "client.key"}
        zk.tls = {"tls": True} | {option: str(folder / name) for option, name in files.items()}
        yield zk


@pytest.mark.parametrize("auth", ["digest", "sasl"])
def test_credentials_lock_our_znodes_and_reach_no_log(start, secure, stranger, caplog, auth):
    caplog.set_level(1)
    hosts = f"{secure.hosts}/{unique_name()}"
    login = {"auth": auth, "username": "app", "password": PASSWORD}
    shared(start("a", hosts, **login), start("b", hosts, **login))
    for path in ("", "/members", "/assignment"):
        with pytest.raises(NoAuthError):
            stranger(hosts).get(f"/celery_wheel-default{path}")

    wrong = login | {"password": f"{PASSWORD}!"}
    locked_out = start("c", hosts, joined=False, **wrong)
    wait_for(lambda: "username and password" in (locked_out.view.error or ""))
    with pytest.raises(ClusterError, match="username and password") as raised:
        probe(settings(hosts, **wrong), 30)
    wait_for(lambda: any(record.levelno == logging.ERROR for record in caplog.records))
    assert PASSWORD not in f"{caplog.text} {raised.value} {locked_out.views} {settings(hosts, **login)!r}"


def test_credentials_can_be_rolled_out_to_a_running_cluster(start, secure):
    hosts = f"{secure.hosts}/{unique_name()}"
    old = start("old", hosts)
    shared(old)
    shared(start("new", hosts, auth="digest", username="app", password=PASSWORD))
    wait_for(lambda: "denies access" in (old.view.error or ""))


def test_nodes_meet_over_tls(start, secure):
    hosts = f"127.0.0.1:{secure.tls_port}/{unique_name()}"
    shared(*(start(name, hosts, **secure.tls) for name in "abcd"))
    assert probe(settings(hosts, **secure.tls), 30).members == tuple("abcd")


def test_tls_checks_the_servers_name_and_authority_by_default(start, secure):
    by_name = f"localhost:{secure.tls_port}/{unique_name()}"
    misnamed = start("a", by_name, joined=False, **secure.tls)
    unknown = start("b", f"127.0.0.1:{secure.tls_port}", joined=False, **secure.tls | {"ca_file": None})
    wait_for(lambda: "Hostname mismatch" in (misnamed.view.error or ""))
    wait_for(lambda: "CERTIFICATE_VERIFY_FAILED" in (unknown.view.error or ""))
    shared(start("c", by_name, check_hostname=False, **secure.tls))


def test_a_tls_file_that_is_missing_stops_start_up(tmp_path):
    with pytest.raises(ConfigError, match="ca_file"):
        Node(settings("127.0.0.1", tls=True, ca_file=str(tmp_path / "none.pem")), "a", "store")
