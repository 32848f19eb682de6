"""`wheel.overview`: how the cluster stands. No answer here costs more as more is stored."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from sqlalchemy import Connection

from celery_wheel.client.context import Context
from celery_wheel.client.run import Run
from celery_wheel.core.instants import to_datetime
from celery_wheel.core.nodes import StoredNode
from celery_wheel.core.runs import RunState
from celery_wheel.core.schedules import ScheduleState
from celery_wheel.store import due, history, nodes, partitions, schedules
from celery_wheel.store.database import Database
from celery_wheel.store.schema import runs as runs_table
from celery_wheel.store.schema import schedules as schedules_table

# Counting stops here, so a count this large means "at least".
MOST_COUNTED = 10_000


@dataclass(frozen=True)
class Upcoming:
    at: datetime
    task: str
    schedule: str | None
    # Set if it is a stored run, such as a delay or a retry, and not an occurrence yet to be committed.
    run_id: str | None = None


class Overview:
    def __init__(self, context: Context) -> None:
        self._context = context

    def nodes(self) -> list[StoredNode]:
        """The live ones, oldest first. Each is as it last told any database."""
        store = self._context.store
        now_us = store.now_us()
        found = store.gather(lambda connection, database: nodes.census(connection, database, now_us).live)
        latest: dict[str, StoredNode] = {}
        for node in sorted(found, key=lambda node: node.seen_us):
            elsewhere = latest[node.id].partitions if node.id in latest else 0
            latest[node.id] = replace(node, partitions=node.partitions + elsewhere)
        return sorted(latest.values(), key=lambda node: node.started_us)

    def owners(self) -> dict[int, str]:
        """The node that took each partition last, which may have died since."""
        found = self._context.store.gather(
            lambda connection, database: partitions.owners(connection, database).items()
        )
        return {partition: owner for partition, (owner, _) in sorted(found)}

    def count_schedules(self, state: ScheduleState) -> int:
        count = partial(schedules.count, state=state, limit=MOST_COUNTED)
        return _capped(self._context.store.gather(lambda connection, database: [count(connection, database)]))

    def count_runs(self, state: RunState, until_us: int | None = None) -> int:
        count = partial(history.count, state=state, until_us=until_us, limit=MOST_COUNTED)
        return _capped(self._context.store.gather(lambda connection, database: [count(connection, database)]))

    def upcoming(self, limit: int = 10) -> list[Upcoming]:
        """The schedules and waiting runs that are next, any that are overdue first."""

        def read(connection: Connection, database: Database) -> Iterable[Upcoming]:
            times = {name: at_us for at_us, name in due.soonest(connection, database, schedules_table, limit)}
            for stored in schedules.load(connection, database, list(times)):
                name, task = stored.definition[:2]
                # A row that cannot fire is only being looked at again.
                if times[name] == stored.standing(0)[1] or not stored.error:
                    yield Upcoming(to_datetime(times[name]), task, name)
            ids = [id for _, id in due.soonest(connection, database, runs_table, limit)]
            for run in map(Run.from_row, history.by_id(connection, database, ids)):
                if run.send_at is not None:
                    yield Upcoming(run.send_at, run.task, run.schedule, run.id)

        found = self._context.store.gather(lambda connection, database: list(read(connection, database)))
        return sorted(found, key=lambda one: (one.at, one.schedule or ""))[:limit]


def _capped(counts: list[int]) -> int:
    return min(sum(counts), MOST_COUNTED)
