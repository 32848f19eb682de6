"""The network side of one attempt: requests that are bounded in time and size, and are not logged."""

import gzip
import logging
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from io import BytesIO
from typing import Any

import httpx

from celery_wheel.base.errors import ConfigError
from celery_wheel.contrib.http.errors import HttpError, TransientError
from celery_wheel.contrib.http.replies import Reply
from celery_wheel.settings.connections import Connection

_calling = ContextVar("celery_wheel_http_calling", default=False)

# These log the status line, redirects and headers of a reply, any of which may echo a secret.
for _name in ("httpx", "httpcore.http11"):
    logging.getLogger(_name).addFilter(lambda record: not _calling.get())


class Deadline:
    """Ends an attempt by shutting its sockets: read timeouts alone never stop a service that drips bytes."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._end_s = time.monotonic() + timeout_s
        self._passed = False
        self._sockets: list[socket.socket] = []
        self._timer = threading.Timer(timeout_s, self._cut)
        self._timer.daemon = True
        self._timer.start()

    def left_s(self) -> float:
        """Return the time that is left. Raises when there is none."""
        left_s = self._end_s - time.monotonic()
        if self._passed or left_s <= 0:
            raise TransientError(
                f"no whole reply came within the connection's timeout of {self._timeout_s:g} s."
            )
        return left_s

    def watch(self, event: str, details: dict[str, Any]) -> None:
        """Take note of each socket that is opened. This is httpcore's `trace` extension."""
        if event.endswith(".connect_tcp.complete"):
            # A duplicate, because starting TLS takes the descriptor away from the original.
            self._sockets.append(details["return_value"].get_extra_info("socket").dup())
            if self._passed:
                self._cut()

    def close(self) -> None:
        self._timer.cancel()
        self._timer.join()
        for each in self._sockets:
            each.close()

    def _cut(self) -> None:
        self._passed = True
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class Session:
    """The HTTP requests of one call, which share its deadline."""

    def __init__(self, connection: Connection, client: httpx.Client, deadline: Deadline) -> None:
        self._connection = connection
        self._client = client
        self.deadline = deadline
        # Whether a request has begun to leave, since this was last cleared.
        self.has_sent = False

    def send(self, method: str, url: str, headers: dict[str, str], limit_bytes: int, **body: Any) -> Reply:
        """Make one request, following no redirect."""
        connect_s = min(self._connection.connect_timeout, self.deadline.left_s())
        try:
            with self._client.stream(
                method,
                url,
                headers=headers,
                timeout=httpx.Timeout(self._connection.read_timeout, connect=connect_s),
                extensions={"trace": self._watch},
                **body,
            ) as response:
                reply = _read(response, limit_bytes)
        except (httpx.InvalidURL, UnicodeError) as error:
            raise HttpError(f"the request, or a redirect from it, is malformed: {error}") from None
        except httpx.TransportError as error:
            self.deadline.left_s()
            raise TransientError(f"{type(error).__name__}: {error}") from None
        # A body that has no stated length looks whole when the deadline has cut it short.
        self.deadline.left_s()
        return reply

    def _watch(self, event: str, details: dict[str, Any]) -> None:
        self.has_sent |= event.endswith(".send_request_headers.started")
        self.deadline.watch(event, details)


@contextmanager
def open_session(connection: Connection) -> Iterator[Session]:
    """Open the session of one attempt. Its sockets and cookies end with it, so threads and forks share none."""
    with ExitStack() as stack:
        stack.callback(_calling.reset, _calling.set(True))
        client = httpx.Client(verify=_trust(connection), headers={"accept-encoding": "gzip"})
        deadline = stack.enter_context(closing(Deadline(connection.timeout)))
        yield Session(connection, stack.enter_context(client), deadline)


_public_trust = cache(httpx.create_ssl_context)


def _trust(connection: Connection) -> ssl.SSLContext:
    if connection.ca_file is None:
        return _public_trust()
    try:
        return ssl.create_default_context(cafile=connection.ca_file)
    except OSError as error:
        raise ConfigError(f"ca_file {connection.ca_file} cannot be loaded on this worker: {error}") from None


def _read(response: httpx.Response, limit_bytes: int) -> Reply:
    def reply(content: bytes = b"", fault: str | None = None) -> Reply:
        return Reply(response.status_code, dict(response.headers), content, response.charset_encoding, fault)

    # httpx would inflate each chunk whole, a thousandfold, before its size could be checked.
    received = bytearray()
    for chunk in response.iter_raw():
        received += chunk
        if len(received) > limit_bytes:
            break
    content = bytes(received)
    if 0 < len(content) <= limit_bytes:
        match response.headers.get("content-encoding", "").lower():
            case "gzip" | "x-gzip":
                try:
                    content = gzip.GzipFile(fileobj=BytesIO(content)).read(limit_bytes + 1)
                except (OSError, EOFError, zlib.error):
                    return reply(fault="is not valid gzip")
            case "br" | "zstd" | "deflate" | "compress" as encoding:
                return reply(fault=f"is compressed with {encoding}, though only gzip was asked for")
    if len(content) > limit_bytes:
        return reply(fault=f"is larger than the connection's max_response_bytes, {limit_bytes}")
    return reply(content)
