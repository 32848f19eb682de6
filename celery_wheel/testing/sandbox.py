"""Cuts an app off from its store, broker, result backend and the real time."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from celery.backends.cache import CacheBackend
from kombu import Connection, Producer
from kombu.pools import ProducerPool
from pydantic import SecretStr
from sqlalchemy import URL, event

from celery_wheel.base.clock import Clock
from celery_wheel.base.instants import to_datetime
from celery_wheel.broker.message import Message
from celery_wheel.broker.recorder import Recorder
from celery_wheel.compat.sandbox import using_instead
from celery_wheel.context import Context
from celery_wheel.db.store import Store
from celery_wheel.interception import switch_on, try_to_revoke


class StoppedClock(Clock):
    """A clock that moves only when `at_us` is set."""

    def __init__(self, at_us: int) -> None:
        self.at_us = at_us

    def now_us(self) -> int:
        return self.at_us

    local_us = host_us = now_us

    @property
    def age_s(self) -> float:
        return math.inf

    def observe(self, database_us: int, asked_us: int) -> None:
        """Learn nothing, since SQLite takes its time from this clock."""


@contextmanager
def sandbox(
    app: Any,
    folder: Path,
    clock: Clock,
    published: Callable[[Message], object],
    revoked: Callable[[str], object],
) -> Iterator[None]:
    """Give the app a store in `folder`, and report what it publishes and revokes in place of doing so."""
    context = Context.of(app)
    url = URL.create("sqlite", database=str(folder / "wheel.sqlite3")).render_as_string()
    settings = context.settings.model_copy(
        update={"url": (SecretStr(url),), "engine_options": {}, "django_database": None, "zookeeper": None}
    )
    store = Store([url], settings, clock)
    spare_the_disk(store)

    def broadcast(command: str, arguments: Any = None, *_: object, **__: object) -> None:
        ids = arguments["task_id"] if command in ("revoke", "terminate") else []
        if ids:
            try_to_revoke(context, ids)
        for task_id in [ids] if isinstance(ids, str) else ids:
            revoked(task_id)

    replacements: list[tuple[object, dict[str, object]]] = [
        (
            context,
            {"settings": settings, "clock": clock, "_store": store, "_is_on": False, "has_broker": False},
        ),
        (app, {"now": lambda: to_datetime(clock.now_us()).astimezone(app.timezone)}),
        (app.control, {"broadcast": broadcast}),
    ]
    with ExitStack() as stack:
        stack.callback(store.close)
        backend = CacheBackend(app=app, backend="memory")
        stack.enter_context(using_instead(app, backend, _catching_pool(app, published)))
        for owner, attributes in replacements:
            for name, value in attributes.items():
                stack.enter_context(patch.object(owner, name, value))
        # Under a namespace, the name with its prefix counts first.
        eager = [
            "task_always_eager",
            *([f"{app.namespace}_TASK_ALWAYS_EAGER".upper()] if app.namespace else []),
        ]
        stack.enter_context(patch.dict(app.conf.changes, dict.fromkeys(eager, False)))
        switch_on(context)
        yield


def spare_the_disk(store: Store) -> None:
    """Have SQLite not wait for the disk, since a test's store is thrown away."""
    event.listen(
        store.databases[0].engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous = OFF").close()
    )


def _catching_pool(app: Any, published: Callable[[Message], object]) -> Any:
    class Catcher(Producer):  # type: ignore[misc]
        """A producer that hands each message to the test in place of a broker."""

        def publish(self, *args: Any, **options: Any) -> None:
            recorder = Recorder(app, follow_results=False)
            with recorder.record() as messages:
                recorder.producer.publish(*args, **options)
            for message in messages:
                published(message)

    return ProducerPool(Connection("memory://").Pool(), Producer=Catcher)
