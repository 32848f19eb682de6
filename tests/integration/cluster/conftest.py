import pytest
from kazoo.client import KazooClient

from celery_wheel.cluster.rules.assignment import REBALANCE_AFTER_S
from celery_wheel.cluster.rules.capacity import NodeReport
from tests.integration.cluster.members import LONG_S, Node, settings
from tests.support import wait_for


@pytest.fixture
def start():
    nodes = []

    def start(
        name,
        hosts,
        store_id="store",
        owners=dict,
        joined=True,
        rejoin_s=3.0,
        rebalance_after_s=REBALANCE_AFTER_S,
        **options,
    ):
        timings = {"rejoin_s": rejoin_s, "rebalance_after_s": rebalance_after_s}
        node = Node(settings(hosts, **options), name, store_id, owners=owners, **timings)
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
