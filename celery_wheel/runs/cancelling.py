"""`wheel.cancel`, and Celery's `revoke` made to last."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from celery.utils.functional import maybe_list
from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError, StoreError
from celery_wheel.base.ids import partition_in, partition_of, partition_of_run
from celery_wheel.base.text import check_name, fit_name
from celery_wheel.context import Context
from celery_wheel.db.borrowing import after_commit
from celery_wheel.db.breaker import fail_fast
from celery_wheel.db.database import Database
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.revoked import tell_revoked
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.record import RunKind, RunRecord
from celery_wheel.runs.rules.states import UNFINISHED, UNSTARTED, RunState
from celery_wheel.runs.sql import delays, keys, revocations, rows
from celery_wheel.runs.sql.endings import End, Ended
from celery_wheel.runs.sql.revocations import Revocation
from celery_wheel.runs.sql.transactions import Transaction, in_callers, joins_open_transaction
from celery_wheel.store.schema import runs

logger = logging.getLogger(__name__)

Find = Callable[[Transaction], list[RunRecord]]

_CANCELLED = "It was cancelled."
_REVOKED = "The task was revoked."


class Canceller:
    """Cancels runs. `end` is what ends a run together with all that follows from that."""

    def __init__(self, context: Context, end: End) -> None:
        self._context, self._end = context, end

    @fail_fast()
    def cancel(self, id: str | None, key: str | None, force: bool, given: Any) -> bool:
        """Cancel a run by its id, its task's id or its key. Returns True if it will never run."""
        if (id is None) == (key is None):
            raise InvalidError("cancel takes either an id or a key.", "id")
        name = check_name(key, "key") if id is None else check_name(id, "id")
        find: Find = partial(delays.with_key, key=name) if id is None else partial(delays.named, ids=[name])
        store = self._context.store
        store.now_us()
        if given is not None:
            return in_callers(given, store, partial(self._cancel_for_caller, find, force, given))
        partition = partition_of_run(name) if key is None else None
        home = store.of_partition(partition_of(name) if partition is None else partition)
        # Only a run with both a key and a task id of the caller's choosing lives anywhere else.
        others = [other for other in store.databases if other is not home and key is None]
        return any(self._cancel_in(database, find, force) for database in (home, *others))

    def cancel_waiting(self, queues: Sequence[str] = ()) -> int:
        """Cancel the delays and countdowns that wait in the store, in these queues or all. Returns how many."""
        count = 0
        for database in self._context.store.databases:
            # None that is stored from now on, so that a busy producer cannot keep this going.
            batch = delays.waiting_in(database, queues, *runs.c["id", "attempt"])
            batch = batch.where(runs.c.created_us <= database.now_us()).limit(revocations.AT_ONCE)
            while found := database.execute(lambda connection: connection.execute(batch).all()):  # noqa: B023
                count += self._end_now(database, found, ["waiting"])
        return count

    def cancel_many(self, found: Sequence[Any], force: bool) -> int:
        """Cancel those of some runs that still wait, or with `force` are unfinished. Returns how many."""
        shares = self._context.store.spread(found, lambda run: partition_in(run.id))
        return sum(self._end_now(one, some, states_to_cancel(force)) for one, some in shares.items())

    def revoke(self, task_ids: object) -> None:
        """Cancel the runs of revoked tasks. As in Celery, one that has begun goes on. It waits for no lock."""
        store, ids = self._context.store, [fit_name(id) or "" for id in maybe_list(task_ids) or ()]
        store.now_us()

        def ask(connection: Connection, database: Database) -> bool:
            found = delays.named(Transaction.on(connection, database), ids)
            unstarted = [run for run in found if run.state in UNSTARTED]
            revocations.add(connection, database, unstarted, "revoke")
            return bool(unstarted)

        failures = []
        for database in store.databases:
            try:
                if not database.call(ask):
                    continue
                if joins_open_transaction(database):
                    database.on_commit(partial(self._try_to_settle, database))
                else:
                    self._try_to_settle(database)
            except StoreError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def settle(self, database: Database) -> bool:
        """Do one batch of what committed cancellations have left to do. Returns whether there may be more."""
        now_us = database.now_us()

        def take(connection: Connection) -> tuple[list[Ended], list[Revocation], list[RunRecord]]:
            ended = self._carry_out_requests(connection, database, now_us)
            untold = revocations.lock_due(connection, database, now_us, telling=True)
            revocations.postpone(connection, untold, now_us)
            query = delays.WITH_MESSAGE.where(rows.IS_LISTED)
            return ended, untold, rows.by_ids(connection, database, query, [one.run for one in untold])

        ended, untold, found = database.transact(take)
        announce(ended)
        # One that has been replayed since is no longer cancelled.
        attempts = {(one.run, one.attempt) for one in untold}
        failed = tell_revoked(self._context, [run for run in found if (run.id, run.attempt) in attempts])
        if done := [one for one in untold if one.run not in failed]:
            database.transact(lambda connection: revocations.remove(connection, done))
        return max(len(ended), len(done)) >= revocations.AT_ONCE

    def _cancel_in(self, database: Database, find: Find, force: bool) -> bool:
        if joins_open_transaction(database):
            work = partial(self._cancel_for_caller, find, force, None)
            return database.transact(lambda connection: work(Transaction.on(connection, database)))
        while True:
            found = database.execute(lambda connection: find(Transaction(connection, database)))
            if not (targets := [run for run in found if run.state in states_to_cancel(force)]):
                return _was_cancelled(found, force)
            if len(targets) == 1 and _is_plain(targets[0]):
                if self._withdraw_now(database, targets[0]):
                    return True
            elif self._end_now(database, targets, states_to_cancel(force)):
                return True

    def _withdraw_now(self, database: Database, run: RunRecord) -> bool:
        """Cancel a waiting delay with one statement."""
        now_us = database.clock.now_us()
        if not database.execute(
            lambda sql: delays.withdraw(Transaction(sql, database), run, now_us, _CANCELLED)
        ):
            return False
        if tell_revoked(self._context, [run]):
            database.call(revocations.add, [run], "tell")
        return True

    def _end_now(self, database: Database, targets: Sequence[Any], states: Sequence[RunState]) -> int:
        """Cancel runs in a transaction of our own, and return how many of them were in these states."""
        now_us = database.clock.now_us()
        endings = [Ending(run.id, "cancelled", now_us, _CANCELLED, only_from=states) for run in targets]
        ended = database.call_in_transaction(self._end_and_note, endings, now_us)
        announce(ended)
        self._try_to_settle(database)
        return len({run.id for run in targets} & {one.after.id for one in ended})

    def _cancel_for_caller(self, find: Find, force: bool, given: Any, tx: Transaction) -> bool:
        """Cancel in a caller's transaction, which may lock nothing that a node or a worker needs.

        Only a waiting delay ends there. Any other run ends after the commit, and is not sent meanwhile.
        """
        found = find(tx)
        if tx.locks_gaps and any(run.state in ("waiting", "cancelled") for run in found):
            # That may have been another caller's uncommitted work, so wait for them and look again.
            keys.lock(tx, {run.key for run in found if run.key is not None})
            tx.wait_for_cancellers([run.id for run in found if run.state == "cancelled"])
            found = find(tx)
        seen_waiting = [run for run in found if run.state == "waiting"]
        if len(waiting := tx.lock_waiting(seen_waiting)) < len(seen_waiting):
            found = find(tx)
        for run in waiting:
            if _is_plain(run):
                delays.withdraw(tx, run, tx.database.clock.now_us(), _CANCELLED)
            else:
                delays.park(tx, run)
        ended = [run for run in waiting if _is_plain(run)]
        asked = [run for run in found if run.state in UNFINISHED] if force else waiting
        revocations.add(tx.connection, tx.database, ended, "tell")
        later = [run for run in asked if run.id not in {one.id for one in ended}]
        revocations.add(tx.connection, tx.database, later, "force")
        if asked:
            after_commit(given, tx.database, partial(self._try_to_settle, tx.database))
        return bool(asked) or _was_cancelled(found, force)

    def _carry_out_requests(self, connection: Connection, database: Database, now_us: int) -> list[Ended]:
        if not (requests := revocations.lock_due(connection, database, now_us, telling=False)):
            return []
        ids = {one.run for one in requests}
        free = {run.id: run for run in rows.by_ids(connection, database, rows.LOCK_IF_FREE, ids)}
        locked = rows.read(connection, database, ids - free.keys())
        revocations.remove(connection, [one for one in requests if one.run not in locked])
        endings = [
            Ending(one.run, "cancelled", now_us, _CANCELLED, only_from=UNFINISHED)
            if one.action == "force"
            else Ending(one.run, "cancelled", now_us, _REVOKED, only_from=UNSTARTED)
            for one in requests
            if one.run in free and (free[one.run].replayed_attempt or 0) <= one.attempt
        ]
        return self._end_and_note(connection, database, endings, now_us)

    def _end_and_note(
        self, connection: Connection, database: Database, endings: Sequence[Ending], now_us: int
    ) -> list[Ended]:
        ended, ids = self._end(connection, database, endings, now_us), {ending.id for ending in endings}
        # The worker of one that was running marks its result itself.
        unstarted = [after for before, after in ended if after.id in ids and before.state in UNSTARTED]
        revocations.add(connection, database, unstarted, "tell")
        return ended

    def _try_to_settle(self, database: Database) -> None:
        """Call `settle` for a caller whose cancellation has been committed, and so must not see it fail."""
        try:
            while self.settle(database):
                pass
        except StoreError as error:
            logger.warning("A node will finish this cancellation. %s", error)


def states_to_cancel(force: bool) -> Sequence[RunState]:
    """Return the states in which a run is cancelled."""
    # A message in the broker may reach a worker without wheel_url, which would run it all the same.
    return UNFINISHED if force else ("waiting",)


def _is_plain(run: RunRecord) -> bool:
    """Whether a run is a waiting delay, whose end no schedule or workflow acts on."""
    return run.state == "waiting" and run.schedule is None and run.kind is not RunKind.STEP


def _was_cancelled(found: Sequence[RunRecord], force: bool) -> bool:
    """Whether the latest of the runs that a name stands for was cancelled earlier, and will never run."""
    last = max(found, key=lambda run: run.created_us, default=None)
    if last is None or last.state != "cancelled":
        return False
    return force or (last.started_us is None and last.sent_us is None)
