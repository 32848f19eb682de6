"""Repairs what no worker will report: shares of the dead, places of cancelled runs, and limits that are gone."""

from collections.abc import Collection, Sequence
from functools import partial

from sqlalchemy import Connection, select, update

from celery_wheel.base.ids import partition_in
from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.sql import workers
from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.db.store import Store
from celery_wheel.limits.rules.ledger import KeyName, Place
from celery_wheel.limits.rules.needs import Need, in_order
from celery_wheel.limits.rules.standing import is_abandoned, waits_for_limit
from celery_wheel.limits.sql import tables
from celery_wheel.limits.sql.limiter import Limiter, Outcome, Participant, transact
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import rows
from celery_wheel.store.schema import limit_keys, limit_places, limits

SWEEP_EVERY_US = SECOND_US
# A limit counts as removed once no worker has had it for this long.
REMOVED_AFTER_US = 60 * SECOND_US
# A key that is this late has lost the worker that was to check it.
_OVERDUE_US = 200_000
_HOLDERS_AT_ONCE, _PLACES_AT_ONCE = 1000, 200


class LimitRepairer:
    """Looks through the places a page at a time, and takes the lock only for those that need repair."""

    def __init__(self, participant: Participant) -> None:
        self._participant, self._store, self._known = participant, participant.store, participant.limits
        self._home = self._store.of_partition(0)
        self._order = {name: position for position, name in enumerate(in_order(self._known))}
        # Where the next pages begin, among the places that have shares and among all.
        self._holders_after = self._places_after = ""
        self._declared_us = 0
        # Whether the last sweep found any limit in use, and whether it found so much that there may be more.
        self.is_in_use = self.has_more = False

    def sweep(self) -> Outcome:
        """Repair what needs it. Of all the processes that call this, one looks through the places each second."""
        home, now_us = self._home, self._home.now_us()
        if self._known and now_us - self._declared_us > REMOVED_AFTER_US // 3:
            seen = [{"name": name, "seen_us": now_us} for name in sorted(self._known)]
            home.execute(lambda sql: update_rows(sql, limits, seen, namespace=home.namespace))
            self._declared_us = now_us
        overdue, places = home.execute(partial(self._find, now_us=now_us))
        live = home.call(_live_workers, now_us) if places else set()
        runs = self._read_runs(places)
        suspects = {one.ticket for one in places if self._needs_repair(one, runs.get(one.run), live, now_us)}
        self.has_more = max(len(suspects), len(overdue)) >= _PLACES_AT_ONCE
        if not (overdue or suspects):
            return Outcome()
        repair = partial(self._repair, overdue=overdue, tickets=suspects)
        return transact(self._participant, repair)[1]

    def _find(self, connection: Connection, now_us: int) -> tuple[list[KeyName], list[Place]]:
        home = self._home
        self.is_in_use = bool(
            connection.scalar(select(limit_keys.c.digest).where(home.rows_of(limit_keys)).limit(1))
        )
        if not self.is_in_use:
            return [], []
        is_ours = limit_keys.c.limit_name.in_(list(self._known)) | (limit_keys.c.waiting == 0)
        query = select(limit_keys.c.limit_name, limit_keys.c.key).where(home.rows_of(limit_keys), is_ours)
        query = using(query, limit_keys, "look").where(limit_keys.c.next_check_us <= now_us - _OVERDUE_US)
        overdue = [(name, key) for name, key in connection.execute(query.limit(_PLACES_AT_ONCE))]
        turn = update(limits).where(home.rows_of(limits), limits.c.name == tables.ALL)
        turn = turn.where(limits.c.seen_us <= now_us - SWEEP_EVERY_US * 9 // 10).values(seen_us=now_us)
        if not self.has_more and not connection.execute(turn).rowcount:
            return overdue, []
        page = tables.SELECT_PLACES.where(home.rows_of(limit_places))
        holders = using(page, limit_places, "holder").where(limit_places.c.holder > self._holders_after)
        holders = holders.order_by(limit_places.c.holder).limit(_HOLDERS_AT_ONCE)
        others = using(page, limit_places).where(limit_places.c.ticket > self._places_after)
        others = others.order_by(limit_places.c.ticket).limit(_PLACES_AT_ONCE)
        holding, any_kind = (connection.execute(one).all() for one in (holders, others))
        self._holders_after = holding[-1].ticket if len(holding) == _HOLDERS_AT_ONCE else ""
        self._places_after = any_kind[-1].ticket if len(any_kind) == _PLACES_AT_ONCE else ""
        return overdue, list(map(tables.place_of, (*holding, *any_kind)))

    def _read_runs(self, places: Sequence[Place]) -> dict[str, RunRecord]:
        found: dict[str, RunRecord] = {}
        for database, ids in self._store.spread({place.run for place in places}, partition_in).items():
            found |= database.call(rows.read, ids=ids)
        return found

    def _needs_repair(self, place: Place, run: RunRecord | None, live: Collection[str], now_us: int) -> bool:
        is_unsent = place.state == "ready" and run is not None and waits_for_limit(run)
        return is_unsent or is_abandoned(place, run, live, now_us) or self._reordered(place) is not None

    def _reordered(self, place: Place) -> tuple[Need, ...] | None:
        """Return the needs of a task that waits with shares, if new settings have put them in another order."""
        if (
            place.state != "waiting"
            or not place.shares
            or any(one.limit not in self._order for one in place.needs)
        ):
            return None
        needs = tuple(sorted(place.needs, key=lambda need: self._order[need.limit]))
        return None if needs == place.needs else needs

    def _repair(self, limiter: Limiter, overdue: Sequence[KeyName], tickets: Collection[str]) -> None:
        limiter.check(overdue)
        places = limiter.read(tickets)
        runs, busy = limiter.runs_of(places)
        live = _live_workers(limiter.connection_to(self._home), self._home, limiter.now_us)
        ready = []
        for place in places:
            if is_abandoned(place, runs.get(place.run), live, limiter.now_us):
                limiter.ledger.leave(place)
                continue
            if needs := self._reordered(place):
                place = limiter.ledger.enter_again(place, needs)
            if place.state == "ready" and place.run not in busy:
                ready.append(runs[place.run])
        limiter.send(ready, by_node=True)


def removed_limits(
    connection: Connection, database: Database, known: Collection[str], now_us: int
) -> list[str]:
    """Return the limits that workers once had, and that are now neither theirs nor among the `known`."""
    query = select(limits.c.name).where(
        database.rows_of(limits), limits.c.seen_us < now_us - REMOVED_AFTER_US
    )
    return [name for name in connection.scalars(query) if name != tables.ALL and name not in known]


def let_go(store: Store, names: Collection[str]) -> bool:
    """Have a node send some of the tasks that wait for these limits. Returns whether there were any."""
    home = store.of_partition(0)
    query = select(limit_places.c.ticket).where(
        home.rows_of(limit_places), limit_places.c.limit_name.in_(names)
    )
    query = query.order_by(limit_places.c.limit_name, limit_places.c.since_us).limit(_PLACES_AT_ONCE)

    def release(limiter: Limiter) -> None:
        places = [one for one in limiter.read(tickets) if one.awaited and one.awaited.limit in names]
        runs, busy = limiter.runs_of(places)
        for place in places:
            if place.run not in busy:
                limiter.ledger.leave(place)
        limiter.send(run for run in runs.values() if run.id not in busy)

    if tickets := home.execute(lambda connection: connection.scalars(query).all()):
        transact(Participant(store, {}), release)
    return bool(tickets)


def _live_workers(connection: Connection, database: Database, now_us: int) -> set[str]:
    return {worker.id for worker in workers.live(connection, database, now_us)}
