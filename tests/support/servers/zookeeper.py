"""ZooKeeper, alone or as an ensemble."""

import os
import re
import socket

from kazoo.client import KazooClient

from tests.support.ports import free_port
from tests.support.servers.base import Server, program, unique_name
from tests.support.waiting import wait_for

JARS = ("/usr/share/java/zookeeper.jar", "/usr/share/java/slf4j-simple.jar")
_SMALL_AND_QUICK = ("-Xmx128m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")


class _Chroots:
    def create_chroot(self):
        """Make an empty node, and return the connection string that is rooted at it."""
        path = f"/{unique_name()}"
        client = KazooClient(self.hosts, timeout=30)
        client.start(timeout=120)
        try:
            client.create(path)
        finally:
            client.stop()
            client.close()
        return self.hosts + path


class ZooKeeper(_Chroots, Server):
    """`config` holds lines of zoo.cfg, `properties` Java's -D options, and `jars` adds to the class path.

    Unless it is durable it ticks every 200 ms, so it grants sessions from 0.4 s and ends them promptly.
    """

    def __init__(self, config=None, *, durable=False, properties=None, jars=(), number=1):
        super().__init__(config, durable=durable)
        self.properties = dict(properties or {})
        self.jars = (*JARS, *jars)
        self.number = number

    @property
    def hosts(self):
        return f"{self.host}:{self.port}"

    def ask(self, word):
        """The answer to a four-letter command."""
        with socket.create_connection((self.host, self.port), timeout=5) as connection:
            connection.sendall(word.encode())
            with connection.makefile() as answer:
                return answer.read()

    def mode(self):
        """One of "standalone", "leader" and "follower", or None while it does not serve."""
        try:
            found = re.search(r"^Mode: (\w+)", self.ask("srvr"), re.MULTILINE)
        except OSError:
            return None
        return found and found[1]

    def _initialize(self):
        super()._initialize()
        (self.data / "myid").write_text(str(self.number))

    def _spawn(self):
        relaxed = {
            "tickTime": 200,
            "initLimit": 100,
            "syncLimit": 25,
            "maxSessionTimeout": 60_000,
            "forceSync": "no",
            "preAllocSize": 1024,
        }
        settings = {
            "dataDir": self.data,
            "clientPortAddress": self.host,
            "clientPort": self.port,
            "maxClientCnxns": 0,
            "admin.enableServer": "false",
            "4lw.commands.whitelist": "*",
            **({"tickTime": 2000, "initLimit": 10, "syncLimit": 5} if self.durable else relaxed),
            **self.config,
        }
        (self.folder / "zoo.cfg").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        return self._run(
            program("java"),
            *_SMALL_AND_QUICK,
            *(f"-D{key}={value}" for key, value in self.properties.items()),
            *("-cp", os.pathsep.join(map(str, self.jars))),
            "org.apache.zookeeper.server.quorum.QuorumPeerMain",
            self.folder / "zoo.cfg",
        )

    def _is_ready(self):
        return self.mode()


class Ensemble(_Chroots):
    """Three ZooKeeper servers, controlled as one. Each of `servers` can also be controlled alone."""

    def __init__(self, config=None, *, size=3, **options):
        numbers = range(1, size + 1)
        peers = {f"server.{n}": f"{Server.host}:{free_port()}:{free_port()}" for n in numbers}
        self.servers = [ZooKeeper(peers | dict(config or {}), number=n, **options) for n in numbers]

    __enter__ = Server.__enter__
    __exit__ = Server.__exit__

    @property
    def hosts(self):
        return ",".join(server.hosts for server in self.servers)

    def leader(self):
        """The server that leads, once one does."""
        return wait_for(lambda: next((each for each in self.servers if each.mode() == "leader"), None))

    def start(self):
        # None serves until most are up.
        self._each(ZooKeeper.launch)
        self._each(ZooKeeper.wait_until_ready)
        return self

    def restart(self, wipe=False):
        self._each(ZooKeeper.wipe if wipe else ZooKeeper.stop)
        return self.start()

    def stop(self):
        self._each(ZooKeeper.stop)

    def kill(self):
        self._each(ZooKeeper.kill)

    def freeze(self):
        self._each(ZooKeeper.freeze)

    def thaw(self):
        self._each(ZooKeeper.thaw)

    def close(self):
        self._each(ZooKeeper.close)

    def _each(self, action):
        for server in self.servers:
            action(server)
