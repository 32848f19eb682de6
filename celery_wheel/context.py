"""What all the parts of celery_wheel in one process share for one app."""

import copy
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from celery import Celery

from celery_wheel.base.clock import Clock
from celery_wheel.base.errors import ConfigError
from celery_wheel.base.origin import origin_of
from celery_wheel.broker.routing import install_routing
from celery_wheel.settings import Settings, read_settings

if TYPE_CHECKING:
    from celery_wheel.db.store import Store

T = TypeVar("T")

_lock = threading.RLock()


class Context:
    """The settings, clock and store of one app.

    It reads no setting and opens nothing until it is used, so the app may be configured after it is made.
    """

    def __init__(self, app: Celery) -> None:
        self.app = app
        self.clock = Clock()
        self.made_local_us = self.clock.local_us()
        # From `@wheel.periodic`: each task, and its entry with or without a name.
        self.periodic: list[tuple[Any, dict[str, Any]]] = []
        # From `wheel.workflow`: the steps of each, as they were given.
        self.workflows: dict[str, Any] = {}
        self._store: Store | None = None
        # False while a test's sandbox stands in for the broker.
        self.has_broker = True
        self._is_on = False
        self._shared: dict[object, Any] = {}

    @classmethod
    def of(cls, app: Celery) -> "Context":
        """Return the app's context, which is made at the first call."""
        with _lock:
            if not hasattr(app, "wheel_context"):
                app.wheel_context = cls(app)
            context: Context = app.wheel_context
            return context

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.app)

    @property
    def store(self) -> "Store":
        if self._store is None:
            schedule_filename = self.app.conf.beat_schedule_filename
            # Only beat creates the default file. Any other would be one that no scheduler reads.
            if not self.settings.url and not default_file(schedule_filename).is_file():
                raise ConfigError(
                    "wheel_url is not set, so there is no store that this process and the scheduler share. "
                    "Set it to a database URL such as mysql+pymysql://user:password@host/database."
                )
            from celery_wheel.db.store import Store

            urls = self.urls(schedule_filename)
            with _lock:
                self._store = self._store or Store(urls, self.settings, self.clock)
        return self._store

    @property
    def origin(self) -> str | None:
        """What marks a message as this store's and this app's. It is None until a database has been reached."""
        store_id = self._store and self._store.known_id
        return origin_of(store_id, self.app.main) if store_id else None

    def with_store(self, store: "Store") -> "Context":
        """Return a copy that works through a store which is open already, as a node's is."""
        context = copy.copy(self)
        context._store, context.clock = store, store.clock  # noqa: SLF001
        return context

    def urls(self, schedule_filename: str) -> list[str]:
        """Return the URLs of `wheel_url`, or else that of the default file."""
        from sqlalchemy import URL

        default = URL.create("sqlite", database=str(default_file(schedule_filename)))
        return [url.get_secret_value() for url in self.settings.url] or [default.render_as_string()]

    def shared(self, make: Callable[["Context"], T]) -> T:
        """Return what `make` makes of this context. It is called once, so a feature can keep its state here."""
        if make not in self._shared:
            with _lock:
                if make not in self._shared:
                    self._shared[make] = make(self)
        made: T = self._shared[make]
        return made

    def route_tasks(self) -> None:
        """Have the app route tasks by their pools and priorities, if `wheel_url` is set."""
        if not self._is_on:
            with _lock:
                if not self._is_on and self.settings.url:
                    install_routing(self.app, self.settings)
                self._is_on = True


def default_file(schedule_filename: str) -> Path:
    """Return the store's path while `wheel_url` is unset, beside the file that beat itself would keep."""
    return Path(f"{schedule_filename}.sqlite3").absolute()
