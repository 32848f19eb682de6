"""What the broker can tell about runs that were sent and never claimed."""

from typing import Any

from kombu import Connection
from kombu.exceptions import ChannelError

from celery_wheel.cluster.rules.workers import STATS_KEY

_ANSWER_S = 1.0


class Marker:
    """Something of ours in the broker that is lost when messages are, and that `celery purge` leaves alone."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._written = 0

    def was_lost(self, connection: Connection) -> bool:
        driver = connection.transport.driver_type
        if driver == "redis":
            # An older value means that Redis has gone back to a snapshot, or to a replica that was behind.
            found = connection.default_channel.client.hget(self._name, "renewed")
            return found is None or int(found) < self._written
        if driver == "amqp":
            with connection.channel() as channel:
                try:
                    channel.exchange_declare(self._name, "direct", passive=True)
                except ChannelError:
                    return True
        return False

    def renew(self, connection: Connection, now_us: int) -> None:
        driver = connection.transport.driver_type
        if driver == "redis":
            connection.default_channel.client.hset(self._name, "renewed", now_us)
            self._written = now_us
        elif driver == "amqp":
            connection.default_channel.exchange_declare(
                self._name, "direct", durable=False, auto_delete=False
            )


def roll_call(app: Any, connection: Connection) -> dict[str, str | None]:
    """The workers that answer, by name, each with its id. One without our plugin has none."""
    return {name: stats.get(STATS_KEY) for name, stats in _ask(app, connection, "stats").items()}


def queues_of_strangers(app: Any, connection: Connection) -> set[str]:
    """The queues of workers that run a task without claiming it."""
    strangers = [name for name, id in roll_call(app, connection).items() if id is None]
    answers = _ask(app, connection, "active_queues") if strangers else {}
    return {queue["name"] for name in strangers for queue in answers.get(name) or ()}


def _ask(app: Any, connection: Connection, command: str) -> dict[str, Any]:
    if not connection.supports_exchange_type("fanout"):
        return {}
    return getattr(app.control.inspect(timeout=_ANSWER_S, connection=connection), command)() or {}
