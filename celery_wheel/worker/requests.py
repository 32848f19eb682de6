"""Learns how a tracked task ends, in the worker's main process. Here we reach into Celery's `Request`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from math import inf
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery.exceptions import Ignore, Retry, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.utils.serialization import get_pickled_exception
from celery.worker import state

from celery_wheel.base.text import describe_error
from celery_wheel.runs.rules.endings import Outcome
from celery_wheel.runs.rules.states import PART_HEADER, RETRY_HEADER, RUN_HEADER
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.worker.returns import Returned, use_of_result

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Tracked:
    """A request that must claim a run before it starts."""

    request: Any
    ticket: Ticket
    # Called with the outcome and error. It is set when the claim is won.
    report: Callable[["Tracked", Outcome, str | None], object] | None = None
    has_ended: bool = False
    result: str | None = None
    runtime_s: float = inf
    retry_in_s: float = 0.0
    # Celery's `task-received` event, which a duplicate must not send.
    withheld: dict[str, Any] | None = None

    def begin(self, report: Callable[["Tracked", Outcome, str | None], object]) -> None:
        request, self.report = self.request, report
        headers = request.request_dict
        headers.pop(RUN_HEADER, None)
        headers.pop(PART_HEADER, None)
        retry = {RETRY_HEADER: self.ticket.for_retry(request.id, headers.get("retries") or 0)}
        headers.update(retry)
        # Under protocol 1 the custom headers are a field of their own.
        if isinstance(custom := headers.get("headers"), dict):
            headers["headers"] = {
                k: v for k, v in custom.items() if k not in (RUN_HEADER, PART_HEADER)
            } | retry
        # Celery puts its own `on_success` in front of any that a request's class has.
        request.on_success = partial(self._on_success, request.on_success)
        if self.withheld:
            request.eventer.send("task-received", **self.withheld)

    def end(self, outcome: Outcome, error: str | None = None) -> None:
        """Celery may tell of one end in several ways, and the first counts."""
        if self.report and not self.has_ended:
            self.has_ended = True
            self.report(self, outcome, error)
            # Without these cycles the request is freed at once.
            del self.request.on_success, self.request.wheel

    @property
    def is_forgotten(self) -> bool:
        """When Celery loses its broker, it drops what has not yet started and tells nobody."""
        return self.request not in state.reserved_requests and self.request not in state.active_requests

    @property
    def reached_pool(self) -> bool:
        return self.request._apply_result is not None or self.request.time_start is not None

    def _on_success(self, on_success: Callable[..., Any], answer: Any, **options: Any) -> Any:
        failed, value, runtime_s = answer
        if not failed:
            self.runtime_s, problem = runtime_s or 0.0, None
            if isinstance(value, Returned):
                value, self.result, problem = value
            is_missed = problem and use_of_result(self.request.request_dict) == "needed"
            self.end("failed" if is_missed else "succeeded", problem)
        return on_success((failed, value, runtime_s), **options)


class _Reporting:
    """Goes in front of a task's own request class."""

    wheel: Tracked | None = None
    on_arrival: Callable[[Any], object]
    on_revoked_retry: Callable[[str], object]
    task: Any
    id: str

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        type(self).on_arrival(self)

    def revoked(self) -> bool:
        # An expired duplicate would be written over the first copy's result.
        if self.wheel and not self.wheel.report:
            return False
        return bool(super().revoked())  # type: ignore[misc]

    def send_event(self, type: str, **fields: Any) -> None:
        """Celery calls this for each turn that a task takes, whether or not events are on."""
        if tracked := self.wheel:
            match type:
                case "task-succeeded":
                    tracked.end("succeeded")
                case "task-retried":
                    tracked.end("retried", f"The task asked for a retry: {fields['exception']}")
                case "task-rejected" if fields["requeue"]:
                    tracked.end("returned", "The task was put back in its queue.")
                case "task-revoked" if fields["expired"]:
                    tracked.end("missed", "Its message expired before it could start.")
                case "task-revoked":
                    tracked.end("cancelled", "The task was revoked.")
                case "task-cancelled":
                    tracked.end("abandoned", "Its worker shut down, or lost the broker, and stopped it.")
        # The pool process that stored the retry knew of no revocation, and a worker forgets one in hours.
        if type == "task-retried" and self.id in state.revoked:
            self.__class__.on_revoked_retry(self.id)
        super().send_event(type, **fields)  # type: ignore[misc]

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> Any:
        tracked, error = self.wheel, exc_info.exception
        error = get_pickled_exception(error.exc if isinstance(error, ExceptionWithTraceback) else error)
        if tracked:
            when = error.when if isinstance(error, Retry) else self.task.default_retry_delay
            tracked.retry_in_s = _seconds_until(when)
        try:
            return super().on_failure(exc_info, *args, **options)  # type: ignore[misc]
        finally:
            if tracked and isinstance(error, Ignore):
                tracked.end("succeeded")
            elif tracked:
                died = isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt)
                tracked.end("lost" if died else "failed", describe_error(error))

    def on_timeout(self, soft: bool, timeout: float) -> Any:
        tracked = self.wheel
        try:
            return super().on_timeout(soft, timeout)  # type: ignore[misc]
        finally:
            if tracked and not soft:
                tracked.end("failed", f"TimeLimitExceeded: it was killed after {timeout:g} s.")


def report_requests(
    app: Any, on_arrival: Callable[[Any], object], on_revoked_retry: Callable[[str], object]
) -> None:
    """Call before the consumer makes its strategies. `on_arrival` sets `wheel` on a request to be tracked."""
    for task in app.tasks.values():
        base = symbol_by_name(task.Request)
        if not issubclass(base, _Reporting):
            task.Request = type(base.__name__, (_Reporting, base), {})
        task.Request.on_arrival, task.Request.on_revoked_retry = on_arrival, on_revoked_retry


def discard(request: Any, original: Any) -> None:
    """Let go of a duplicate with no event and no result. `original` is its first copy, if that is here."""
    state.task_ready(request)
    if original is not None and original in state.reserved_requests:
        state.requests[original.id] = original
    request.acknowledge()


def announce_revoked(request: Any) -> None:
    """Celery tells of it in its own ways, and fails a chord that waits for it."""
    request.wheel = None
    try:
        request._announce_revoked("revoked", False, None, False)
    except Exception as error:
        logger.warning("The result backend was not told that %s is revoked: %r", request.humaninfo(), error)
        request.acknowledge()


def stop(tracked: Tracked, pool: Any) -> None:
    """Threads and a solo pool cannot be stopped."""
    with suppress(NotImplementedError):
        if not tracked.has_ended:
            tracked.request.terminate(pool)


def _seconds_until(when: object) -> float:
    if isinstance(when, datetime):
        return (when.replace(tzinfo=when.tzinfo or timezone.utc) - datetime.now(timezone.utc)).total_seconds()
    return when if isinstance(when, int | float) else 0
