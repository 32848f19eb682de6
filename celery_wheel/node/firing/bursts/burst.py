"""One burst: its batches are loaded and built, and then committed by threads that hold a transaction open."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from sqlalchemy import Connection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.runtime import Runtime
from celery_wheel.base.process.threads import ThreadPool
from celery_wheel.cluster.sql import partitions
from celery_wheel.db.queries import CHUNK
from celery_wheel.holds.checking import HoldReader
from celery_wheel.node.firing.bursts import sql
from celery_wheel.node.firing.bursts.batch import Batch
from celery_wheel.node.firing.bursts.sql import Crowd
from celery_wheel.node.firing.dispatcher import Dispatcher
from celery_wheel.node.firing.firing import BuildTime, Firing, entry_of
from celery_wheel.node.firing.planning import CommitContext
from celery_wheel.node.membership.ownership import Ownership
from celery_wheel.runs.rules.states import GRACE_US
from celery_wheel.schedules import sql as schedules
from celery_wheel.store.transactions import transaction

logger = logging.getLogger(__name__)

# Schedules are prepared no further ahead than this.
HORIZON_US = 45 * SECOND_US
# The time allowed for inserting: to begin with, for each run, and for each thousand bytes of arguments.
_INSERT_US, _INSERT_PER_RUN_US, _INSERT_PER_KB_US = 300_000, 120, 40
# The time allowed for publishing and recording each run, beyond the usual grace.
_SEND_PER_RUN_US = 50
# A burst has a transaction for each such span of inserting. Two at a time take their last step, so that the first
# are being published while the server works on the others.
_INSERT_PER_SHARE_US, _MOST_SHARES, _SHARES_AT_ONCE = 3 * SECOND_US, 4, 2
# The server ends a transaction that falls silent for a second or more.
_KEEP_ALIVE_S = 0.25
_FIRST_PAGE, _MOST_PAGE_BYTES = 100, 16_000_000
_BYTES_PER_FIRING, _COPIES_OF_ARGUMENTS = 4500, 4


class _GivenUpError(Exception):
    """Rolls back a burst's transaction, which leaves its schedules to the committer."""


class Burst:
    """Call `load_more` for as long as it returns True, and then `start`. The rest happens on its own threads."""

    def __init__(
        self,
        context: CommitContext,
        crowd: Crowd,
        size: int,
        ownership: Ownership,
        dispatcher: Dispatcher,
        runtime: Runtime,
        holds: HoldReader,
    ) -> None:
        self.crowd, self.size = crowd, size
        self.memory_bytes = 0
        self._context, self._database, self._clock = context, context.database, context.database.clock
        self._ownership, self._dispatcher = ownership, dispatcher
        self._runtime, self._holds = runtime, holds
        self._epochs = ownership.held.epochs
        self._commit_us = crowd.at_us - SECOND_US
        self._insert_us = self._commit_us - _INSERT_US
        self._stale_us = crowd.at_us + GRACE_US + size * _SEND_PER_RUN_US
        self._batches: list[Batch] = []
        self._last_name, self._page_size = "", _FIRST_PAGE
        self._builders = ThreadPool("builder of a burst", self._build, entry_of)
        self._builders.start(runtime)
        self._threads: list[threading.Thread] | None = None
        self._cancelled = runtime.event()
        self._turns = threading.Semaphore(_SHARES_AT_ONCE)

    @property
    def is_loading(self) -> bool:
        return self._threads is None

    @property
    def is_over(self) -> bool:
        return self._threads is not None and not any(thread.is_alive() for thread in self._threads)

    @property
    def is_outdated(self) -> bool:
        """Whether the node's partitions have changed, or the clock has been set back, since it began."""
        is_far = self.crowd.at_us - self._clock.now_us() > HORIZON_US + SECOND_US
        return is_far or self._ownership.held.epochs is not self._epochs

    def load_more(self) -> bool:
        """Plan another page of schedules, and have its messages built. Returns whether there is more, and time."""
        database, limit = self._database, self._page_size
        if self._clock.now_us() >= self._insert_us or self._cancelled.is_set():
            return False
        with database.connect() as connection:
            names = sql.names_after(connection, database, self.crowd, self._last_name, limit)
            page, holds = schedules.load(connection, database, list(names)), self._holds.lately(connection)
        if not page:
            return False
        checksum = sum(names[stored.name] or 0 for stored in page)
        batch = Batch(self._context, self.crowd, page, checksum, self._stale_us, holds)
        size = sum(len(firing.run.call or "") for firing in batch.firings)
        self._batches.append(batch)
        self.memory_bytes += _BYTES_PER_FIRING * len(batch.firings) + _COPIES_OF_ARGUMENTS * size
        self._insert_us -= _INSERT_PER_RUN_US * len(batch.firings) + _INSERT_PER_KB_US * size // 1000
        weight = max(size * CHUNK // _MOST_PAGE_BYTES, len(batch.firings), len(page))
        self._last_name, self._page_size = next(reversed(names)), max(CHUNK * len(page) // weight, 1)
        self._dispatcher.builder.set_build_times(batch.firings)
        self._builders.add([firing for firing in batch.firings if firing.build_time is BuildTime.ANY])
        return len(names) == limit

    def start(self) -> None:
        batches, self._batches = [batch for batch in self._batches if batch.firings], []
        wanted = math.ceil((self._commit_us - self._insert_us) / _INSERT_PER_SHARE_US)
        count = min(1 if self._has_one_writer else wanted, _MOST_SHARES, len(batches))
        shares = [batches[len(batches) * n // count : len(batches) * (n + 1) // count] for n in range(count)]
        self._threads = [self._runtime.start_thread(partial(self._run, share), "burst") for share in shares]

    def cancel(self, timeout_s: float = 0) -> None:
        """Give up whatever has not begun its last second, and wait so long for the rest."""
        self._cancelled.set()
        self._builders.stop(0)
        for thread in self._threads or ():
            thread.join(timeout_s)

    @property
    def _has_one_writer(self) -> bool:
        return self._database.url.get_backend_name() == "sqlite"

    def _build(self, firing: Firing) -> None:
        # Whatever is wrong with it is reported when it is built again, after its commit.
        with suppress(Exception, SystemExit):
            self._dispatcher.builder.build(firing)

    def _run(self, batches: list[Batch]) -> None:
        try:
            if self._has_one_writer:
                # An open transaction would stop every other, so each batch waits for the last second.
                self._wait_until(self._commit_us)
                for batch in batches:
                    self._commit([batch])
            else:
                self._wait_until(self._insert_us)
                self._commit(batches)
        except _GivenUpError as reason:
            logger.info("A prepared burst is left to ordinary commits, since %s.", reason)
        except Exception as error:
            logger.warning("A prepared burst is left to ordinary commits: %s", error)

    def _commit(self, batches: Sequence[Batch]) -> None:
        recorder, won = self._context.recorder, list[Firing]()
        try:
            with self._database.connect() as connection, transaction(connection):
                self._insert(connection, batches)
                self._wait_until(self._commit_us, connection)
                self._builders.stop(0)
                with self._turn(connection):
                    holds = self._holds.lately(connection)
                    won = [firing for batch in batches for firing in batch.confirm(connection, holds)]
                # Before the commit, or the committer could see these runs first and take them for a dead node's.
                recorder.open(won)
                # Last, so that the committer can go on with more urgent work in these partitions meanwhile.
                lost, holds_version = partitions.fence(connection, self._database, self._epochs)
                if lost:
                    self._ownership.lose({partition: self._epochs[partition] for partition in lost})
                    raise _GivenUpError("another node has taken some of its partitions")
                holds = self._holds.at_version(connection, holds_version)
                if any(batch.newly_held(holds) for batch in batches):
                    raise _GivenUpError("some of it has just been held")
        except BaseException:
            recorder.close(won)
            raise
        self._dispatcher.add(won)

    def _insert(self, connection: Connection, batches: Sequence[Batch]) -> None:
        if not self._has_one_writer:
            # It is held for seconds, which must not leave a small pool short.
            connection.detach()
        for batch in batches:
            self._check(connection)
            batch.insert(connection)

    @contextmanager
    def _turn(self, connection: Connection) -> Iterator[None]:
        while not self._turns.acquire(timeout=_KEEP_ALIVE_S):
            self._check(connection)
        try:
            # An ordinary commit would apply the `missed` policy.
            if not self._dispatcher.reaches_broker or self._clock.now_us() > self._stale_us:
                raise _GivenUpError("it cannot be sent on time")
            yield
        finally:
            self._turns.release()

    def _wait_until(self, at_us: int, connection: Connection | None = None) -> None:
        while (wait_us := at_us - self._clock.now_us()) > 0:
            self._check(connection)
            self._cancelled.wait(min(wait_us / SECOND_US, _KEEP_ALIVE_S))

    def _check(self, connection: Connection | None) -> None:
        """Give up as soon as the partitions move, since their next owner must wait for the rows inserted here."""
        if self._cancelled.is_set() or self.is_outdated:
            raise _GivenUpError("this node is stopping or has other partitions now")
        if connection is not None:
            owners = partitions.owners(connection, self._database)
            if lost := {p: epoch for p, epoch in self._epochs.items() if owners.get(p, ("", 0))[1] != epoch}:
                self._ownership.lose(lost)
                raise _GivenUpError("another node has taken some of its partitions")
