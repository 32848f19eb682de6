"""The services that work on one database, so that one being down stalls no other."""

from typing import TYPE_CHECKING

from celery.utils.imports import symbol_by_name

from celery_wheel.base.process.service import Service
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.holds.checking import HoldReader
from celery_wheel.monitor.alerts.poster import AlertPoster
from celery_wheel.node.beat.entry_sync import EntrySync
from celery_wheel.node.firing.bursts.preparer import BurstPreparer
from celery_wheel.node.firing.committer import Committer
from celery_wheel.node.firing.custom_schedules import CustomSchedulePoller
from celery_wheel.node.firing.planning import CommitContext
from celery_wheel.node.firing.recorder import SendRecorder
from celery_wheel.node.maintenance.indexes import IndexBuilder
from celery_wheel.node.maintenance.loop import Maintenance
from celery_wheel.node.membership.heartbeat import Heartbeat
from celery_wheel.node.membership.ownership import Ownership
from celery_wheel.runs.rules.call import Call
from celery_wheel.settings import has_django_celery_beat

if TYPE_CHECKING:
    from celery_wheel.node.node import Node


class DatabaseServices:
    """One database's services in one node, wired to each other."""

    def __init__(self, node: "Node", database: Database) -> None:
        store, entries, settings, app = node.store, node.entries, node.settings, node.scheduler.app
        shared = bool(settings.url)
        app_name = app.main if shared and app.main != "__main__" else None

        def context() -> CommitContext:
            return CommitContext(
                database, self.recorder, entries, store.id, app.conf.beat_cron_starting_deadline
            )

        def call_in_code(name: str) -> Call | None:
            local = entries.local(name)
            return local and Call.of(local.entry.args, local.entry.kwargs, local.entry.options)

        self.database = database
        self.holds = HoldReader(app, database, call_in_code)
        self.heartbeat = Heartbeat(
            database,
            node.state,
            entries,
            node.meter,
            settings.session_timeout,
            app_name,
            self._on_entries_defined,
        )
        self.ownership = Ownership(
            database,
            store.partitions_of(database),
            node.state,
            self.heartbeat,
            node.environment.failure_detector(),
            self._on_ownership_changed,
        )
        self.entry_sync = EntrySync(store, database, entries, self.heartbeat, self.ownership, node.last_runs)
        self.recorder = SendRecorder(database, node.meter, self._is_bursting)
        self.preparer = BurstPreparer(context, self.ownership, node.dispatcher, self.holds)
        self.committer = Committer(
            context, self.ownership, node.dispatcher, node.meter, self.preparer, self.holds
        )
        self.custom_schedules = CustomSchedulePoller(
            node.scheduler, database, entries, self.ownership, self.committer.wake
        )
        own_context = Context.of(app).with_store(store)
        self.maintenance = Maintenance(
            own_context,
            database,
            settings,
            self._is_caretaker,
            self.recorder.announce,
            lambda: bool(node.dispatcher.blocked_reason),
        )
        self._optional: list[Service] = []
        if settings.follow or has_django_celery_beat():
            # `contrib` builds on the node, so the node does not import it.
            make = symbol_by_name("celery_wheel.contrib.importers.django_celery_beat.service:services")
            self._optional = make(own_context, database, self._leads_for_contrib)
        if database.url.get_backend_name() == "postgresql":
            self._optional.append(IndexBuilder(database, self._is_caretaker))
        if settings.alerts:
            self._optional.append(AlertPoster(database, settings, app_name, self._is_caretaker))

    @property
    def essential(self) -> list[Service]:
        """The services without which the node cannot fire this database's partitions."""
        return [self.heartbeat, self.ownership, self.committer]

    @property
    def producing(self) -> list[Service]:
        """The services that make new work. They stop first, so that all that was sent can be recorded."""
        return [
            self.committer,
            self.ownership,
            self.entry_sync,
            self.preparer,
            self.custom_schedules,
            self.maintenance,
        ]

    @property
    def services(self) -> list[Service]:
        return [self.heartbeat, self.recorder, *self.producing, *self._optional]

    def _is_bursting(self) -> bool:
        return self.preparer.reserved(self.database.clock.now_us()) is not None

    def _is_caretaker(self) -> bool:
        return self.ownership.is_caretaker

    def _leads_for_contrib(self) -> bool:
        """Whether this node is the database's caretaker, and the entries from code are stored."""
        return self.ownership.is_caretaker and self.entry_sync.has_registered

    def _on_entries_defined(self) -> None:
        self.entry_sync.wake()
        self.ownership.wake()

    def _on_ownership_changed(self) -> None:
        for service in (
            self.committer,
            self.entry_sync,
            self.preparer,
            self.custom_schedules,
            self.maintenance,
        ):
            service.wake()
