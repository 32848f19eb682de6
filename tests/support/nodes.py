"""Nodes that reach each server through a link of their own, which a test can cut or freeze."""

import contextlib
import http.client
import json

from tests.support.ports import HOST, free_port
from tests.support.servers.proxy import Proxy

# Put this in an app, so that each of its processes can be given other settings.
OWN_SETTINGS = 'app.conf.update(json.loads(os.environ.get("OWN_SETTINGS", "{}")))\n'


class Links:
    """The links of one host: `to["sql"]`, `to["broker"]` and `to["zookeeper"]` are each a list of `Proxy`."""

    def __init__(self, database_urls, broker_url, zookeeper=None):
        hosts, slash, chroot = (zookeeper or "").partition("/")
        targets = {
            "sql": database_urls,
            "broker": [broker_url],
            "zookeeper": hosts.split(",") if hosts else [],
        }
        # A SQLite file has no link.
        self.to = {kind: [Proxy(one) for one in some if HOST in one] for kind, some in targets.items()}
        self.port = free_port()
        self.settings = {
            "wheel_url": [link.url for link in self.to["sql"]] or database_urls,
            "broker_url": self.to["broker"][0].url,
            "wheel_zookeeper": ",".join(link.url for link in self.to["zookeeper"]) + slash + chroot,
            "wheel_node_address": f"{HOST}:{self.port}",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._each(Proxy.close, ())

    @property
    def env(self):
        return {"OWN_SETTINGS": json.dumps(self.settings)}

    def cut(self, *kinds):
        """With no kind, every link."""
        self._each(Proxy.cut, kinds)

    def freeze(self, *kinds):
        self._each(Proxy.freeze, kinds)

    def heal(self, *kinds):
        self._each(Proxy.heal, kinds)

    def get(self, path):
        """The status and text that the host's node answers, or (None, "") while it does not listen."""
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=30)) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
            except ConnectionError:
                return None, ""
            return response.status, response.read().decode()

    def is_ready(self):
        return self.get("/ready")[0] == 200

    def is_live(self):
        return self.get("/live")[0] == 200

    def _each(self, action, kinds):
        for kind in kinds or self.to:
            for link in self.to[kind]:
                action(link)
