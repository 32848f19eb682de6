"""One message of a run, from its arrival in this worker to its end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from celery_wheel.compat.worker import requests
from celery_wheel.compat.worker.consumer import Handler
from celery_wheel.compat.worker.requests import End, Withdrawal
from celery_wheel.runs.rules.states import PART_HEADER, RESULT_HEADER, RETRY_HEADER, RUN_HEADER
from celery_wheel.runs.rules.tickets import RETURNED_HEADER, Mark, Ticket, Verdict, is_foreign, origin_header
from celery_wheel.worker.limits.arrivals import LimitedCall
from celery_wheel.worker.results import StepResult, use_of_result

_OWN_HEADERS = (RUN_HEADER, PART_HEADER, RETURNED_HEADER)


@dataclass(eq=False, slots=True)
class Delivery:
    """A message that must claim its run before its task starts."""

    ticket: Ticket
    # Kombu's message, and the task that it names unless this worker lacks it.
    message: Any
    task: Any
    task_id: str
    mark: Mark | None
    on_end: Callable[["Delivery", End, str | None], object]
    # Celery's request, once the message has been through the task's strategy.
    request: Any = None
    # Celery's handler, for a message that must be claimed before it goes there.
    handle: Handler | None = None
    limited: LimitedCall | None = None

    # This worker's own origin, which is known by the time that the claim is made.
    origin: str | None = None
    # The store's answer, and when it came. It is None before the claim, and again if the claim is released.
    verdict: Verdict | None = None
    answered_s: float = 0.0
    # Whether a claim is being written, whether it is still wanted, and whether another copy is here too.
    is_asking: bool = False
    is_wanted: bool = True
    is_copy: bool = False
    # Since when the store has told it to ask again.
    put_off_s: float | None = None
    # Whether the pool, or the task's own strategy, has it.
    is_handed_on: bool = False
    has_ended: bool = False

    withdrawal: Withdrawal | None = None
    # The fields of Celery's `task-received` event, which a copy that is refused must not send.
    received_event: dict[str, Any] | None = None
    result: str | None = None
    retry_in_s: float = 0.0
    traceback: str | None = None

    @property
    def attempt(self) -> tuple[str, int]:
        """The run's id and the attempt's number, which all copies of a message share."""
        return self.ticket.id, self.ticket.attempt

    @property
    def is_foreign(self) -> bool:
        """Whether it was sent by another store than this worker's."""
        return is_foreign(self.message.headers, self.origin)

    def __str__(self) -> str:
        return f"{getattr(self.task, 'name', 'A task')}[{self.task_id}]"

    def prepare_to_start(self) -> None:
        """Make the request ready for the pool."""
        request, self.is_handed_on = self.request, True
        retry = self.ticket.for_retry(request.id, request.request_dict.get("retries") or 0)
        # Another store's step is an ordinary task here, whose result goes to no workflow.
        removed = (*_OWN_HEADERS, RESULT_HEADER) if self.is_foreign else _OWN_HEADERS
        requests.replace_headers(request, removed, {RETRY_HEADER: retry, **origin_header(self.origin)})
        requests.observe_success(request, self)
        if self.verdict and self.verdict.was_redelivered:
            request.delivery_info["redelivered"] = True
        self.send_received_event()

    def fail_if_unfit(self) -> bool:
        """Fail a claimed task whose limits cannot be kept, as Celery fails one that raises. Returns whether it did."""
        if error := self.limited and self.limited.error:
            requests.fail(self.request, error)
        return bool(error)

    def send_received_event(self) -> None:
        if fields := self.received_event:
            self.request.eventer.send("task-received", **fields)

    def succeed(self, value: Any) -> Any:
        problem = None
        if isinstance(value, StepResult):
            value, self.result, problem = value
        is_missed = problem and use_of_result(self.request.request_dict) == "needed"
        self.end("failed" if is_missed else "succeeded", problem)
        return value

    def end(self, outcome: End, error: str | None = None) -> None:
        """Report how the task ended. Only the first call counts."""
        if not self.has_ended:
            self.has_ended = True
            self.on_end(self, outcome, error)
            requests.detach(self.message)
            if self.request is not None:
                requests.detach(self.request)
