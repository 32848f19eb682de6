"""What the broker can tell about workers that have gone silent, and about messages that nobody has claimed."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any

from kombu import Connection
from kombu.exceptions import ChannelError

from celery_wheel.base.errors import BrokerError
from celery_wheel.base.origin import is_other_store
from celery_wheel.broker.queues import asking, look_at
from celery_wheel.compat.publishing.redis_channel import borrowed_connection

# The keys under which a worker gives its id, and its origin if it can claim, in `celery inspect stats`.
STATS_KEY = "wheel_worker"
ORIGIN_KEY = "wheel_origin"

_ANSWER_S = 1.0
_RESOURCE_LOCKED = 405


class StandingConnection:
    """A connection that does nothing but stay open. A broker cannot restart or fail over without breaking it.

    On Redis, one that has a `worker` id shows `is_connected` that this worker's process still exists.
    """

    def __init__(self, app: Any, worker: str | None = None) -> None:
        self.is_redis = app.connection_for_write().get_transport_cls().driver_type == "redis"
        self._app, self._worker = app, worker
        self._held = ExitStack()
        self._connection: Any = None
        self._redis: Any = None

    def renew(self) -> bool:
        """Return whether the connection has held since the last call. If not, make a new one or raise."""
        if self._connection is not None:
            with suppress(Exception):
                self._ping()
                return True
            self.close()
        try:
            self._open()
        except Exception as error:
            self.close()
            raise BrokerError(f"The broker cannot be reached ({type(error).__name__}).") from None
        return False

    def close(self) -> None:
        if self._redis is not None:
            self._redis.disconnect()
        self._connection = self._redis = None
        with suppress(Exception):
            self._held.close()

    def _open(self) -> None:
        self._connection = self._held.enter_context(asking(self._app))
        if self.is_redis:
            channel = self._connection.default_channel
            self._redis = self._held.enter_context(borrowed_connection(channel))
            if self._worker:
                self._ask_redis("SUBSCRIBE", _topic(channel, self._worker))

    def _ping(self) -> None:
        if self.is_redis:
            self._ask_redis("PING")
        elif self._connection.transport.driver_type == "amqp":
            self._connection.channel().close()

    def _ask_redis(self, *command: str) -> None:
        # A health check would replace a broken connection, and say nothing.
        self._redis.send_command(*command, check_health=False)
        self._redis.read_response(push_request=True)


def is_connected(app: Any, connection: Connection, worker: str, hostname: str | None) -> bool | None:
    """Whether the broker still has a connection from a worker, as it does from one that is frozen.

    Returns None if it cannot be asked. A broker that knows nothing of its workers, such as SQS, counts as having one,
    since it has no remote control either, and a task that holds the GIL would be started again.
    RabbitMQ knows a worker only by the queue of its remote control, so pass no `hostname` that another has now.
    """
    driver = connection.transport.driver_type
    if driver == "redis":
        from redis.exceptions import ResponseError

        channel = connection.default_channel
        # A user who may not ask has only the heartbeats to go by.
        with suppress(ResponseError), channel.conn_or_acquire() as client:
            return bool(client.pubsub_numsub(_topic(channel, worker))[0][1])
    elif driver == "amqp" and hostname:
        try:
            found = look_at(connection, app.control.mailbox.get_queue(hostname).name)
        except ChannelError as error:
            # An exclusive queue lasts as long as its connection.
            return bool(error.reply_code == _RESOURCE_LOCKED)
        return bool(found and found.consumer_count)
    return None if driver in ("redis", "amqp") else True


def roll_call(app: Any, connection: Connection, origin: str | None) -> dict[str, str | None]:
    """Return the workers that answer, by name, each with its id.

    One has none if it runs the messages of `origin` and reports nothing: it lacks `wheel_url`, or has another store.
    """
    return {
        name: None if is_other_store(stats.get(ORIGIN_KEY), origin) else stats.get(STATS_KEY)
        for name, stats in _ask(app, connection, "stats").items()
    }


def queues_of(app: Any, connection: Connection, names: Collection[str]) -> dict[str, set[str]]:
    """Return the queues that each of these workers consumes."""
    answers = _ask(app, connection, "active_queues") if names else {}
    return {name: {queue["name"] for queue in answers.get(name) or ()} for name in names}


def _topic(channel: Any, worker: str) -> str:
    return f"{channel.global_keyprefix}_celery_wheel.{worker}"


def _ask(app: Any, connection: Connection, command: str) -> dict[str, Any]:
    if not connection.supports_exchange_type("fanout"):
        return {}
    try:
        return getattr(app.control.inspect(timeout=_ANSWER_S, connection=connection), command)() or {}
    except ChannelError:  # A user who may not use remote control gets no answers.
        return {}
