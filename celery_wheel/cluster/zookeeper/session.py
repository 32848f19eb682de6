"""One ZooKeeper session, with a limit on every wait and errors in plain words."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from kazoo.client import KazooState, KeeperState
from kazoo.exceptions import KazooException, NoAuthError
from kazoo.security import make_acl, make_digest_acl

from celery_wheel.base.errors import ConfigError, WheelError
from celery_wheel.cluster.zookeeper.sockets import SocketHandler, tls_context
from celery_wheel.compat.kazoo import ObservedClient
from celery_wheel.settings import Settings
from celery_wheel.settings.zookeeper import ZooKeeperOptions, split_ensemble

_CREDENTIALS = "Check auth, username and password in wheel_zookeeper_options."


class ClusterError(WheelError):
    """ZooKeeper failed or refused. A write that was under way may or may not have been made."""


class Session:
    """A session that reconnects by itself until it is `over`. After that, make another."""

    def __init__(self, settings: Settings, on_state: Callable[[], object]) -> None:
        options = settings.zookeeper_options
        self.hosts, chroot = split_ensemble(settings.zookeeper or "")
        # No znode is shared between namespaces, so each can have credentials of its own.
        self.root = f"{chroot}/celery_wheel-{settings.namespace}"
        self._over = False
        if options.tls:
            tls_context(options)
        self._denied = False
        self._on_state = on_state
        self._sockets = SocketHandler(options)
        self.client = ObservedClient(
            self.hosts,
            timeout=settings.session_timeout,
            handler=self._sockets,
            on_change=on_state,
            connection_retry={"max_tries": -1, "delay": 0.05, "max_delay": 0.5},
            **_credentials(options),
        )
        self.client.add_listener(self._state_changed)
        self._closing = threading.Lock()
        self._closer = threading.Thread(target=self._close, name="wheel-zookeeper-close", daemon=True)

    @property
    def timeout_s(self) -> float:
        """The session timeout, as the server granted it once connected."""
        return self.client.granted_timeout_s

    @property
    def over(self) -> bool:
        return self._over or self.client.has_given_up

    @property
    def connected(self) -> bool:
        return bool(self.client.connected) and not self.over

    @property
    def failed(self) -> bool:
        """Whether the last attempt to connect failed. It is False while the first is under way."""
        return self.over or self.client.connect_problem is not None

    def open(self) -> None:
        self.client.start_async()

    def close(self, wait_s: float = 0.0) -> None:
        """End the session on another thread, because kazoo waits for a dead server without limit."""
        self._over = True
        with self._closing:
            if self._closer.ident is None:
                self._closer.start()
        self._closer.join(wait_s)

    def wait(self, request: Any) -> Any:
        """Wait for the reply to one of kazoo's asynchronous requests."""
        if not request.wait(max(self.timeout_s / 4, 1.0)):
            self._sockets.hang_up()
            raise self.failure("the server stopped answering")
        return request.get()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn kazoo's errors into a `ClusterError` that says what to mend."""
        try:
            yield
        except NoAuthError:
            # A member that may not write must not stay on as the leader.
            self._over = True
            raise ClusterError(
                f"ZooKeeper at {self.hosts} denies access to {self.root}. {_CREDENTIALS} "
                "They must be the same on every node, and be allowed to create that path."
            ) from None
        except KazooException as error:
            raise self.failure(None if not self.connected else type(error).__name__) from None

    def failure(self, cause: str | None = None) -> ClusterError:
        if self._denied:
            return ClusterError(f"ZooKeeper at {self.hosts} refused the login. {_CREDENTIALS}")
        cause = cause or self.client.connect_problem or "no answer"
        return ClusterError(
            f"ZooKeeper at {self.hosts} is out of reach ({cause}). "
            "Check that a majority of its servers is up, and that wheel_zookeeper and the TLS part of "
            "wheel_zookeeper_options fit them."
        )

    def _state_changed(self, state: str) -> None:
        if state == KazooState.SUSPENDED:
            # A wiped ensemble turns away for good any client that has seen a later transaction. Once
            # that is forgotten a lagging server would accept us too, so every round of reads begins with a sync.
            self.client.forget_last_transaction()
        elif state == KazooState.LOST:
            self._denied = self.client.client_state == KeeperState.AUTH_FAILED
            self._over = True
        self._on_state()

    def _close(self) -> None:
        self.client.remove_listener(self._state_changed)
        self.client.stop()
        self.client.close()


def _credentials(options: ZooKeeperOptions) -> dict[str, Any]:
    if options.password is None:
        return {}
    username, password = options.username, options.password.get_secret_value()
    if options.auth == "digest":
        return {
            "auth_data": [("digest", f"{username}:{password}")],
            "default_acl": [make_digest_acl(username, password, all=True)],
        }
    if find_spec("puresasl") is None:
        raise ConfigError("wheel_zookeeper_options asks for SASL. Run: pip install 'celery-wheel[sasl]'")
    return {
        "sasl_options": {"mechanism": "DIGEST-MD5", "username": username, "password": password},
        "default_acl": [make_acl("sasl", username, all=True)],
    }
