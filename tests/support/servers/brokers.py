"""Redis, Sentinel, RabbitMQ and a stand-in for SQS."""

import base64
import http.client
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

import redis

from tests.support.ports import free_port, is_listening
from tests.support.servers.base import PASSWORD, USER, Server, program, unique_name
from tests.support.waiting import wait_for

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
        options = [part for key, value in settings.items() for part in (f"--{key}", *_words(value))]
        return self._run(program("redis-server"), *options)

    def _is_ready(self):
        with self.client() as client:
            return is_listening(self.port) and client.ping()


class Sentinel(Redis):
    """Watches one master, and decides on a fail-over alone. It asks its clients for `PASSWORD`."""

    master_name = "main"

    def __init__(self, master):
        super().__init__()
        self._master = master

    @property
    def url(self):
        return f"sentinel://{self.host}:{self.port}"

    def client(self):
        return redis.Redis(self.host, self.port, password=PASSWORD)

    def master_port(self):
        return self.client().sentinel_masters()[self.master_name]["port"]

    def wait_for_replica(self):
        client, name = self.client(), self.master_name
        wait_for(lambda: any(one["master-link-status"] == "ok" for one in client.sentinel_slaves(name)))

    def fail_over(self, replica):
        """Promote the replica, as an operator would, and wait until clients are told of it."""
        self.wait_for_replica()
        wait_for(lambda: self.client().sentinel_failover(self.master_name), ignore=redis.ResponseError)
        wait_for(lambda: self.master_port() == replica.port)

    def _spawn(self):
        lines = [
            f"bind {self.host}",
            f"port {self.port}",
            f"requirepass {PASSWORD}",
            f"sentinel monitor {self.master_name} {self._master.host} {self._master.port} 1",
            f"sentinel down-after-milliseconds {self.master_name} 3000",
        ]
        (self.folder / "sentinel.conf").write_text("\n".join(lines))
        # Debian's redis-sentinel is a link to this program.
        return self._run(program("redis-server"), self.folder / "sentinel.conf", "--sentinel")


class Sqs(Server):
    """moto's server. Whatever uses it needs `environment`, which keeps boto3 from looking beyond loopback."""

    transport_options: ClassVar = {"region": "us-east-1", "is_secure": False}

    @property
    def url(self):
        return f"sqs://{USER}:{PASSWORD}@{self.host}:{self.port}"

    @property
    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": self.transport_options["region"],
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://{self.host}:{self.port}",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": self.host,
        }

    def client(self):
        import boto3  # Installed only for the tests that are marked `servers`.

        region, endpoint = self.transport_options["region"], self.environment["AWS_ENDPOINT_URL"]
        return boto3.Session(USER, PASSWORD, region_name=region).client("sqs", endpoint_url=endpoint)

    def create_queue(self, name):
        """Make a queue, and return its URL."""
        return self.client().create_queue(QueueName=name)["QueueUrl"]

    def take(self, name):
        """Receive kombu's envelopes of the first ten messages in a queue."""
        client = self.client()
        url = client.get_queue_url(QueueName=name)["QueueUrl"]
        found = client.receive_message(QueueUrl=url, MaxNumberOfMessages=10).get("Messages", [])
        return [json.loads(base64.b64decode(message["Body"])) for message in found]

    def _spawn(self):
        command = (sys.executable, "-m", "moto.server", "--host", self.host, "--port", self.port)
        return self._run(*command, env=os.environ | self.environment)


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

    def create_vhost(self, default_queue_type=None):
        """Make an empty virtual host, and return its URL. RabbitMQ 3.10 may ignore the default type."""
        name = unique_name()
        self.api("PUT", f"vhosts/{name}", default_queue_type and {"default_queue_type": default_queue_type})
        self.api("PUT", f"permissions/{name}/{USER}", {"configure": ".*", "write": ".*", "read": ".*"})
        return self._url(name)

    def create_user(self, url, configure=".*", write=".*", read=".*"):
        """Make a user with these rights in the URL's virtual host, and return the URL with that user."""
        name, rights = unique_name(), {"configure": configure, "write": write, "read": read}
        self.api("PUT", f"users/{name}", {"password": PASSWORD, "tags": ""})
        self.api("PUT", f"permissions{urlsplit(url).path}/{name}", rights)
        return url.replace(f"//{USER}:", f"//{name}:")

    @contextmanager
    def memory_alarm(self):
        """Keep a memory alarm raised, for all of the server's virtual hosts."""
        self._control("set_vm_memory_high_watermark", "absolute", "1MB")
        try:
            yield
        finally:
            self._control("set_vm_memory_high_watermark", "0.6")

    def blocked_connections(self):
        return self._control("list_connections", "state").split().count("blocked")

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
        self._epmd = self._run(program("epmd", *_rabbitmq_folders()), env=self._environment())
        self._epmd.wait_until(lambda: is_listening(self._epmd_port))
        return self._run(program("rabbitmq-server", *_rabbitmq_folders()), env=self._environment())

    def _control(self, *arguments):
        command = [program("rabbitmqctl", *_rabbitmq_folders()), *arguments]
        options = {"env": self._environment(), "cwd": self.folder, "timeout": 240}
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    def _environment(self):
        return {
            "PATH": os.pathsep.join([*map(str, _rabbitmq_folders()), os.environ["PATH"]]),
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

    def _is_ready(self):
        return is_listening(self.port) and self.api("GET", "vhosts")


def _words(value):
    """Redis takes a setting of several words as several arguments."""
    return str(value).split(" ")


def _rabbitmq_folders():
    if prefix := os.environ.get(RABBITMQ_VARIABLE):
        return [Path(prefix, "lib/rabbitmq/sbin"), Path(prefix, "bin")]
    # Debian's scripts on PATH insist on the system's rabbitmq user; the real ones run as anyone.
    return ["/usr/lib/rabbitmq/bin"]
