"""The services that work on one database, so that one being down stalls no other."""

from typing import TYPE_CHECKING

from celery_wheel.base.process.service import Service
from celery_wheel.db.database import Database
from celery_wheel.node.beat.entry_sync import EntrySync
from celery_wheel.node.firing.commit import Terms
from celery_wheel.node.firing.committer import Committer
from celery_wheel.node.firing.custom_schedules import CustomSchedulePoller
from celery_wheel.node.firing.preparer import Preparer
from celery_wheel.node.firing.recorder import SendRecorder
from celery_wheel.node.maintenance.clock_steps import ClockStepCorrector
from celery_wheel.node.maintenance.dead_workers import DeadWorkerReaper
from celery_wheel.node.maintenance.history import HistoryPruner
from celery_wheel.node.maintenance.lost_messages import LostMessageFinder
from celery_wheel.node.maintenance.retired_entries import RetiredEntryPruner
from celery_wheel.node.membership.heartbeat import Heartbeat
from celery_wheel.node.membership.ownership import Ownership

if TYPE_CHECKING:
    from celery_wheel.node.node import Node


class Lane:
    def __init__(self, node: "Node", database: Database) -> None:
        store, entries, settings, app = node.store, node.entries, node.settings, node.scheduler.app
        shared = bool(settings.url)
        app_name = app.main if shared and app.main != "__main__" else None

        def terms() -> Terms:
            return Terms(database, self.ledger, entries, store.id, app.conf.beat_cron_starting_deadline)

        self.database = database
        self.heartbeat = Heartbeat(
            database, node.presence, entries, node.meter, settings.session_timeout, app_name, self._announce
        )
        self.ownership = Ownership(
            database, store.partitions_of(database), node.presence, self.heartbeat, self._stir
        )
        self.registrar = EntrySync(store, database, entries, self.heartbeat, self.ownership, node.last_runs)
        self.ledger = SendRecorder(database, node.meter, tracked=shared)
        self.committer = Committer(terms, self.ownership, node.dispatcher, node.meter)
        self.preparer = Preparer(store, database, self.ownership, node.composer)
        self.poller = CustomSchedulePoller(
            node.scheduler, database, entries, self.ownership, self.committer.wake
        )
        self.janitor = RetiredEntryPruner(database, self.ownership)
        self.pruner = HistoryPruner(database, self.ownership, settings)
        searcher = LostMessageFinder(app, database, lambda: store.id)
        self.sweeper = DeadWorkerReaper(app, database, self.ownership, searcher, settings.heartbeat_interval)
        self._tidying = [
            self.janitor,
            self.pruner,
            ClockStepCorrector(database),
            *([self.sweeper] if shared else []),
        ]

    @property
    def essential(self) -> list[Service]:
        """While one of these fails, the node cannot fire this database's partitions."""
        return [self.heartbeat, self.ownership, self.committer]

    @property
    def producing(self) -> list[Service]:
        """These stop first, so that the ledger can close its accounts."""
        return [self.committer, self.ownership, self.registrar, self.preparer, self.poller, *self._tidying]

    @property
    def services(self) -> list[Service]:
        return [self.heartbeat, self.ledger, *self.producing]

    def _announce(self) -> None:
        self.registrar.wake()
        self.ownership.wake()

    def _stir(self) -> None:
        for service in (self.committer, self.registrar, self.preparer, self.poller, self.sweeper):
            service.wake()
