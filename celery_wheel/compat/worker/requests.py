"""Follows a task through Celery's `Request`, in the worker's main process.

Celery has no hook there for how a task ends: its signals are sent in the pool, and a killed process sends none.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from typing import Any, Literal, Protocol

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.exceptions import Ignore, Retry, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.utils.serialization import get_pickled_exception
from celery.worker import state, strategy

from celery_wheel.base.text import describe_error
from celery_wheel.compat.worker.pool import may_yet_start

logger = logging.getLogger(__name__)

# "returned" means that the broker has the message again, and "abandoned" that the worker killed the task.
End = Literal["succeeded", "failed", "lost", "missed", "cancelled", "retried", "returned", "abandoned"]
Withdrawal = Literal["revoked", "expired"]

# The attribute of a kombu message that holds its observer, until there is a request to hold it.
_OBSERVER = "wheel"


class Observer(Protocol):
    """Is told what becomes of one message."""

    request: Any
    # If it is set, Celery announces the task as revoked or expired, and does not run it.
    withdrawal: Withdrawal | None
    # How long it is until the retry that the task has asked for.
    retry_in_s: float
    # That of the error which the task raised, or for which it asked for a retry.
    traceback: str | None

    def end(self, outcome: End, error: str | None = None) -> None:
        """Take note that the task has ended. Of Celery's several ways to tell of one end, the first is most exact."""

    def succeed(self, value: Any) -> Any:
        """Take what the pool has returned, and return what Celery should show of it."""


class _Observed:
    """Goes in front of a task's own request class."""

    wheel: Observer | None = None
    is_failing = False
    on_revoked_retry: Callable[[str], object]
    acknowledged: bool
    task: Any
    id: str

    def __init__(self, message: Any, *args: Any, **options: Any) -> None:
        super().__init__(message, *args, **options)  # type: ignore[call-arg]
        if observer := vars(message).pop(_OBSERVER, None):
            self.wheel, observer.request = observer, self

    def revoked(self) -> bool:
        if self.wheel and (withdrawal := self.wheel.withdrawal):
            _announce(self, withdrawal)
            return True
        return bool(super().revoked())  # type: ignore[misc]

    def send_event(self, type: str, **fields: Any) -> None:
        """Tell the observer of a turn that the task takes. Celery calls this whether or not events are on."""
        if observer := self.wheel:
            match type:
                case "task-succeeded":
                    observer.end("succeeded")
                case "task-retried":
                    observer.end("retried", f"The task asked for a retry: {fields['exception']}")
                case "task-rejected" if fields["requeue"]:
                    observer.end("returned")
                case "task-rejected" if not self.is_failing:
                    observer.end("failed", "Celery rejected its message.")
                case "task-revoked" if fields["expired"]:
                    observer.end("missed", "Its message expired before it could start.")
                case "task-revoked":
                    observer.end("cancelled", "The task was revoked.")
                case "task-cancelled" if self.acknowledged:
                    observer.end("abandoned", "Its worker shut down, or lost the broker, and stopped it.")
                case "task-cancelled":
                    observer.end("returned")
        # The pool process that stored the retry knew of no revocation, and a worker forgets one in hours.
        if type == "task-retried" and self.id in state.revoked:
            self.__class__.on_revoked_retry(self.id)
        super().send_event(type, **fields)  # type: ignore[misc]

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> Any:
        if (observer := self.wheel) is None:
            return super().on_failure(exc_info, *args, **options)  # type: ignore[misc]
        self.is_failing, error = True, exc_info.exception
        error = get_pickled_exception(error.exc if isinstance(error, ExceptionWithTraceback) else error)
        when = error.when if isinstance(error, Retry) else self.task.default_retry_delay
        observer.retry_in_s = _seconds_until(when)
        if not isinstance(error, Ignore):
            observer.traceback = exc_info.traceback
        try:
            return super().on_failure(exc_info, *args, **options)  # type: ignore[misc]
        finally:
            if isinstance(error, Ignore):
                observer.end("succeeded")
            else:
                died = isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt)
                observer.end("lost" if died else "failed", describe_error(error))

    def on_timeout(self, soft: bool, timeout: float) -> Any:
        observer, self.is_failing = self.wheel, not soft
        try:
            return super().on_timeout(soft, timeout)  # type: ignore[misc]
        finally:
            self.is_failing = False
            # Celery 5.5 leaves it to `on_failure` to put the message back.
            if observer and not soft and (self.acknowledged or not self.task.acks_late):
                observer.end("failed", f"TimeLimitExceeded: it was killed after {timeout:g} s.")


def observe_requests(app: Any, on_revoked_retry: Callable[[str], object]) -> None:
    """Make the requests of every task tell their observers. Call it before the consumer makes its strategies."""
    for task in app.tasks.values():
        task.Request = observed_class(task)
        task.Request.on_revoked_retry = on_revoked_retry


def observed_class(task: Any) -> Any:
    """Return a task's request class, made to tell its observers."""
    base = symbol_by_name(task.Request)
    return base if issubclass(base, _Observed) else type(base.__name__, (_Observed, base), {})


def attach(message: Any, observer: Observer) -> None:
    """Give a message an observer, which passes to the request that Celery makes of it."""
    setattr(message, _OBSERVER, observer)


def observer_of(holder: Any) -> Any:
    """Return the observer of a message or a request, or None."""
    return getattr(holder, _OBSERVER, None)


def detach(holder: Any) -> None:
    """Break the cycles between a message or request and its observer, so that both are freed at once."""
    for name in (_OBSERVER, "on_success", "ack", "reject"):
        vars(holder).pop(name, None)


def observe_success(request: Any, observer: Observer) -> None:
    """Wrap the request's own `on_success`, since Celery puts its own in front of any that the class has."""
    request.on_success = partial(_on_success, request.on_success, observer)


def _on_success(on_success: Callable[..., Any], observer: Observer, answer: Any, **options: Any) -> Any:
    failed, value, runtime_s = answer
    return on_success(answer if failed else (failed, observer.succeed(value), runtime_s), **options)


def has_own_strategy(task: Any) -> bool:
    """Whether a task handles its messages in its own way, as those of celery-batches do."""
    return symbol_by_name(task.Strategy) is not strategy.default


def observe_settling(message: Any, on_settled: Callable[[End], object]) -> None:
    """Tell when a message is acknowledged or rejected, which is all that shows of a task's own strategy."""
    ack, reject = message.ack, message.reject

    def observed_ack(*args: Any, **options: Any) -> None:
        on_settled("succeeded")
        ack(*args, **options)

    def observed_reject(requeue: bool = False) -> None:
        on_settled("returned" if requeue else "failed")
        reject(requeue=requeue)

    message.ack, message.reject = observed_ack, observed_reject


def replace_headers(request: Any, removed: tuple[str, ...], added: Mapping[str, str]) -> None:
    """Change the custom headers that a task sees, and so passes on to its retry."""
    fields = request.request_dict
    for name in removed:
        fields.pop(name, None)
    fields.update(added)
    # Under protocol 1 the custom headers are a field of their own.
    if isinstance(custom := fields.get("headers"), dict):
        fields["headers"] = {name: value for name, value in custom.items() if name not in removed} | {**added}


def has_begun(request: Any) -> bool:
    """Whether a pool process has accepted the task. One that was only handed to the pool may never begin."""
    return request.time_start is not None


def is_forgotten(request: Any, pool: Any) -> bool:
    """Whether Celery has dropped a request and told nobody, as it does when it loses the broker."""
    is_known = request in state.reserved_requests or request in state.active_requests or request.is_failing
    return not is_known and (has_begun(request) or not may_yet_start(request, pool))


def forget(request: Any, namesake: Any) -> None:
    """Remove a request from Celery's books, with no event. `namesake` is another with its id that stays."""
    state.task_ready(request)
    if namesake is not None and namesake in state.reserved_requests:
        state.requests[namesake.id] = namesake


def is_revoked(task_id: object) -> bool:
    return task_id in state.revoked


def forget_past(task: Any, task_id: str) -> None:
    """Let a task id run anew. Celery refuses a revoked id for hours, and keeps a stored success for good."""
    state.revoked.discard(task_id)
    state.successful_requests.discard(task_id)
    try:
        with suppress(NotImplementedError):
            task.backend.forget(task_id)
    except Exception as error:
        logger.warning("The earlier result of %s[%s] could not be removed: %r", task.name, task_id, error)


def stop(request: Any, pool: Any) -> None:
    """Terminate a task. Threads and a solo pool cannot."""
    with suppress(NotImplementedError):
        request.terminate(pool)


def fail(request: Any, error: Exception) -> None:
    """Fail a task that has not begun, with its result, errbacks, signal and event."""
    request.acknowledge()
    try:
        raise error
    except Exception:
        failure = ExceptionInfo()
    try:
        request.on_failure(failure)
    except Exception as other:
        logger.warning("The result backend was not told that %s has failed: %r", request.humaninfo(), other)


def _announce(request: Any, withdrawal: Withdrawal) -> None:
    """Send the signal and the event, store the result, and fail a chord that waits for the task."""
    try:
        request._announce_revoked(withdrawal, False, None, withdrawal == "expired")
    except Exception as error:
        logger.warning("The result backend was not told that %s is revoked: %r", request.humaninfo(), error)
        request.acknowledge()


def _seconds_until(when: object) -> float:
    if isinstance(when, datetime):
        return (when.replace(tzinfo=when.tzinfo or timezone.utc) - datetime.now(timezone.utc)).total_seconds()
    return when if isinstance(when, int | float) else 0
