"""What entitles a message to start a run."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from celery_wheel.base.ids import partition_in, partition_of, partition_of_run, run_id
from celery_wheel.runs.rules.states import PART_HEADER, RETRY_HEADER, RUN_HEADER, RunState, sources_of

CLAIMABLE = sources_of("running")


class Ticket(NamedTuple):
    """Copies of one attempt share a ticket. A part has no row yet, and a retry was sent by its own task."""

    id: str
    attempt: int
    kind: Literal["run", "part", "retry"] = "run"

    @property
    def partition(self) -> int:
        return partition_in(self.id)

    def admits(self, state: RunState, attempt: int) -> bool:
        """Whether it may take a run that stands so."""
        if self.kind == "retry" and self.attempt == attempt + 1:
            # A retry can overtake the word that the attempt before it has ended.
            return state != "cancelled"
        return self.attempt == attempt and state in CLAIMABLE

    def for_retry(self, task_id: str, retries: int) -> str:
        """Valid only on this task's next retry, so that other tasks which inherit its headers are not claimed."""
        return f"{self.id}:{self.attempt + 1}:{retries + 1}:{task_id}"


def ticket_of(headers: Mapping[str, Any], task_id: object, retries: object) -> Ticket | None:
    """None for an ordinary message, and for one whose header is malformed."""
    if RUN_HEADER in headers:
        id, _, attempt = str(headers[RUN_HEADER]).partition(":")
        return _checked(id, attempt, "run")
    if PART_HEADER in headers:
        return _checked(str(headers[PART_HEADER]), "0", "part")
    if RETRY_HEADER in headers:
        id, _, rest = str(headers[RETRY_HEADER]).partition(":")
        attempt, _, bearer = rest.partition(":")
        return _checked(id, attempt, "retry") if bearer == f"{retries}:{task_id}" else None
    return None


def diverted_id(task_id: str, retries: object, eta_us: int) -> str:
    """The run that a worker makes of a message with an ETA, the same however often the broker delivers it."""
    return run_id(eta_us, partition_of(task_id), f"{task_id}:{retries}")


def _checked(id: str, attempt: str, kind: Literal["run", "part", "retry"]) -> Ticket | None:
    is_valid = partition_of_run(id) is not None and attempt.isdecimal() and len(attempt) < 10
    return Ticket(id, int(attempt), kind) if is_valid else None
