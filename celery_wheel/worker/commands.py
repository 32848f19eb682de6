"""Makes Celery's remote commands see stored countdowns, as if they waited in a worker."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from celery.utils.functional import maybe_list
from kombu.compression import decompress
from kombu.utils import json
from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError, WheelError
from celery_wheel.base.instants import is_held, to_datetime
from celery_wheel.base.process.runtime import REAL_RUNTIME
from celery_wheel.base.text import fit_name
from celery_wheel.broker.message import Message
from celery_wheel.cluster.sql import workers
from celery_wheel.compat.worker.consumer import wrap_command
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import scheduled

logger = logging.getLogger(__name__)

Read = Callable[[Connection, Database], list[RunRecord]]

# Commands run on the consumer's thread, which waits this long for the store, and not at all behind a read that hangs.
_ANSWER_S = 2.0
_reading = threading.Lock()
# What Celery gives the timer of a task with an ETA.
_TIMER_PRIORITY = 6


@cache
def install() -> None:
    wrappers = {"revoke": _revoke, "terminate": _revoke, "scheduled": _scheduled, "query_task": _query_task}
    for name, wrapper in wrappers.items():
        wrap_command(name, partial(_if_switched_on, wrapper))


def _if_switched_on(
    wrapper: Callable[..., Any], command: Callable[[], Any], worker: Any, **arguments: Any
) -> Any:
    return wrapper(command, worker, **arguments) if hasattr(worker, "wheel_tracker") else command()


def _revoke(command: Callable[[], Any], worker: Any, task_id: object = None, **_: Any) -> Any:
    worker.wheel_diverter.revoke(task_id)
    return command()


def _scheduled(command: Callable[[], Any], worker: Any, **_: Any) -> Any:
    return command() + [
        {
            "eta": to_datetime(
                run.due_us if is_held(run.next_check_us) else run.next_check_us or 0
            ).isoformat(),
            "priority": _TIMER_PRIORITY,
            "request": _describe(run, worker.hostname),
        }
        for run in _read(worker, scheduled.soonest)
    ]


def _query_task(command: Callable[[], Any], worker: Any, ids: object = (), **_: Any) -> Any:
    held = command()
    if not (rest := [fit_name(id) or "" for id in maybe_list(ids) or () if id not in held]):
        return held
    found = _read(worker, partial(scheduled.by_task_ids, ids=rest))
    return {run.task_id or run.id: ("scheduled", _describe(run, worker.hostname)) for run in found} | held


def _read(worker: Any, read: Read) -> list[RunRecord]:
    found: list[RunRecord] = []

    def gather() -> None:
        try:
            found.extend(worker.wheel_tracker.context.store.gather(partial(_own_share, worker, read)))
        except WheelError as error:
            logger.warning("Stored countdowns are left out of this answer. %s", error)
        finally:
            _reading.release()

    if _reading.acquire(blocking=False):
        REAL_RUNTIME.start_thread(gather, "inspect").join(_ANSWER_S)
    return list(found)


def _own_share(worker: Any, read: Read, connection: Connection, database: Database) -> Iterator[RunRecord]:
    """Read the countdowns that this worker is to list. All are asked, so the first of each queue lists its own."""
    if not (found := read(connection, database)):
        return iter(())
    queues = set(worker.app.amqp.queues.consume_from)
    for other in workers.live(connection, database, database.clock.now_us()):
        if other.id < worker.wheel_tracker.id and other.status.state != "draining":
            queues -= set(other.status.queues)
    return (run for run in found if run.queue in queues)


def _describe(run: RunRecord, hostname: str) -> dict[str, Any]:
    """Return what Celery's `Request.info` would."""
    source: dict[str, Any] = {
        "exchange": "",
        "routing_key": run.queue,
        "priority": None,
        "redelivered": False,
    }
    shown = {"id": run.task_id or run.id, "name": run.task, "type": run.task, "args": None, "kwargs": None}
    with suppress(InvalidError, ValueError, TypeError):
        message = Message.from_bytes(run.message or b"")
        headers, body = message.headers, message.body
        address = message.address
        source |= {
            "exchange": address.exchange,
            "routing_key": address.routing_key,
            "priority": message.priority,
        }
        shown |= {"name": headers.get("shadow") or run.task}
        shown |= {"args": headers.get("argsrepr"), "kwargs": headers.get("kwargsrepr")}
        # Nothing from the store is unpickled.
        if message.content_type == "application/json":
            payload = json.loads(
                decompress(body, headers["compression"]) if headers.get("compression") else body
            )
            args, kwargs = payload[:2] if "task" in headers else (payload.get("args"), payload.get("kwargs"))
            shown |= {"args": args, "kwargs": kwargs}
    unstarted = {"time_start": None, "acknowledged": False, "worker_pid": None}
    return {**shown, **unstarted, "hostname": hostname, "delivery_info": source}
