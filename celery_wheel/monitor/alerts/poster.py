"""The service that posts a database's incidents to `wheel_alerts`."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple
from uuid import uuid4

from celery.utils.imports import symbol_by_name
from sqlalchemy import Connection

from celery_wheel.base.errors import ConfigError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.base.text import clip
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK
from celery_wheel.monitor.alerts import sql
from celery_wheel.monitor.alerts.sql import PendingAlert
from celery_wheel.monitor.rules.digest import Digest
from celery_wheel.runs.rules.incidents import FRESH_US
from celery_wheel.settings import Settings

logger = logging.getLogger(__name__)

# A try is cut off after this long, whatever its connection allows. A little later another node may repeat it.
LONGEST_TRY_S = 30
_SLACK_S = 5


class Refusal(NamedTuple):
    """Why a try failed, in words that hold no secret, and how long to wait before the next."""

    why: str
    wait_s: float


# Takes the settings, a message's body and the number of its earlier tries.
Post = Callable[[Settings, dict[str, Any], int], Refusal | None]


def load_post() -> Post:
    """Return the function that posts. `contrib` builds on this package, so it is loaded by name."""
    try:
        post: Post = symbol_by_name("celery_wheel.contrib.http.alerts:post")
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"wheel_alerts needs {error.name}. Install celery-wheel[http] on each node."
        ) from None
    return post


class AlertPoster(Service):
    """Gathers all new incidents into one message, posts that until it is taken, and then rests.

    The message and its tries are kept in the database, so the next caretaker goes on where this one stopped.
    """

    def __init__(
        self, database: Database, settings: Settings, app_name: str | None, is_caretaker: Callable[[], bool]
    ) -> None:
        super().__init__("posting of alerts")
        assert settings.alerts is not None
        self._database, self._settings, self._app_name = database, settings, app_name
        self._is_caretaker, self._post = is_caretaker, load_post()
        self._every_s = settings.alerts.every
        self._try_s = min(settings.connections[settings.alerts.connection].timeout, LONGEST_TRY_S)

    def step(self) -> float:
        database = self._database
        if not self._is_caretaker() or not database.execute(
            lambda connection: sql.has_work(connection, database, database.clock.now_us())
        ):
            return min(self._settings.heartbeat_interval, self._every_s)
        if taken := database.transact(self._take):
            after = self._try_to_post(taken)
            database.call(sql.replace, taken, after)
        return 0

    def _take(self, connection: Connection) -> PendingAlert | None:
        """Add a batch of incidents to the message. Once it is whole, count a try and return it."""
        database = self._database
        stored = alert = sql.lock(connection, database)
        if alert.next_us > (now_us := database.clock.now_us()):
            return None
        # A message never changes once it has been tried, so that its id stands for one body.
        if not alert.tries:
            found = sql.gather(connection, database, alert.begun_us or now_us)
            if alert.message is None:
                if not found:
                    return None
                alert = alert._replace(message=str(uuid4()), begun_us=now_us)
            alert = alert._replace(digest=_digest_of(alert).with_incidents(found).model_dump_json())
            if len(found) == CHUNK:
                sql.replace(connection, database, stored, alert)
                return None
        alert = alert._replace(tries=alert.tries + 1, next_us=self._in_us(self._try_s + _SLACK_S))
        sql.replace(connection, database, stored, alert)
        return alert

    def _try_to_post(self, taken: PendingAlert) -> PendingAlert:
        """Post the message once, and return the pending alert as that leaves it."""
        begun_us = taken.begun_us or 0
        body = _digest_of(taken).to_body(
            taken.message or "", begun_us, self._app_name, self._database.namespace
        )
        if (refusal := self._post(self._settings, body, taken.tries - 1)) is None:
            return PendingAlert(taken.partition, next_us=self._in_us(self._every_s))
        if self._database.clock.now_us() - begun_us > FRESH_US:
            logger.error("An alert could not be posted for a day, and is dropped. %s", body["text"])
            return PendingAlert(taken.partition)
        logger.warning("An alert could not be posted, and will be tried again: %s", refusal.why)
        return taken._replace(next_us=self._in_us(refusal.wait_s), error=clip(refusal.why))

    def _in_us(self, wait_s: float) -> int:
        return self._database.clock.now_us() + round(wait_s * SECOND_US)


def _digest_of(alert: PendingAlert) -> Digest:
    return Digest.model_validate_json(alert.digest or "{}")
