"""What tests and benchmarks share: private servers, a faulty link, real Celery processes and waiting."""

from tests.support.messages import Message, Watcher, drain
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.project import Project
from tests.support.servers.base import PASSWORD, USER
from tests.support.servers.brokers import RabbitMQ, Redis
from tests.support.servers.databases import MariaDB, MySQL, PostgreSQL, mysql_family
from tests.support.servers.proxy import Proxy
from tests.support.servers.zookeeper import Ensemble, ZooKeeper
from tests.support.waiting import PATIENT_CALLS, wait_for

__all__ = [
    "PASSWORD",
    "PATIENT_CALLS",
    "USER",
    "Ensemble",
    "MariaDB",
    "Message",
    "MySQL",
    "PostgreSQL",
    "Process",
    "Project",
    "Proxy",
    "RabbitMQ",
    "Redis",
    "Watcher",
    "ZooKeeper",
    "drain",
    "free_port",
    "mysql_family",
    "wait_for",
]
