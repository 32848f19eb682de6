"""The sockets that kazoo is given in place of its own: stricter about TLS, and quicker to give up."""

import socket
import ssl
from contextlib import suppress
from typing import Any

from kazoo.handlers.threading import SequentialThreadingHandler

from celery_wheel.base.errors import ConfigError
from celery_wheel.settings.zookeeper import ZooKeeperOptions


def tls_context(options: ZooKeeperOptions) -> ssl.SSLContext:
    """Make the TLS context. Unlike kazoo's, it does not trust the system's authorities as well as `ca_file`."""
    reading = "ca_file"
    try:
        context = ssl.create_default_context(cafile=options.ca_file)
        context.check_hostname = options.check_hostname
        if options.cert_file:
            reading = "cert_file, key_file or key_password"
            # With no password at all, OpenSSL would ask for one on the terminal.
            password = options.key_password.get_secret_value() if options.key_password else ""
            context.load_cert_chain(options.cert_file, options.key_file, password)
    except OSError as error:
        raise ConfigError(
            f"wheel_zookeeper_options: {reading} cannot be used ({error}). Give readable PEM files."
        ) from None
    return context


class SocketHandler(SequentialThreadingHandler):  # type: ignore[misc]
    """Opens and polls the sockets of one client, through kazoo's public hook for that."""

    def __init__(self, options: ZooKeeperOptions) -> None:
        super().__init__()
        self._options = options
        self._socket: socket.socket | None = None
        # How long to wait for the server's first answer. None once that has come.
        self._patience_s: float | None = None

    def create_connection(self, address: Any, hostname: str, timeout: float, **_: object) -> socket.socket:
        # Kazoo would spend the whole session on one host that does not answer.
        self._patience_s = timeout / 3
        try:
            connection: socket.socket = super().create_connection(address=address, timeout=self._patience_s)
            if self._options.tls:
                # The files are read each time, so that renewed certificates are picked up.
                connection = tls_context(self._options).wrap_socket(connection, server_hostname=hostname)
        except (OSError, ConfigError) as error:
            raise OSError(0, f"{hostname}:{address[1]}: {error}") from None
        self._socket = connection
        return connection

    def select(self, readers: list[Any], writers: list[Any], failed: list[Any], timeout: float) -> Any:
        # One TLS record can hold several replies, and the kernel knows nothing of those already decrypted.
        decrypted = [reader for reader in readers if isinstance(reader, ssl.SSLSocket) and reader.pending()]
        # A server that is starting can accept a connection, and then neither answer nor close it.
        timeout = min(timeout, self._patience_s or timeout)
        ready: Any = (decrypted, [], []) if decrypted else super().select(readers, writers, failed, timeout)
        if ready[0]:
            self._patience_s = None
        return ready

    def hang_up(self) -> None:
        """Make kazoo try another server. Left alone, it notices a silent one too late to keep the session."""
        if self._socket is not None:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
