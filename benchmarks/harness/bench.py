"""What a benchmark's `run` is handed: servers, projects, and a place for its figures."""

import contextlib
import tempfile

from benchmarks.harness.figures import Figure, Grid
from tests.support import MariaDB, PostgreSQL, Project, RabbitMQ, Redis, ZooKeeper
from tests.support.reaper import run_folder

_SERVERS = {"mariadb": MariaDB, "postgresql": PostgreSQL, "rabbitmq": RabbitMQ, "zookeeper": ZooKeeper}


class Bench:
    """Servers start when first asked for, keep their default durability, and end with the benchmark."""

    def __init__(self, quick, only=()):
        self.quick = quick
        self._only = [text.lower() for text in only] or [""]
        self.figures = []
        self.grids = []
        self._servers = {}
        self._stack = contextlib.ExitStack()

    def size(self, full, quick):
        """`full`, or under --quick a size that only shows that the benchmark works."""
        return quick if self.quick else full

    def cases(self, by_label):
        """Those of a benchmark's cases that --only selects."""
        return {
            label: case for label, case in by_label.items() if any(t in label.lower() for t in self._only)
        }

    def record(self, work, ours, unit, **details):
        """Add a row to the table. `details` are `Figure`'s: peers, better, target and note."""
        figure = Figure(work, ours, unit, **details)
        self.figures.append(figure)
        print(f"  {work}: {figure.show(ours)}", flush=True)

    def grid(self, title, unit, better="lower"):
        """Add a table with a column for each setup, to `put` figures in."""
        self.grids.append(Grid(title, unit, better))
        return self.grids[-1]

    def enter(self, context):
        """Enter a context manager, and leave it when the benchmark or the enclosing `trial` ends."""
        return self._stack.enter_context(context)

    @contextlib.contextmanager
    def trial(self):
        """Ends the projects and Redis servers made inside it, so that they do not weigh on the next trial."""
        outer = self._stack
        try:
            with contextlib.ExitStack() as self._stack:
                yield
        finally:
            self._stack = outer

    def server(self, server_class):
        """The benchmark's one server of this class."""
        if server_class not in self._servers:
            self._servers[server_class] = server_class(durable=True)
        return self._servers[server_class].start()

    def warm_up(self, *kinds):
        """Start now the servers that these kinds of database or broker need, if any."""
        for kind in _SERVERS.keys() & kinds:
            self.server(_SERVERS[kind])

    def database(self, kind="mariadb"):
        """The URL of an empty database: "mariadb", "postgresql" or "sqlite"."""
        if kind == "sqlite":
            return f"sqlite:///{self._folder()}/wheel.sqlite3"
        return self.server(_SERVERS[kind]).create_database()

    def broker(self, kind="redis"):
        """The URL of an empty broker: "redis" or "rabbitmq"."""
        if kind == "redis":
            return self.enter(Redis(durable=True)).url
        server = self.server(_SERVERS[kind])
        url = server.create_vhost()
        self._stack.callback(server.delete_vhost, url)
        return url

    def zookeeper(self):
        """The connection string of an empty chroot."""
        return self.server(ZooKeeper).create_chroot()

    def project(self):
        return self.enter(Project(self._folder()))

    def close(self):
        try:
            self._stack.close()
        finally:
            for server in self._servers.values():
                server.close()

    def _folder(self):
        return tempfile.mkdtemp(dir=run_folder())
