"""`wheel.overview` reports the state of the cluster. No answer here costs more as more is stored."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import Connection

from celery_wheel.base.durations import Duration, duration_us
from celery_wheel.base.errors import InvalidError
from celery_wheel.base.ids import partition_of
from celery_wheel.base.instants import DAY_US, SECOND_US, to_datetime
from celery_wheel.cluster.rules.nodes import StoredNode
from celery_wheel.cluster.sql import nodes, partitions
from celery_wheel.context import Context
from celery_wheel.db import due
from celery_wheel.db.database import Database
from celery_wheel.monitor import sql, trouble
from celery_wheel.monitor.alerts.sql import last_error
from celery_wheel.monitor.rules.concerns import MOST_COUNTED, Backlog, Concern, Facts, concerns
from celery_wheel.pools.status import live_workers, pool_states
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import history
from celery_wheel.schedules import sql as schedules_sql
from celery_wheel.schedules.rules.stored import SCHEDULE_STATES, ScheduleState
from celery_wheel.store.schema import runs, schedules

# What is less late than this is merely being sent.
OVERDUE_AFTER_US = 5 * SECOND_US
_MOST_STEPS = 60
# Nodes take a sample about every 10 s, so shorter steps would come out ragged.
_SHORTEST_STEP_US = 30 * SECOND_US
_LONGEST_SPAN_US = DAY_US


@dataclass(frozen=True)
class Upcoming:
    """Something that will be sent soon."""

    at: datetime
    task: str
    schedule: str | None
    # Set if it is a stored run, such as a delay or a retry, and not an occurrence yet to be committed.
    run_id: str | None = None


@dataclass(frozen=True)
class Period:
    """A summary of what all nodes sent in one step of time."""

    start: datetime
    length_s: float
    sent: int = 0
    missed: int = 0
    # The mean of the nodes' medians, and the worst of their 99th percentiles. None if nothing was sent.
    median_lateness_s: float | None = None
    p99_lateness_s: float | None = None


@dataclass(frozen=True)
class Outcome:
    """The state of one of a schedule's latest runs."""

    run_id: str
    state: RunState
    due_at: datetime


class Overview:
    """Reads counts, nodes and trends for dashboards. Each count stops at 10,000."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def concerns(self) -> list[Concern]:
        """List what needs a person, the critical first. All is well if the list is empty."""
        return concerns(self.facts())

    def facts(self) -> Facts:
        """Read all that `concerns` goes by."""
        context, store = self._context, self._context.store
        now_us, workers = store.now_us(), live_workers(context)
        return Facts(
            nodes=self.nodes(),
            workers=workers,
            has_tracking=bool(context.settings.url),
            pools=pool_states(context, workers),
            backlog=self.backlog(),
            schedule_counts=self.schedule_counts(),
            unstarted=trouble.unstarted(store, now_us),
            overdue=trouble.named_count(store, "overdue", now_us),
            failed=trouble.named_count(store, "failed", now_us),
            lost=trouble.named_count(store, "lost", now_us),
            missed=trouble.named_count(store, "missed", now_us),
            alert_error=min(store.gather(last_error), default=None) if context.settings.alerts else None,
        )

    def nodes(self) -> list[StoredNode]:
        """Return the live nodes, oldest first, each as it last reported to any database."""
        store = self._context.store
        now_us = store.now_us()
        found = store.gather(lambda connection, database: nodes.census(connection, database, now_us).live)
        latest: dict[str, StoredNode] = {}
        for node in sorted(found, key=lambda node: node.seen_us):
            elsewhere = latest[node.id].partitions if node.id in latest else 0
            latest[node.id] = replace(node, partitions=node.partitions + elsewhere)
        return sorted(latest.values(), key=lambda node: node.started_us)

    def owners(self) -> dict[int, str]:
        """Return the node that took each partition last, which may have died since."""
        found = self._context.store.gather(
            lambda connection, database: partitions.owners(connection, database).items()
        )
        return {partition: owner for partition, (owner, _) in sorted(found)}

    def count_schedules(self, state: ScheduleState) -> int:
        """Count the schedules in one state."""
        return self.schedule_counts([state])[state]

    def count_runs(self, state: RunState) -> int:
        """Count the runs in one state."""
        return self.run_counts([state])[state]

    def schedule_counts(self, states: Sequence[ScheduleState] = SCHEDULE_STATES) -> dict[str, int]:
        """Count the schedules in each of these states."""
        counts = self._count(sql.count_states, table=schedules, states=tuple(states))
        return dict(zip(states, counts, strict=True))

    def run_counts(self, states: Sequence[RunState], span: Duration | None = None) -> dict[str, int]:
        """Count the runs in each of these states. A `span` leaves out those that were due longer ago."""
        since_us = None if span is None else self._context.store.now_us() - duration_us(span, "span")
        counts = self._count(sql.count_states, table=runs, states=tuple(states), since_us=since_us)
        return dict(zip(states, counts, strict=True))

    def count_due(self, within: Duration) -> int:
        """Count the schedules and waiting runs that fall due within a time. Each schedule counts once."""
        until_us = self._context.store.now_us() + duration_us(within, "within")
        return min(sum(self._count(sql.count_due, until_us=until_us)), MOST_COUNTED)

    def backlog(self) -> Backlog:
        """Measure what is more than a few seconds overdue."""
        store = self._context.store
        now_us = store.now_us()
        firsts = store.gather(
            lambda connection, database: [
                at_us for table in due.KEYS for at_us, _ in due.soonest(connection, database, table, 1)
            ]
        )
        if (late_us := now_us - min(firsts, default=now_us)) < OVERDUE_AFTER_US:
            return Backlog(0, 0, 0.0)
        late_schedules, late_runs = self._count(sql.count_due, until_us=now_us - OVERDUE_AFTER_US)
        return Backlog(late_schedules, late_runs, late_us / SECOND_US)

    def trend(self, span: Duration = "1h") -> list[Period]:
        """Summarize what was sent in equal steps up to now, oldest first. The last step is still going on."""
        if not 60 * SECOND_US <= (span_us := duration_us(span, "span")) <= _LONGEST_SPAN_US:
            raise InvalidError(f"span is {span!r}, but must be from a minute to a day.", "span")
        store = self._context.store
        step_us = max(span_us // _MOST_STEPS, _SHORTEST_STEP_US)
        last = store.now_us() // step_us
        starts_us = [step * step_us for step in range(last - span_us // step_us + 1, last + 1)]
        database = store.databases[0]
        rows = database.call(sql.sum_samples, starts_us[0], step_us)
        periods = {at_us: Period(to_datetime(at_us), step_us / SECOND_US) for at_us in starts_us}
        for row in rows:
            if row.start_us in periods:
                periods[row.start_us] = replace(
                    periods[row.start_us],
                    sent=(sent := int(row.sent)),
                    missed=int(row.missed),
                    median_lateness_s=float(row.weighted_median_s) / sent if sent else None,
                    p99_lateness_s=row.p99_us / SECOND_US if sent else None,
                )
        return list(periods.values())

    def outcomes(self, names: Sequence[str], count: int = 8) -> dict[str, list[Outcome]]:
        """Return how each of these schedules' latest runs went, oldest first."""
        found: dict[str, list[Outcome]] = {name: [] for name in names}
        for database, some in self._context.store.spread(found, partition_of).items():
            rows = database.call(sql.latest_runs, names=some, most=count)
            for name, id, state, due_us in sorted(rows, key=lambda row: (row.due_us, row.id)):
                found[name].append(Outcome(id, state, to_datetime(due_us)))
        return found

    def upcoming(self, limit: int = 10) -> list[Upcoming]:
        """Return the schedules and waiting runs that are next, any that are overdue first."""

        def read(connection: Connection, database: Database) -> Iterable[Upcoming]:
            times = {name: at_us for at_us, name in due.soonest(connection, database, schedules, limit)}
            for stored in schedules_sql.load(connection, database, list(times)):
                name, task = stored.name, stored.definition.task
                _, next_check_us = stored.state_and_next_check(0)
                # A row that cannot fire is only being looked at again.
                if times[name] == next_check_us or not stored.error:
                    yield Upcoming(to_datetime(times[name]), task, name)
            ids = [id for _, id in due.soonest(connection, database, runs, limit)]
            for run in map(Run.from_row, history.by_id(connection, database, ids)):
                if run.send_at is not None:
                    yield Upcoming(run.send_at, run.task, run.schedule, run.id)

        found = self._context.store.gather(lambda connection, database: list(read(connection, database)))
        return sorted(found, key=lambda one: (one.at, one.schedule or ""))[:limit]

    def _count(self, count: Callable[..., Sequence[int]], **where: object) -> list[int]:
        """Take the counts in every database, and sum each."""
        counts = self._context.store.gather(
            lambda connection, database: [count(connection, database, limit=MOST_COUNTED, **where)]
        )
        return [min(sum(parts), MOST_COUNTED) for parts in zip(*counts, strict=True)]
