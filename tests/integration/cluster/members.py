"""Members of a cluster, without the rest of a node."""

from celery_wheel.base.ids import PARTITIONS
from celery_wheel.cluster.zookeeper import Cluster
from celery_wheel.settings import Settings
from tests.support import wait_for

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
