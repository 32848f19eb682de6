"""Stores this node's entries from code, whenever it is the live node that defined its entries last."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence

from sqlalchemy import Connection

from celery_wheel.base.process.service import Service
from celery_wheel.cluster.rules.nodes import latest_authority
from celery_wheel.cluster.sql import nodes
from celery_wheel.db.database import Database
from celery_wheel.db.store import Store
from celery_wheel.node.beat.entries import Entries
from celery_wheel.node.membership.heartbeat import Heartbeat
from celery_wheel.node.membership.ownership import Ownership
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.applying import ScheduleSync
from celery_wheel.schedules.rules.definition import CODE_GROUP, FOLLOWED_GROUP
from celery_wheel.schedules.rules.stored import Draft, StoredSchedule
from celery_wheel.schedules.syncing import Progressed
from celery_wheel.workflows.sql import definitions as workflows

logger = logging.getLogger(__name__)

LastRuns = Callable[[], Mapping[str, tuple[int, int]]]


class EntrySync(Service):
    """Stores the entries from code in one database, and retires those that have left the code."""

    def __init__(
        self,
        store: Store,
        database: Database,
        entries: Entries,
        heartbeat: Heartbeat,
        ownership: Ownership,
        last_runs: LastRuns,
    ) -> None:
        super().__init__()
        # Until then the store may hold entries that this deploy has removed, and the node must fire nothing.
        self.has_registered = False
        self._store, self._database, self._entries = store, database, entries
        self._heartbeat, self._ownership, self._last_runs = heartbeat, ownership, last_runs

    def step(self) -> float | None:
        mine, census = self._heartbeat.authority, self._ownership.census
        if mine is None:
            return None
        is_latest = mine >= (latest_authority(census.live) or "")
        if (
            self.has_registered
            and is_latest
            and mine < (census.authority or "")
            and not self._heartbeat.is_steady
        ):
            return 1.0
        if not self.has_registered or (is_latest and census.authority != mine):
            self._database.transact(lambda connection: self._register(connection, mine))
            self.has_registered = True
            self._ownership.wake()
        return None

    def _register(self, connection: Connection, mine: str) -> None:
        database = self._database
        nodes.lock_namespace(connection, database)
        census = nodes.census(connection, database, database.clock.now_us())
        if census.authority == mine or mine < (latest_authority(census.live) or ""):
            return
        drafts = [local.draft for local in self._entries.locals()]
        drafts = [draft for draft in drafts if self._store.of_name(draft.name) is database]
        if census.authority is None:
            drafts = _going_on_from(self._last_runs(), drafts)
        sync = _CodeSync(connection, database)
        sync.put(drafts)
        sync.prune(CODE_GROUP, {draft.name for draft in drafts})
        workflows.save_from_code(connection, database, self._entries.workflows, sync.now_us)
        nodes.update_namespace(connection, database, authority=mine)
        logger.info("This node's %d entries from code are now the stored ones.", len(drafts))


class _CodeSync(ScheduleSync):
    """A sync of the entries from code. It logs a bad entry, where any other sync would refuse the whole."""

    def put(self, drafts: Sequence[Draft], progressed: Progressed | None = None) -> None:
        self._problems: dict[str, str | None] = {}
        super().put(drafts, progressed)
        schedules.flag(self.connection, self.database, self._problems, self.now_us)

    def prune(self, group: str, kept: Collection[str]) -> None:
        """Retire the entries that have left the code. They keep their state, in case the deploy is rolled back."""

        def retired(stored: StoredSchedule) -> StoredSchedule:
            return stored.retire(self.now_us) if stored.group == group else stored

        names = [
            name for name in schedules.names_in(self.connection, self.database, group) if name not in kept
        ]
        schedules.change(self.connection, self.database, names, retired, self.now_us)

    def lacks_blackout(self, name: str, problem: str) -> None:
        """Store the entry all the same, so that the others are. It fires once its blackout exists."""
        logger.error("The entry %r in code cannot fire: %s", name, problem)
        self._problems[name] = f"It cannot fire: {problem}"

    def edited(self, stored: StoredSchedule, draft: Draft) -> StoredSchedule:
        if stored.group in (CODE_GROUP, FOLLOWED_GROUP):
            # `paused` says how an entry begins. After that it is the operator's to say.
            if draft.paused and not stored.is_paused:
                logger.warning(
                    "The entry %r goes on firing: in code, paused says only how a new entry begins. "
                    "Stop it with `celery wheel schedules pause`, or remove the key.",
                    stored.name,
                )
            return stored.edit(draft._replace(paused=None), self.now_us)
        logger.error(
            "The entry %r in code has no effect, since a schedule of that name was made at run time. "
            "Rename the entry, or delete that schedule and restart a node.",
            stored.name,
        )
        return stored


def _going_on_from(last_runs: Mapping[str, tuple[int, int]], drafts: list[Draft]) -> list[Draft]:
    return [
        draft._replace(last_run_us=last[0], run_count=last[1])
        if (last := last_runs.get(draft.name))
        else draft
        for draft in drafts
    ]
