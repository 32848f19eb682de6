"""Tells whoever waits for a cancelled task, be that a caller, a chord or a receiver, that it will never run."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from celery.app.task import Context as TaskContext

from celery_wheel.base.errors import BrokerError, InvalidError
from celery_wheel.base.instants import to_datetime
from celery_wheel.broker.message import Message
from celery_wheel.broker.publisher import Publisher
from celery_wheel.context import Context
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RUN_HEADER
from celery_wheel.runs.rules.tickets import origin_header

logger = logging.getLogger(__name__)


def tell_revoked(context: Context, cancelled: Sequence[RunRecord]) -> set[str]:
    """Mark the results of cancelled runs as revoked. Returns the ids of those for which that failed.

    Each run comes with its message if no worker has been sent that. In plain Celery a worker would hold a
    countdown, and would send its signal and event and fail its chord. So one is now sent a copy that cannot run.
    """
    notices: dict[str, Message] = {}
    for index, run in enumerate(cancelled):
        message = _message_of(run)
        try:
            _mark_result(context.app, run, message)
        except Exception as error:
            logger.warning("Run %s is cancelled, but the result backend was not told yet: %r", run.id, error)
            return _send(context, notices) | {one.id for one in cancelled[index:]}
        if message is not None and _needs_worker(message):
            notices[run.id] = _expired_copy(run, message).with_headers(**origin_header(context.origin))
    return _send(context, notices)


def _message_of(run: RunRecord) -> Message | None:
    with suppress(InvalidError):
        return Message.from_bytes(run.message) if run.message else None
    return None


def _mark_result(app: Any, run: RunRecord, message: Message | None) -> None:
    if run.workflow:
        return
    task = app.tasks.get(run.task)
    keeps_errors = task is None or not task.ignore_result or task.store_errors_even_if_ignored
    # The rpc backend reads from this where to reply. The body, which names the chord, is never decoded here.
    request = TaskContext(message.properties | message.headers) if message else TaskContext()
    backend = (task or app).backend
    if request.reply_to or backend.persistent:
        backend.mark_as_revoked(run.task_id or run.id, "revoked", request=request, store_result=keeps_errors)


def _needs_worker(message: Message) -> bool:
    return message.eta_us is not None or bool(message.headers.get("group"))


def _expired_copy(run: RunRecord, message: Message) -> Message:
    """Return a copy that every worker, ours or not, announces as revoked and does not run.

    Protocol 1 has its times in the body, and there too a worker lets the headers overrule them.
    """
    # The broker must not know that it has expired, or it would drop it.
    copy = message._replace(eta_us=None, expires_us=None, ttl_ms=None)
    return copy.with_headers(eta=None, expires=to_datetime(0).isoformat(), **{RUN_HEADER: run.ticket})


def _send(context: Context, notices: dict[str, Message]) -> set[str]:
    """Publish the notices of runs, and return the ids of those that the broker did not take."""
    if not notices or not context.has_broker:
        return set()
    try:
        with closing(Publisher(context.app, waits_out_alarms=False)) as publisher:
            refusals = publisher.send([publisher.prepare([notice]) for notice in notices.values()])
    except BrokerError as error:
        refusals = dict.fromkeys(range(len(notices)), str(error))
    if refusals:
        logger.warning(
            "No worker was told yet of %d cancelled runs: %s", len(refusals), min(refusals.values())
        )
    return {id for index, id in enumerate(notices) if index in refusals}
