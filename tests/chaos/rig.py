"""Real nodes and workers around real servers, each node behind links of its own."""

import contextlib
import textwrap

from celery import Celery
from sqlalchemy import NullPool, create_engine

from celery_wheel import Wheel
from tests.chaos.witness import Witness
from tests.support import Watcher, wait_for
from tests.support.nodes import OWN_SETTINGS, Links

# No worker consumes this queue, so every copy of a message is seen, and when it came.
WATCHED = "watched"

_APP = f"""
{OWN_SETTINGS}
app.conf.wheel_engine_options = {{"connect_args": {{"init_command": f"SET @pid = {{os.getpid()}}"}}}}
"""
# The database itself notes each run that a process commits, beside the node that then owned its partition.
# Any worker may commit a workflow's next step, or a task that has waited for a limit.
_AUDIT = """
    CREATE TRIGGER audit_{0} AFTER {0} ON celery_wheel_runs FOR EACH ROW
    INSERT INTO audit (run, pid, owner) SELECT NEW.id, @pid, owner FROM celery_wheel_partitions
    WHERE NEW.state = 'sending' AND NEW.workflow_run IS NULL AND NOT NEW.held_by <=> 'limit'
    AND namespace = NEW.namespace AND `partition` = NEW.`partition`
"""
# The watcher claims nothing. Its runs would be taken for vanished and sent again, which could also hide a loss.
_NEVER_CLAIMED = f"""
    CREATE TRIGGER never_claimed BEFORE UPDATE ON celery_wheel_runs FOR EACH ROW
    SET NEW.state = IF(NEW.state = 'sent' AND NEW.queue = '{WATCHED}', 'untracked', NEW.state)
"""


class Node:
    """A place for a node. `process` is the one that runs there now."""

    def __init__(self, rig, links):
        self._rig, self.links = rig, links
        self.start()

    def start(self):
        self.process = self._rig.project.beat("--loglevel=WARNING", env=self.links.env)


class Worker:
    def __init__(self, rig):
        self._rig = rig
        self.start()

    def start(self):
        self.process = self._rig.project.worker("--concurrency=2", "--loglevel=WARNING", wait=False)


class Rig(contextlib.ExitStack):
    """`databases` are MariaDB servers, which together make one store. `zookeeper` is a server or an ensemble.

    `broker` is a URL, or a server of the rig's own, which may be killed.
    """

    def __init__(self, project, databases, broker, zookeeper, source="", **settings):
        super().__init__()
        self.broker, broker_url = (None, broker) if isinstance(broker, str) else (broker, broker.url)
        self.project, self.databases, self.zookeeper = project, databases, zookeeper
        self.nodes, self.workers = [], []
        # When each worker that was killed was last alive, by its process id.
        self.killed_s, self.broker_killed_s = {}, []
        self._urls = [database.create_database() for database in databases]
        self.zookeeper_hosts = zookeeper.create_chroot()
        self._places = self._urls, broker_url, self.zookeeper_hosts
        settings = {"wheel_url": self._urls, "broker_url": broker_url, "result_expires": None, **settings}
        project.write(_APP + textwrap.dedent(source), **settings)

        app = Celery("proj", set_as_current=False)
        app.conf.update(settings)
        self.wheel = Wheel(app)
        self.callback(self.wheel.context.store.close)
        self.wheel.schedules.list()
        self.query(_NEVER_CLAIMED)
        self.watcher = self.enter_context((Witness if self.broker else Watcher)(broker_url, WATCHED))

    def add_nodes(self, count):
        added = [Node(self, self.enter_context(Links(*self._places))) for _ in range(count)]
        self.nodes += added
        return added

    def add_workers(self, count):
        self.workers += [Worker(self) for _ in range(count)]

    def wait_until_shared(self, nodes=None):
        """Until each of these nodes, and no other, owns some partitions."""
        nodes = self.nodes if nodes is None else nodes
        pids = {str(node.process.pid) for node in nodes}
        for node in nodes:
            wait_for(node.links.is_ready, 120)
        wait_for(lambda: set(self.owners().values()) == pids, 120)

    def owners(self):
        """The process id of each partition's owner, as text."""
        return {partition: _pid_of(owner) for partition, owner in self.wheel.overview.owners().items()}

    def audit_commits(self):
        self.query("CREATE TABLE audit (run CHAR(36), pid INT, owner VARCHAR(255))")
        for change in ("INSERT", "UPDATE"):
            self.query(_AUDIT.format(change))

    def unfenced_commits(self):
        rows = self.query("SELECT run, pid, owner FROM audit")
        assert rows, "The audit has noted nothing."
        return [run for run, pid, owner in rows if _pid_of(owner) != str(pid)]

    def query(self, statement):
        """The rows from every database."""
        rows = []
        for url in self._urls:
            with create_engine(url, poolclass=NullPool).begin() as connection:
                result = connection.exec_driver_sql(statement)
                rows += result.all() if result.returns_rows else []
        return rows


def _pid_of(node_id):
    return node_id and node_id.split(":")[-2]
