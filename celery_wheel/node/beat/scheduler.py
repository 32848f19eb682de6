"""The class that `celery beat` runs."""

import logging
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn

from celery import beat
from celery.beat import ScheduleEntry, Scheduler

from celery_wheel.base.errors import ConfigError, InvalidError
from celery_wheel.base.process.allocator import share_one_heap
from celery_wheel.base.process.collector import QuietCollector, collect_seldom
from celery_wheel.base.process.threads import switch_threads_often
from celery_wheel.broker.checks import check_broker_at_start, check_broker_settings
from celery_wheel.broker.publisher import Publisher
from celery_wheel.broker.routing import check_claims, install_routing
from celery_wheel.compat.beat import is_written_in
from celery_wheel.context import Context, default_file
from celery_wheel.db.engine import label_of, parse_url
from celery_wheel.db.store import Store
from celery_wheel.node.beat.entries import Entries, check_mapping
from celery_wheel.node.beat.green_signals import DeferredSignals
from celery_wheel.node.beat.overrides import refuse_unused_overrides
from celery_wheel.node.beat.schedule_file import last_runs
from celery_wheel.node.node import Node
from celery_wheel.settings import uses_django
from celery_wheel.settings.zookeeper import split_ensemble

logger = logging.getLogger(__name__)

TICK_S = 1.0


class StartupError(SystemExit, ConfigError):
    """Ends the process with its message alone, and no traceback."""


class WheelScheduler(Scheduler):  # type: ignore[misc]
    """The class that `celery beat` runs.

    A node's threads do its work from the first `tick` on, and a `lazy` instance opens nothing.
    """

    # Whether the first `tick` may set the process's collector, allocator and switch interval.
    tunes_process = True

    def __init__(
        self,
        app: Any,
        schedule: Mapping[str, Any] | None = None,
        schedule_filename: str | None = None,
        lazy: bool = False,
        **options: Any,
    ) -> None:
        self.schedule_filename = str(schedule_filename or app.conf.beat_schedule_filename)
        self.node: Node | None = None
        self._context = Context.of(app)
        self._is_started = self._is_closed = self._owns_process = False
        self._collector = QuietCollector()
        self._signals = DeferredSignals()
        try:
            refuse_unused_overrides(type(self), WheelScheduler)
            check_broker_settings(app)
            self._settings = self._context.settings
            self._urls = self._context.urls(self.schedule_filename)
            self._labels = [label_of(parse_url(url)) for url in self._urls]
            if self._settings.zookeeper:
                split_ensemble(self._settings.zookeeper)
            install_routing(app, self._settings)
            self._entries = Entries(self._context, self.Entry)
            super().__init__(app, schedule=self._entries, lazy=True, **options)
            if not lazy:
                check_claims(app, self._settings)
                self.setup_schedule()
                self.update_from_dict(schedule or {})
                self.node = self._make_node()
        except (ConfigError, InvalidError) as error:
            raise (StartupError if lazy else SystemExit)(str(error)) from None

    @property
    def info(self) -> str:
        lines = [f"store -> {', '.join(self._labels)}", f"zookeeper -> {self._settings.zookeeper or 'none'}"]
        return "\n".join(f"    . {line}" for line in lines)

    def setup_schedule(self) -> None:
        """Make the entries equal to those in `beat_schedule` and `@wheel.periodic`. It can be called again."""
        entries = dict(check_mapping(self.app.conf.beat_schedule or {}))
        for task, fields in self._context.periodic:
            name = fields.get("name") or task.name
            if name in entries:
                raise InvalidError(
                    f"Schedule {name!r} is defined twice. Give @wheel.periodic another name.", "name"
                )
            entries[name] = {**fields, "task": task.name}
        with self._entries.as_one_change():
            self.merge_inplace(entries)
            self.install_default_entries(self._entries)

    def tick(self, *_: object, **__: object) -> float:
        node = self.node
        if node is None:
            raise ConfigError("A scheduler made with lazy=True cannot tick.")
        if not self._is_started and not self._is_closed:
            self._start(node)
        self._signals.handle()
        if node.health_monitor.refusal:
            raise SystemExit
        try:
            node.tick()
        except InvalidError as error:
            logger.error("A change to an entry was refused. %s", error)
        if self._owns_process:
            self._collector.tend()
        return min(TICK_S, float(self.max_interval))

    def close(self) -> None:
        """Stop the node. Beat calls this from its signal handler, and then again."""
        if self._is_closed:
            return
        self._is_closed = True
        if self.node and self._is_started:
            self.node.stop()
        super().close()
        if self.node and self.node.health_monitor.refusal:
            # Beat's loop takes an exit from `tick` for a clean stop, so the reason is given here.
            raise SystemExit(self.node.health_monitor.refusal)

    def add(self, **fields: Any) -> ScheduleEntry:
        self._entries.define(fields.get("name", ""), fields)
        return self._entries[fields.get("name", "")]

    def update_from_dict(self, dict_: Mapping[str, Any]) -> None:
        """Add or replace entries. If one is refused, none is added."""
        self._entries.define_all(dict_)

    def merge_inplace(self, b: Mapping[str, Any]) -> None:
        """Make the entries from code equal to these."""
        self._entries.merge(b)

    def set_schedule(self, schedule: Mapping[str, Any]) -> None:
        self.merge_inplace(dict(schedule))

    schedule = property(Scheduler.get_schedule, set_schedule)

    def apply_async(
        self, entry: ScheduleEntry, producer: Any = None, advance: bool = False, **options: Any
    ) -> Any:
        """Send an entry. That never moves its next occurrence, whatever `advance` says."""
        send = partial(super().apply_async, producer=producer, advance=False, **options)
        return self.node.dispatcher.builder.send(entry, producer, send) if self.node else send(entry)

    def reserve(self, entry: ScheduleEntry) -> NoReturn:
        raise NotImplementedError(
            "WheelScheduler advances its entries in SQL, so reserve() cannot be called."
        )

    def populate_heap(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("WheelScheduler has no heap. Use add, update_from_dict or merge_inplace.")

    def observes_sending(self) -> bool:
        """Whether a subclass or a monitoring library has its own code in the way of each entry."""
        in_beat = (self.apply_entry, super().apply_async, self.send_task)
        return self.overrides_sending() or not all(is_written_in(one, beat.__name__) for one in in_beat)

    def overrides_sending(self) -> bool:
        """Whether a subclass has such code. Unlike a tracer's, it may act on the entry or send it by itself."""
        pairs = (
            (self.apply_entry, Scheduler.apply_entry),
            (self.send_task, Scheduler.send_task),
            (super().apply_async, Scheduler.apply_async),
        )
        return not is_written_in(self.apply_async, __name__) or any(
            getattr(method, "__func__", None) is not plain for method, plain in pairs
        )

    def user_code(self) -> AbstractContextManager[object]:
        """Return what surrounds each call into an app's own code on one of the node's threads."""
        if not uses_django():
            return nullcontext()
        from celery_wheel.node.django_connections import as_in_a_request

        return as_in_a_request()

    def _start(self, node: Node) -> None:
        try:
            # Not when the class is made, since a test's timeline makes it and must reach no broker.
            check_broker_at_start(self.app, self._settings)
        except ConfigError as error:
            node.health_monitor.refusal = str(error)
            return
        self._is_started = True
        # On another thread, beat is a guest in a process whose collector and allocator are not ours to change.
        self._owns_process = threading.current_thread() is threading.main_thread() and self.tunes_process
        if self._owns_process:
            # As in a worker, so that a receiver on any of the node's threads finds this app to be the current one.
            self.app.set_default()
            share_one_heap()
            collect_seldom()
            switch_threads_often()
        self._signals.install()
        node.start()

    def _make_node(self) -> Node:
        settings, app = self._settings, self.app
        if not settings.url and not (folder := default_file(self.schedule_filename).parent).is_dir():
            raise ConfigError(
                f"The folder {folder} does not exist. Create it, or give beat another --schedule."
            )
        # A frozen node's locks are gone before ZooKeeper gives its partitions to another.
        store = Store(
            self._urls, settings, self._context.clock, patience_s=max(settings.session_timeout // 2, 1)
        )
        from_beat = partial(last_runs, self.schedule_filename, app.timezone)
        return Node(self, settings, self._entries, store, Publisher(app), from_beat)
