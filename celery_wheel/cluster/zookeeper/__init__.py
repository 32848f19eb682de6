"""Membership, the election of a leader and the assignment of partitions, through ZooKeeper."""

from celery_wheel.cluster.zookeeper.membership import Cluster, View
from celery_wheel.cluster.zookeeper.probe import Probe, probe
from celery_wheel.cluster.zookeeper.session import ClusterError

__all__ = ["Cluster", "ClusterError", "Probe", "View", "probe"]
