"""A connection to Redis that sends commands without waiting for their replies."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from redis import RedisError

logger = logging.getLogger(__name__)

Command = Sequence[bytes | str | int | float]

# Replies are read at least this often, so a connection that was closed while idle is noticed at its first use.
_CONFIRM_EVERY_S = 0.05
_RETRY_AFTER_S = 1.0
_TIMEOUT_S = 15.0
# A signal handler can interrupt the lock's holder, and then wait for a thread that wants the lock.
_LOCK_TIMEOUT_S = 1.0


class Pipeline:
    """Keeps each queued command until Redis has confirmed it, so it must be safe to repeat.

    The commands outlive a broken connection, and are sent again in their order on the next.
    """

    def __init__(self) -> None:
        self._queued: deque[Command] = deque()
        self._unconfirmed: deque[Command] = deque()
        self._lock = threading.Lock()
        self._confirmed_s = self._retry_at_s = 0.0
        self._is_failing = False

    def connect(self, pool: Any) -> None:
        """Use a connection like those of redis-py's `pool`. It is not taken from it, which may allow only one."""
        options = dict(pool.connection_kwargs)
        for name in ("socket_timeout", "socket_connect_timeout"):
            if name in options:
                options[name] = options[name] or _TIMEOUT_S
        # Under Sentinel a connection finds the master through its pool, and holds that only weakly.
        self._pool = pool
        self._connection = pool.connection_class(**options)
        self._retry_at_s = 0.0

    def queue(self, *commands: Command) -> None:
        self._queued.extend(commands)

    def flush(self, confirm: bool = False) -> None:
        """Write what is queued. After a failure it is kept for a later call."""
        if not (self._queued or self._unconfirmed):
            return
        confirm = confirm or time.monotonic() - self._confirmed_s > _CONFIRM_EVERY_S
        if (self._queued or confirm) and self._exchange(confirm) is None:
            self._exchange(confirm=True)

    def call(self, command: Command) -> Any:
        """Send a command once, after those that are queued. Returns its reply, or None if it may not have run."""
        return self._exchange(confirm=True, last=command)

    def close(self) -> None:
        self._retry_at_s = 0.0
        self.flush(confirm=True)
        self._connection.disconnect()

    @property
    def is_available(self) -> bool:
        """False for a moment after two failures in a row."""
        return time.monotonic() >= self._retry_at_s

    def _exchange(self, confirm: bool, last: Command | None = None) -> Any:
        if not self.is_available or not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            return None
        try:
            self._write(last)
            if confirm:
                self._confirm()
            return self._connection.read_response() if last else True
        except BaseException as error:
            self._connection.disconnect()
            self._queued.extendleft(reversed(self._unconfirmed))
            self._unconfirmed.clear()
            if not isinstance(error, (RedisError, OSError)):
                raise
            if self._is_failing:
                logger.warning("Redis cannot be reached or refuses a command. It is tried again: %s", error)
                self._retry_at_s = time.monotonic() + _RETRY_AFTER_S
            self._is_failing = True
            return None
        finally:
            self._lock.release()

    def _write(self, last: Command | None) -> None:
        commands = [self._queued.popleft() for _ in range(len(self._queued))]
        self._unconfirmed.extend(commands)
        if last:
            commands.append(last)
        if commands:
            if self._connection._sock is None:
                # Sending would connect too, but in redis-py 8 without asking Sentinel for the master's address.
                self._connection.connect()
            # A health check would take the reply of an earlier command for its own.
            self._connection.send_packed_command([b"".join(map(_packed, commands))], check_health=False)

    def _confirm(self) -> None:
        while self._unconfirmed:
            self._connection.read_response()
            self._unconfirmed.popleft()
        self._confirmed_s = time.monotonic()
        self._is_failing = False


def _packed(command: Command) -> bytes:
    """A command in Redis's protocol. redis-py takes several times as long over it, twice for each task."""
    parts = [part if isinstance(part, bytes) else str(part).encode() for part in command]
    return b"*%d\r\n%b" % (len(parts), b"".join([b"$%d\r\n%b\r\n" % (len(part), part) for part in parts]))
