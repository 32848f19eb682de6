"""`wheel.delay` and `wheel.delay_many`."""

import marshal
import random
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from celery import Task
from celery.canvas import Signature
from celery.utils.time import maybe_iso8601
from sqlalchemy import Connection

from celery_wheel.base.durations import LONGEST_S, duration_us
from celery_wheel.base.errors import ConfigError, InvalidError, suggest
from celery_wheel.base.ids import PARTITIONS, partition_of, run_id
from celery_wheel.base.instants import SECOND_US, to_us
from celery_wheel.base.priority import rank_of
from celery_wheel.base.text import check_name
from celery_wheel.broker import tracing
from celery_wheel.broker.canvases import CANVASES
from celery_wheel.broker.routing import named_priority
from celery_wheel.compat.tasks import argument_check_of
from celery_wheel.context import Context
from celery_wheel.db.breaker import fail_fast
from celery_wheel.db.database import Database
from celery_wheel.runs.building import MessageCapturer, run_of
from celery_wheel.runs.rules.keywords import call_of, check_policy
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import delays
from celery_wheel.runs.sql.transactions import Transaction, in_callers
from celery_wheel.settings.connections import HTTP_TASK, check_call

Fields = Mapping[str, Any]

_POLICY_KEYWORDS = frozenset(RunPolicy.model_fields)
_KEYWORDS = _POLICY_KEYWORDS | {"signature", "after", "at", "key", "group"}
_AT_ONCE = 1000
_IN_MEMORY_BYTES = 16_000_000


class Delays:
    """Checks delays, builds their messages and stores them."""

    def __init__(self, context: Context) -> None:
        self._context, self._app = context, context.app
        self._builder = MessageCapturer(context.app, follow_results=False)

    @fail_fast()
    def add(self, fields: Fields, replace: bool, given: Any) -> Run:
        """Store one delay. `given` is the caller's own connection, or None."""
        store = self._context.store
        (new,) = self._rows([fields], store.now_us(), replace)
        put = partial(delays.put, new=[new], replace=replace)
        if given is None:
            database = store.of_partition(new.partition)
            write = (
                database.transact if delays.needs_transaction(database, new, replace) else database.execute
            )
            holders = write(lambda connection: put(Transaction.on(connection, database)))
        else:
            holders = in_callers(given, store, put)
        holder = holders.get(new.key or "", new)
        return Run.from_row(
            new._replace(id=holder.id, task_id=new.task_id or new.id) if replace else holder, self._context
        )

    @fail_fast()
    def add_many(self, items: Iterable[Any], defaults: Fields, replace: bool, given: Any) -> int:
        """Store many delays, and return how many runs that added.

        All are built first, into a temporary file, so that a bad one stores nothing and locks are brief.
        """
        if isinstance(items, Mapping | str | Task) or not isinstance(items, Iterable):
            raise InvalidError("delay_many takes a list or an iterator. For one task, call delay.", "items")
        if "key" in defaults:
            raise InvalidError("A key names one run, so give each item its own.", "key")
        store, each = self._context.store, (_fields_of(item, defaults) for item in items)
        now_us, batches, partitions = store.now_us(), 0, set[int]()
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
            while some := list(islice(each, _AT_ONCE)):
                rows = self._rows(some, now_us, replace, batches * _AT_ONCE)
                partitions.update(row.partition for row in rows)
                batch = marshal.dumps([tuple(row) for row in rows])
                spool.write(len(batch).to_bytes(8, "big") + batch)
                batches += 1
            work = partial(self._put_spooled, spool, replace)
            if given is not None:
                return in_callers(given, store, work)
            databases = set(map(store.of_partition, partitions))
            return sum(store.transact(databases, lambda sql, database: work(Transaction.on(sql, database))))

    def _put_spooled(self, spool: IO[bytes], replace: bool, tx: Transaction) -> int:
        added, here = 0, self._context.store.partitions_of(tx.database)
        spool.seek(0)
        while length := int.from_bytes(spool.read(8), "big"):
            batch = map(RunRecord._make, marshal.loads(spool.read(length)))
            new = [run for run in batch if run.partition in here]
            holders = delays.put(tx, new, replace)
            added += sum(run.key is None or holders[run.key].id == run.id for run in new)
        return added

    def _rows(
        self, some: list[Fields], now_us: int, replace: bool, first: int | None = None
    ) -> list[RunRecord]:
        if self._app.conf.task_always_eager:
            raise ConfigError("task_always_eager would run the task now, so it cannot be delayed. Unset it.")
        self._context.route_tasks()
        task_ids, rows = self._task_ids_by_key(some) if replace else {}, []
        for index, fields in enumerate(some):
            try:
                rows.append(self._row(fields, now_us, task_ids))
            except InvalidError as error:
                if first is None:
                    raise
                raise type(error)(f"Item {first + index}: {error}", error.field) from None
        return rows

    def _task_ids_by_key(self, some: list[Fields]) -> dict[str, str]:
        """Find the task ids of the runs that will be replaced. Each keeps its own, for whoever awaits the result."""
        keys = [check_name(fields["key"], "key") for fields in some if fields.get("key") is not None]

        def find(connection: Connection, database: Database, share: list[str]) -> dict[str, RunRecord]:
            return delays.holders(Transaction.on(connection, database), share)

        return {
            key: run.task_id or run.id
            for database, share in self._context.store.spread(keys, partition_of).items()
            for key, run in database.call(find, share).items()
        }

    def _row(self, fields: Fields, now_us: int, task_ids: Mapping[str, str]) -> RunRecord:
        if not _KEYWORDS.issuperset(fields):
            unknown = min(map(str, fields.keys() - _KEYWORDS))
            raise InvalidError(f"A delay has no keyword {unknown!r}.{suggest(unknown, _KEYWORDS)}", unknown)
        signature, due_us = _signature_of(fields.get("signature")), _due_us(fields, now_us)
        policy, policy_text = check_policy(RunPolicy, fields)
        key = None if fields.get("key") is None else check_name(fields["key"], "key")
        task_id = signature.options.get("task_id") or task_ids.get(key or "")
        partition = partition_of(key or str(task_id)) if key or task_id else random.randrange(PARTITIONS)
        id = run_id(due_us, partition)
        given: dict[str, Any] = {"policy": policy_text, "key": key, "pending": key is not None or None}
        if fields.get("group") is not None:
            given["group"] = check_name(fields["group"], "group")
        if signature.task in CANVASES:
            # Sending a canvas can write to the result backend, which would expire. So a node builds it when due.
            task, call = call_of(signature, None, None, None)
            rank = rank_of(named_priority(self._app, self._context.settings, task, policy.priority))
            given |= {
                "task": task,
                "call": call.to_text(),
                "next_check_us": due_us,
                "trace": tracing.capture(task),
            }
            return RunRecord(id, partition, rank, attempt=0, due_us=due_us, **given)
        if signature.task == HTTP_TASK:
            check_call(self._context.settings.connections, signature.args, signature.kwargs)
        options = policy.options | {"task_id": task_id or id}
        known = self._app.tasks.get(signature.task)
        if isinstance(expires := signature.options.get("expires", known and known.expires), int | float):
            options["expires"] = expires + max(due_us - now_us, 0) / SECOND_US
        send = known.apply_async if known else partial(self._app.send_task, signature.task)
        try:
            message, _ = self._builder.build(
                send, signature.args, signature.kwargs, **signature.options | options
            )
        except InvalidError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise _refusal(known, signature, error) from error
        if isinstance(expires, int | float):
            given["expires_after_us"] = round(expires * SECOND_US)
        return run_of(self._context, message, id, due_us, **given)


def _refusal(task: Any, signature: Any, error: Exception) -> InvalidError:
    """Name the part of a call that Celery has refused, which its own error does not."""
    try:
        if task and (check := argument_check_of(task)):
            check(*signature.args, **signature.kwargs)
    except TypeError as misfit:
        return InvalidError(f"The arguments do not fit {signature.task}: {misfit}.", "args")
    if not _is_expiry(expires := signature.options.get("expires")):
        return InvalidError(f"expires is {expires!r}. Use seconds, a datetime or ISO 8601 text.", "expires")
    return InvalidError(f"Celery cannot send {signature.task} with its options: {error}.", "options")


def _is_expiry(given: object) -> bool:
    with suppress(ValueError):
        given = maybe_iso8601(given) if isinstance(given, str) else given
    return abs(given) <= LONGEST_S if isinstance(given, int | float) else isinstance(given, datetime | None)


def _fields_of(item: Any, defaults: Fields) -> Fields:
    if isinstance(item, Signature) or not isinstance(item, Mapping):
        return {**defaults, "signature": item}
    # An item's own time, of either kind, overrides the call's.
    has_time = item.get("after") is not None or item.get("at") is not None
    return {**defaults, **({"after": None, "at": None} if has_time else {}), **item}


def _signature_of(given: Any) -> Any:
    signature = given if isinstance(given, Signature) else given.s() if isinstance(given, Task) else None
    if signature is None:
        raise InvalidError(
            f"A delay takes a signature such as task.s(1), or a task, not {type(given).__name__}.",
            "signature",
        )
    if signature.options.get("countdown") or signature.options.get("eta"):
        raise InvalidError(
            "The signature has a countdown or eta of its own. Use after or at instead.", "signature"
        )
    return signature


def _due_us(fields: Fields, now_us: int) -> int:
    after, at = fields.get("after"), fields.get("at")
    if after is not None and at is not None:
        raise InvalidError("A delay takes either after or at, not both.", "at")
    if at is None:
        return now_us if after is None else now_us + duration_us(after, "after")
    if not 0 <= (at_us := to_us(at)) <= now_us + LONGEST_S * SECOND_US:
        raise InvalidError(f"at is {at.isoformat()}, but must be from 1970 to 100 years from now.", "at")
    return at_us
