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
from celery_wheel.base.instants import SECOND_US, to_datetime, to_us
from celery_wheel.base.priority import rank_of
from celery_wheel.base.text import check_name
from celery_wheel.broker.canvases import CANVASES
from celery_wheel.broker.routing import named_priority
from celery_wheel.context import Context
from celery_wheel.db.borrowing import within
from celery_wheel.db.database import Database
from celery_wheel.runs.building import Builder, run_of
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import delays
from celery_wheel.runs.sql.delays import NewRun
from celery_wheel.schedules.rules.keywords import call_of, policy_of
from celery_wheel.settings.connections import HTTP_TASK, check_call

Fields = Mapping[str, Any]

_POLICY_KEYWORDS = frozenset(RunPolicy.model_fields)
_KEYWORDS = _POLICY_KEYWORDS | {"signature", "after", "at", "key"}
_AT_ONCE = 1000
_IN_MEMORY_BYTES = 16_000_000


class Delays:
    def __init__(self, context: Context) -> None:
        self._context, self._app = context, context.app
        self._builder = Builder(context.app, follow_results=False)

    def add(self, fields: Fields, replace: bool, given: Any) -> Run:
        store = self._context.store
        (new,) = self._rows([fields], store.now_us(), replace)
        put = partial(delays.put, new=[new], replace=replace)
        if given is None:
            database = store.of_partition(new.partition)
            holders = (database.transact if replace else database.execute)(partial(put, database=database))
        else:
            holders = within(given, store, put)
        holder = holders.get(new.key or "")
        if holder is not None and not replace:
            return Run.from_row(holder)
        due_at = to_datetime(new.due_us)
        id = new.id if holder is None else holder.id
        return Run(
            id,
            new.task_id or new.id,
            new.task,
            "waiting",
            due_at,
            key=new.key,
            send_at=due_at,
            queue=new.queue,
        )

    def add_many(self, items: Iterable[Any], defaults: Fields, replace: bool, given: Any) -> int:
        """All are built first, into a temporary file, so that a bad one stores nothing and locks are brief."""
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
                return within(given, store, work)
            return sum(store.transact(set(map(store.of_partition, partitions)), work))

    def _put_spooled(
        self, spool: IO[bytes], replace: bool, connection: Connection, database: Database
    ) -> int:
        added, here = 0, self._context.store.partitions_of(database)
        spool.seek(0)
        while length := int.from_bytes(spool.read(8), "big"):
            new = [
                row for row in map(NewRun._make, marshal.loads(spool.read(length))) if row.partition in here
            ]
            holders = delays.put(connection, database, new, replace)
            added += sum(row.key is None or holders[row.key].id == row.id for row in new)
        return added

    def _rows(self, some: list[Fields], now_us: int, replace: bool, first: int | None = None) -> list[NewRun]:
        if self._app.conf.task_always_eager:
            raise ConfigError("task_always_eager would run the task now, so it cannot be delayed. Unset it.")
        self._context.switch_on()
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
        """A run that is moved keeps its task id, for whoever waits for the result."""
        keys = [check_name(fields["key"], "key") for fields in some if fields.get("key") is not None]
        return {
            key: row.task_id or row.id
            for database, share in self._context.store.spread(keys, partition_of).items()
            for key, row in database.execute(partial(delays.holders, database=database, keys=share)).items()
        }

    def _row(self, fields: Fields, now_us: int, task_ids: Mapping[str, str]) -> NewRun:
        if not _KEYWORDS.issuperset(fields):
            unknown = min(map(str, fields.keys() - _KEYWORDS))
            raise InvalidError(f"A delay has no keyword {unknown!r}.{suggest(unknown, _KEYWORDS)}", unknown)
        signature, due_us = _signature_of(fields.get("signature")), _due_us(fields, now_us)
        policy, policy_text = policy_of(
            {name: fields[name] for name in _POLICY_KEYWORDS.intersection(fields)}
        )
        key = None if fields.get("key") is None else check_name(fields["key"], "key")
        task_id = signature.options.get("task_id") or task_ids.get(key or "")
        partition = partition_of(key or str(task_id)) if key or task_id else random.randrange(PARTITIONS)
        id = run_id(due_us, partition)
        if signature.task in CANVASES:
            # Sending a canvas can write to the result backend, which would expire. So a node builds it when due.
            task, call = call_of(signature, None, None, None)
            rank = rank_of(named_priority(self._app, self._context.settings, task, policy.priority))
            return NewRun(
                id, partition, rank, due_us, task, None, None, None, call.to_text(), policy_text, key
            )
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
        return run_of(self._context, message, id, due_us, policy_text, key)


def _refusal(task: Any, signature: Any, error: Exception) -> InvalidError:
    """Celery's own error does not say which part of the call it is about."""
    try:
        if task and task.typing:
            task.__header__(*signature.args, **signature.kwargs)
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
