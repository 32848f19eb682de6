"""Members freeze or are cut off, and ZooKeeper goes away."""

import sys
import threading

import pytest
from kazoo.protocol.connection import ConnectionHandler

from celery_wheel.cluster.rules.assignment import Assignment
from celery_wheel.cluster.rules.capacity import NodeReport
from celery_wheel.cluster.zookeeper import probe
from tests.integration.cluster.members import (
    EVERYTHING,
    SHORT_S,
    assignments_shown,
    forget_views,
    settings,
    shared,
)
from tests.support import Ensemble, Process, ZooKeeper, wait_for
from tests.support.variants import soaking

# A leader that waits this long for absent owners outlasts any stall of a busy machine.
PATIENT_S = 60

LEADER_PROCESS = """
import signal, sys, time
from celery_wheel.cluster.zookeeper import Cluster
from celery_wheel.cluster.rules.capacity import NodeReport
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


def test_nothing_moves_when_every_session_expires_together(start, zookeeper_hosts, proxy):
    links = [proxy(zookeeper_hosts) for _ in "ab"]
    a, b = (
        start(n, link.url, session_timeout=4, rejoin_s=PATIENT_S) for n, link in zip("ab", links, strict=True)
    )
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


@pytest.mark.parametrize("wipe", [*soaking(False), True], ids=["restarted", "wiped"])
def test_nothing_moves_when_zookeeper_comes_back(start, closing, proxy, wipe):
    server, in_sql = closing(ZooKeeper()), {}
    late = proxy(server.hosts)
    hosts = [server.hosts, server.hosts, late.url]
    nodes = [
        start(n, f"{h}/made/by/us", owners=lambda: in_sql, rejoin_s=PATIENT_S)
        for n, h in zip("abc", hosts, strict=True)
    ]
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


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_node_joins_even_if_kazoos_thread_dies_before_it_connects(start, zookeeper_hosts, monkeypatch):
    def fail_once(handler):
        monkeypatch.undo()
        raise OSError("Too many open files")

    monkeypatch.setattr(ConnectionHandler, "_expand_client_hosts", fail_once)
    shared(start("a", zookeeper_hosts))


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
