"""`wheel.limits`, which shows how each of `wheel_limits` is used."""

import builtins
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection

from celery_wheel.base.errors import NotFoundError, suggest
from celery_wheel.base.ids import partition_in
from celery_wheel.base.instants import SECOND_US, to_datetime
from celery_wheel.base.page import check_limit
from celery_wheel.context import Context
from celery_wheel.limits.rules.standing import is_abandoned
from celery_wheel.limits.sql import reading
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import rows


@dataclass(frozen=True)
class LimitUse:
    """A limit's settings, and how it was used when it was read."""

    name: str
    tasks: tuple[str, ...]
    rate: str | None
    concurrency: int | None
    per: str | None
    fair_by: str | None
    keys: int
    """How many values of `per` are in use. A limit without `per` has one key."""
    running: int
    """The tasks that count against its `concurrency`. A limit that has only a rate counts none."""
    reserved: int
    """The tasks that it has let through and that have yet to start."""
    waiting: int
    longest_wait_s: float
    """How long it is since the oldest task in its lines was sent or fell due."""

    @property
    def allows(self) -> str:
        """The limit in words, such as "5/s and 1 at once for each customer"."""
        amounts = (self.rate, f"{self.concurrency:,} at once" if self.concurrency else None)
        text = " and ".join(filter(None, amounts)) + (f" for each {self.per}" if self.per else "")
        return text + (f", in turn by {self.fair_by}" if self.fair_by else "")


@dataclass(frozen=True)
class KeyUse:
    """How one value of a limit's `per` is used. The counts are as in `LimitUse`."""

    key: str | None
    running: int
    reserved: int
    waiting: int


@dataclass(frozen=True)
class WaitingTask:
    """A task that waits in one of a limit's lines."""

    run: str
    task_id: str
    task: str
    key: str | None
    """Its value of `per`."""
    tenant: str | None
    """Its value of `fair_by`."""
    since: datetime


class Limits:
    """Reads the use of limits. They are defined, and changed, only in `wheel_limits`."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def list(self) -> builtins.list[LimitUse]:
        """Return every limit with its use, in the order of the settings."""
        return self._read(builtins.list(self._context.settings.limits))

    def get(self, name: str) -> LimitUse:
        """Return one limit with its use, or raise `NotFoundError`."""
        return self._read([self._known(name)])[0]

    def keys(self, name: str, *, limit: int = 20) -> builtins.list[KeyUse]:
        """Return the keys of a limit that have the most tasks waiting."""
        name, count, home = self._known(name), check_limit(limit), self._context.store.of_partition(0)
        found = home.call(reading.busiest_keys, name, count)
        return [KeyUse(one.key, one.running, one.reserved, one.waiting) for one in found]

    def waiting(self, name: str, *, limit: int = 20) -> builtins.list[WaitingTask]:
        """Return the tasks that have waited longest for a limit."""
        name, count, store = self._known(name), check_limit(limit), self._context.store
        home, runs = store.of_partition(0), dict[str, RunRecord]()
        places = home.call(reading.longest_waiting, name, count)
        for database, ids in store.spread({place.run for place in places}, partition_in).items():
            runs |= database.call(rows.read, ids=ids)
        return [
            WaitingTask(
                run.id, run.task_id or run.id, run.task, need.key, need.tenant, to_datetime(place.since_us)
            )
            for place in places
            if (run := runs.get(place.run))
            and (need := place.awaited)
            and not is_abandoned(place, run, (), store.clock.now_us())
        ]

    def _read(self, names: builtins.list[str]) -> builtins.list[LimitUse]:
        if not names:
            return []
        limits, home = self._context.settings.limits, self._context.store.of_partition(0)
        now_us = home.now_us()

        def read(connection: Connection) -> builtins.list[LimitUse]:
            every, found = reading.totals(connection, home), []
            for name in names:
                totals = every.get(name, reading.Totals())
                oldest = reading.longest_waiting(connection, home, name, 1) if totals.waiting else []
                wait_s = max(now_us - oldest[0].since_us, 0) / SECOND_US if oldest else 0.0
                found.append(
                    LimitUse(name, **limits[name].model_dump(), **totals._asdict(), longest_wait_s=wait_s)
                )
            return found

        return home.execute(read)

    def _known(self, name: str) -> str:
        if name not in (limits := self._context.settings.limits):
            raise NotFoundError(f"There is no limit {name!r} in wheel_limits.{suggest(str(name), limits)}")
        return name
