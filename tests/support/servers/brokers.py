"""Redis and RabbitMQ."""

import base64
import http.client
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import redis

from tests.support.ports import free_port, is_listening
from tests.support.servers.base import PASSWORD, USER, Server, program, unique_name

RABBITMQ_VARIABLE = "WHEEL_TEST_RABBITMQ"


class Redis(Server):
    """Keeps nothing across a restart unless it is durable or given `{"appendonly": "yes"}`."""

    not_ready = (redis.ConnectionError,)

    @property
    def url(self):
        password = self.config.get("requirepass")
        return f"redis://{f':{password}@' if password else ''}{self.host}:{self.port}/0"

    def client(self):
        return redis.Redis.from_url(self.url)

    def _spawn(self):
        relaxed = {} if self.durable else {"save": ""}
        settings = {"bind": self.host, "port": self.port, "dir": self.data, **relaxed, **self.config}
        options = [part for key, value in settings.items() for part in (f"--{key}", value)]
        return self._run(program("redis-server"), *options)

    def _is_ready(self):
        with self.client() as client:
            return is_listening(self.port) and client.ping()


class RabbitMQ(Server):
    """`config` holds lines of rabbitmq.conf, and `advanced` the Erlang terms of advanced.config.

    It is Debian's, unless WHEEL_TEST_RABBITMQ names the folder of a conda-forge installation.
    """

    def __init__(self, config=None, *, durable=False, advanced="[]."):
        super().__init__(config, durable=durable)
        self.advanced = advanced
        self.management_port, self._epmd_port, self._distribution_port = (free_port() for _ in range(3))
        self._epmd = None

    @property
    def url(self):
        return self._url("/")

    def create_vhost(self):
        """Make an empty virtual host, and return its URL."""
        name = unique_name()
        self.api("PUT", f"vhosts/{name}")
        self.api("PUT", f"permissions/{name}/{USER}", {"configure": ".*", "write": ".*", "read": ".*"})
        return self._url(name)

    def delete_vhost(self, url):
        self.api("DELETE", f"vhosts{urlsplit(url).path}")

    def api(self, method, path, body=None):
        """Call the management API. It collects no statistics, which would cost CPU all the time."""
        credentials = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        headers = {"Authorization": f"Basic {credentials}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection(self.host, self.management_port, timeout=120)
        try:
            connection.request(method, f"/api/{path}", json.dumps(body or {}), headers)
            response = connection.getresponse()
            answer = response.read()
        finally:
            connection.close()
        if response.status >= 400:
            raise ConnectionError(f"{method} {path}: {response.status} {answer!r}")
        return json.loads(answer or "null")

    def kill(self):
        super().kill()
        if self._epmd is not None:
            self._epmd.kill()

    def _url(self, vhost):
        return f"amqp://{USER}:{PASSWORD}@{self.host}:{self.port}/{vhost}"

    def _spawn(self):
        settings = {
            "listeners.tcp.default": f"{self.host}:{self.port}",
            "management.tcp.ip": self.host,
            "management.tcp.port": self.management_port,
            "management_agent.disable_metrics_collector": "true",
            "distribution.listener.interface": self.host,
            "default_user": USER,
            "default_pass": PASSWORD,
            "log.console": "true",
            "log.file": "false",
            **self.config,
        }
        (self.folder / "rabbitmq.conf").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
        (self.folder / "advanced.config").write_text(self.advanced)
        (self.folder / "plugins").write_text("[rabbitmq_management].")
        prefix = os.environ.get(RABBITMQ_VARIABLE)
        # Debian's script on PATH insists on the system's rabbitmq user; the real one runs as anyone.
        folders = (
            [Path(prefix, "lib/rabbitmq/sbin"), Path(prefix, "bin")] if prefix else ["/usr/lib/rabbitmq/bin"]
        )
        environment = {
            "PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]]),
            "LANG": "C.UTF-8",
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_EPMD_ADDRESS": self.host,
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "no-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.data),
            "RABBITMQ_LOG_BASE": str(self.folder),
            # Idle schedulers sleep instead of spinning, and the VM starts no epmd that would outlive it.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none +stbt u"
            " -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        self._epmd = self._run(program("epmd", *folders), env=environment)
        self._epmd.wait_until(lambda: is_listening(self._epmd_port))
        return self._run(program("rabbitmq-server", *folders), env=environment)

    def _is_ready(self):
        return is_listening(self.port) and self.api("GET", "vhosts")
