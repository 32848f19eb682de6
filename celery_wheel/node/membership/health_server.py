"""Serves a node's /live, /ready and /metrics. Probes are answered from memory."""

import logging
import socket
from collections.abc import Callable
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import MetricsHandler

from celery_wheel.base.errors import ConfigError
from celery_wheel.base.process.runtime import REAL_RUNTIME
from celery_wheel.cluster.rules.nodes import Health, split_address

logger = logging.getLogger(__name__)


class HealthServer(ThreadingTCPServer):
    """An HTTP server on a thread of its own. /metrics shows prometheus_client's whole default registry."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, health: Callable[[], Health]) -> None:
        self.health = health
        host, port = split_address(address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {address}: {error}. Give each node on a host its own wheel_node_address."
            ) from None
        REAL_RUNTIME.start_thread(self.serve_forever, "health")

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("A request from %s failed.", client_address, exc_info=True)


class _Handler(MetricsHandler):
    server: HealthServer
    timeout = 5

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            super().do_GET()
        elif path in ("/live", "/ready"):
            health = self.server.health()
            problem = health.dead if path == "/live" else health.unready
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK, problem or "ok")
        else:
            self._reply(HTTPStatus.NOT_FOUND, "A node serves /live, /ready and /metrics.")

    def _reply(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode(errors="replace"))
