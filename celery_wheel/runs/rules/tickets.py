"""Decides whether a message may start its run."""

from collections.abc import Mapping
from enum import Enum, auto
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from celery_wheel.base.ids import due_of_run, partition_in, partition_of, partition_of_run, run_id
from celery_wheel.base.origin import is_other_store
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import ORIGIN_HEADER, PART_HEADER, RETRY_HEADER, RUN_HEADER

# On a message that a worker has given back by publishing a copy. It holds the original's mark, which a copy lacks.
RETURNED_HEADER = "wheel_returned"
# An ordinary message has none of these.
TICKET_HEADERS = frozenset((RUN_HEADER, PART_HEADER, RETRY_HEADER, RETURNED_HEADER))

# The broker's word that a message is not a new copy, but one that a worker has had before.
Mark = Literal["redelivered", "dead-lettered"]
TicketKind = Literal["run", "part", "retry"]


class Ticket(NamedTuple):
    """Names the attempt of a run that a message stands for. All copies of the message share it.

    A part has no row until a worker makes one, and a retry was sent by its own task.
    """

    id: str
    attempt: int
    kind: TicketKind = "run"

    @property
    def partition(self) -> int:
        return partition_in(self.id)

    def overtakes(self, run: RunRecord) -> bool:
        """Whether this is a task's retry that has come before the report of the attempt that sent it."""
        is_next = self.kind == "retry" and self.attempt == run.attempt + 1
        return is_next and run.state in Move.CLAIM_RETRY.sources

    def in_another_store(self) -> "Ticket":
        """Return the ticket under which the workers of another store run this message.

        It is a part there, so that they too start only one copy, and apply their own limits.
        """
        if self.kind == "part":
            return self
        seed = f"{self.id}:{self.attempt}:{self.kind}"
        return Ticket(run_id(due_of_run(self.id), self.partition, seed), 0, "part")

    def for_retry(self, task_id: str, retries: int) -> str:
        """Return a header for this task's next retry. Other tasks that inherit it find it invalid."""
        return f"{self.id}:{self.attempt + 1}:{retries + 1}:{task_id}"


class Claim(NamedTuple):
    """A worker's request to start a message."""

    ticket: Ticket
    acks_late: bool
    queue: str | None
    mark: Mark | None = None
    # Whether the same worker has already claimed the run for another copy.
    is_copy: bool = False
    # Whether it has been told to ask again for long enough that a release on its way would have arrived.
    has_waited: bool = False
    # The row to make, for a part.
    part: RunRecord | None = None
    trace_id: str | None = None


class Answer(Enum):
    """What a worker is to do with a message."""

    START = auto()
    # Acknowledge it and say nothing, since another copy counts.
    DROP = auto()
    # Have Celery announce that the task is revoked, or has expired.
    REVOKE = auto()
    EXPIRE = auto()
    # Keep it, unacknowledged.
    ASK_AGAIN = auto()
    # Acknowledge it. A node sends the run again when its turn comes.
    WAIT_IN_STORE = auto()


class Verdict(NamedTuple):
    """The store's answer to a claim, and the move that goes with it."""

    answer: Answer
    # Completes the sentence "It is not run, because its run ...".
    reason: str = ""
    move: Move | None = None
    is_replay: bool = False
    # Whether a node has sent it in place of the broker's redelivery.
    was_redelivered: bool = False


class Circumstances(NamedTuple):
    """What a claim depends on beyond the run's own row."""

    now_us: int
    # The worker that is asking, and whether the one that holds the run has a fresh heartbeat.
    worker: str
    holder_is_alive: bool = True
    # Whether the store has the run's message or call, and a node is there to send it.
    can_be_resent: bool = True
    # Why it may not start yet, as a `Verdict.reason`.
    obstacle: str | None = None


NO_SUCH_RUN = Verdict(Answer.DROP, "has been pruned or erased")
# The message came before its worker knew its own store, and turns out to be another's. It must get a new ticket.
OTHER_STORE = Verdict(Answer.ASK_AGAIN, "belongs to another store")


def judge(claim: Claim, run: RunRecord | None, around: Circumstances) -> Verdict:
    """Answer a claim. A message is refused only on evidence, and otherwise runs as Celery would run it."""
    ticket = claim.ticket
    if run is None:
        return NO_SUCH_RUN
    if run.state == "cancelled" and ticket.attempt >= run.attempt:
        return Verdict(Answer.DROP if claim.is_copy else Answer.REVOKE, "is cancelled")
    if ticket.overtakes(run):
        return _in_its_turn(claim, run, around, Move.CLAIM_RETRY)
    if ticket.attempt != run.attempt:
        return Verdict(Answer.DROP, "has moved on")
    if run.state == "running":
        return _while_running(claim, run, around)
    if run.state in Move.CLAIM.sources:
        if run.start_by_us is not None and run.start_by_us < around.now_us and not claim.is_copy:
            return Verdict(Answer.EXPIRE, "is past its deadline", Move.MISS)
        return _in_its_turn(claim, run, around, Move.CLAIM)
    # A redelivered message was never acknowledged. After any other end, only the acknowledgement went astray.
    comes_back = claim.mark == "dead-lettered" or (claim.mark is not None and run.state == "lost")
    if comes_back and run.state in Move.RECLAIM.sources:
        return _in_its_turn(claim, run, around, Move.RECLAIM)
    return Verdict(Answer.DROP, f"is {run.state}")


def _while_running(claim: Claim, run: RunRecord, around: Circumstances) -> Verdict:
    if run.worker == around.worker and not claim.is_copy:
        return Verdict(Answer.START)
    if claim.mark and not around.holder_is_alive and not claim.is_copy:
        return Verdict(Answer.START, move=Move.RECLAIM)
    # The holder may be giving the run back. If this is its very message, that may go only if a node can stand in.
    if not claim.has_waited or (claim.mark and not around.can_be_resent):
        return Verdict(Answer.ASK_AGAIN)
    return Verdict(Answer.DROP, "is running")


def _in_its_turn(claim: Claim, run: RunRecord, around: Circumstances, move: Move) -> Verdict:
    if claim.is_copy:
        return Verdict(Answer.ASK_AGAIN)
    if around.obstacle is None:
        is_replay = run.replayed_attempt == claim.ticket.attempt
        return Verdict(Answer.START, move=move, is_replay=is_replay, was_redelivered=run.deaths > 0)
    # The store has no copy of a retry that a task sent straight to the broker.
    if move is Move.CLAIM and claim.ticket.kind != "retry" and around.can_be_resent:
        return Verdict(Answer.WAIT_IN_STORE, around.obstacle, Move.DEFER)
    return Verdict(Answer.ASK_AGAIN)


def origin_header(origin: str | None) -> dict[str, str]:
    """Return the header that goes beside a ticket, or none if the origin is unknown."""
    return {ORIGIN_HEADER: origin} if origin else {}


def is_foreign(headers: Mapping[str, Any], origin: str | None) -> bool:
    """Whether a message is known to come from another store than that of `origin`."""
    return is_other_store(headers.get(ORIGIN_HEADER), origin)


def ticket_of(
    headers: Mapping[str, Any], task_id: object, retries: object, origin: str | None = None
) -> Ticket | None:
    """Read a message's ticket, as it holds in the store of `origin`.

    Returns None for an ordinary message, and for a malformed header.
    """
    ticket = _as_written(headers, task_id, retries)
    return ticket.in_another_store() if ticket and is_foreign(headers, origin) else ticket


def _as_written(headers: Mapping[str, Any], task_id: object, retries: object) -> Ticket | None:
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


def mark_of(headers: Mapping[str, Any], is_redelivered: bool) -> Mark | None:
    """Read what the broker, or a worker that gave the message back, says of its past."""
    returned = headers.get(RETURNED_HEADER)
    if "x-death" in headers or returned == "dead-lettered":
        return "dead-lettered"
    return "redelivered" if is_redelivered or returned else None


def diverted_id(task: str, task_id: str, retries: object, eta_us: int, body: bytes) -> str:
    """Return the id of the run that a worker makes of a message with an ETA, the same at each delivery.

    Celery lets different tasks share an id, so the task's name and arguments count too.
    """
    digest = blake2b(body, digest_size=16).hexdigest()
    return run_id(eta_us, partition_of(task_id), f"{task}:{task_id}:{retries}:{digest}")


def _checked(id: str, attempt: str, kind: TicketKind) -> Ticket | None:
    is_valid = partition_of_run(id) is not None and attempt.isdecimal() and len(attempt) < 10
    return Ticket(id, int(attempt), kind) if is_valid else None
