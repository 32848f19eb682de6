"""The queries that find runs in trouble. Each reads at most two stretches of `MOST_READ` rows along an index."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, bindparam, func, or_, select, union

from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, using
from celery_wheel.db.store import Store
from celery_wheel.monitor.rules.concerns import MOST_READ, NamedCount, Unstarted
from celery_wheel.runs.rules.incidents import FRESH_US, IncidentKind
from celery_wheel.runs.rules.states import UNFINISHED, UNSTARTED, RunState
from celery_wheel.runs.searching import IS_OWN_FAILURE
from celery_wheel.store.schema import incidents, runs


def unstarted(store: Store, now_us: int) -> list[Unstarted]:
    """Find the queues that hold sent runs. It looks at those that were due first, and those that were due last."""
    found: dict[str | None, Unstarted] = {}
    for queue, count, first_us in _gather(store, _unstarted(), now_us):
        _, before, oldest_s = found.get(queue, Unstarted(queue, 0, 0))
        age_s = (now_us - (first_us or now_us)) / SECOND_US
        found[queue] = Unstarted(queue, before + count, max(oldest_s, age_s))
    return sorted(found.values(), key=lambda one: -one.oldest_s)


def named_count(store: Store, kind: IncidentKind, now_us: int) -> NamedCount:
    """Count what `Facts` has under this name, and name it, the most frequent first."""
    query = _missed() if kind == "missed" else _overdue() if kind == "overdue" else _failures(kind)
    counts = Counter[str]()
    for name, count in _gather(store, query, now_us):
        counts[name] += int(count)
    return NamedCount(counts.total(), sorted(counts, key=lambda name: (-counts[name], name)))


def _gather(store: Store, query: Query, now_us: int) -> Sequence[Any]:
    def read(connection: Connection, database: Database) -> Iterable[Any]:
        return connection.execute(
            query, {"namespace": database.namespace, "since_us": now_us - FRESH_US}
        ).all()

    return store.gather(read)


@cache
def _unstarted() -> Query:
    sent = _runs_in("sent", *runs.c["id", "queue", "sent_us"])
    both = _either(sent.order_by(runs.c.due_us), sent.order_by(runs.c.due_us.desc()))
    return select(both.c.queue, func.count(), func.min(both.c.sent_us)).group_by(both.c.queue)


@cache
def _failures(state: Any) -> Query:
    """Count the last day's runs in a bad state, by name.

    The incidents find a run that was due long ago. The runs' own index finds what an older release ended.
    """
    recent = _latest(state, incidents.c.run.label("id")).where(incidents.c.at_us >= bindparam("since_us"))
    ids = _either(recent, _runs_in(state, runs.c.id).order_by(runs.c.due_us.desc()))
    is_fresh = runs.c.finished_us >= bindparam("since_us")
    return _count_runs(ids, runs.c.state == state, is_fresh, IS_OWN_FAILURE)


@cache
def _overdue() -> Query:
    latest = _latest("overdue", incidents.c.run.label("id"), incidents.c.cause).limit(MOST_READ).subquery()
    has_yet_to_start = and_(runs.c.state.in_(UNSTARTED), runs.c.attempt == 0)
    has_yet_to_finish = and_(runs.c.state.in_(UNFINISHED), latest.c.cause == "finish_within")
    return _count_runs(latest, or_(has_yet_to_start, has_yet_to_finish))


@cache
def _missed() -> Query:
    name = func.coalesce(incidents.c.schedule, incidents.c.task).label("name")
    recent = _latest("missed", name, incidents.c.number).where(incidents.c.at_us >= bindparam("since_us"))
    some = recent.limit(MOST_READ).subquery()
    return select(some.c.name, func.sum(some.c.number)).group_by(some.c.name)


def _runs_in(state: RunState, *columns: Any) -> Query:
    query = using(select(*columns), runs, "state")
    return query.where(runs.c.state == state, runs.c.namespace == bindparam("namespace"))


def _latest(kind: IncidentKind, *columns: Any) -> Query:
    query = using(select(*columns), incidents, "kind").order_by(incidents.c.at_us.desc())
    return query.where(incidents.c.kind == kind, incidents.c.namespace == bindparam("namespace"))


def _either(*queries: Query) -> Query:
    return union(*(query.limit(MOST_READ).subquery().select() for query in queries)).subquery()


def _count_runs(ids: Query, *conditions: ColumnElement[bool]) -> Query:
    """Count by name the runs with these ids that meet the conditions.

    Each is looked up by a subquery. Given a join, a planner might start from all the runs in a state.
    """
    name = using(select(func.coalesce(runs.c.schedule, runs.c.task)), runs)
    name = name.where(runs.c.id == ids.c.id, *conditions).correlate(ids).scalar_subquery()
    named = select(ids.c.id, name.label("name")).distinct().subquery()
    return select(named.c.name, func.count()).where(named.c.name.is_not(None)).group_by(named.c.name)
