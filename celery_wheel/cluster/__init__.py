"""All ZooKeeper."""

from celery_wheel.cluster.membership import Cluster, View
from celery_wheel.cluster.probe import Probe, probe
from celery_wheel.cluster.session import ClusterError

__all__ = ["Cluster", "ClusterError", "Probe", "View", "probe"]
