"""A run's states, and the moves between them."""

from typing import Literal, NamedTuple, get_args

from celery_wheel.base.ids import run_id
from celery_wheel.base.instants import SECOND_US

RunState = Literal[
    "waiting", "sending", "sent", "running", "succeeded", "failed", "lost", "missed", "cancelled", "untracked"
]
RUN_STATES: tuple[RunState, ...] = get_args(RunState)

MOVES: dict[RunState, tuple[RunState, ...]] = {
    # A run that waits to be sent a second time can still be claimed by its first copy.
    "waiting": ("sending", "running", "failed", "missed", "cancelled"),
    # A worker may claim a run before its node has recorded that it was sent.
    "sending": ("sending", "sent", "untracked", "running", "waiting", "failed", "missed", "cancelled"),
    "sent": ("running", "waiting", "untracked", "failed", "missed", "cancelled"),
    "running": ("succeeded", "failed", "lost", "missed", "waiting", "sent", "cancelled"),
    "succeeded": ("waiting",),
    "failed": ("waiting",),
    # Its worker was only silent, and has come back with the real end.
    "lost": ("waiting", "succeeded", "failed"),
    "missed": ("waiting",),
    "cancelled": ("waiting",),
    "untracked": ("running", "waiting", "cancelled"),
}
UNSTARTED: tuple[RunState, ...] = ("waiting", "sending", "sent")
UNFINISHED: tuple[RunState, ...] = (*UNSTARTED, "running")
# A run that is still in sending this long after its time is sent again, by whoever then owns it.
GRACE_US = 3 * SECOND_US

# The header by which a worker claims a run, and the one on each of a run's messages when it has several.
RUN_HEADER = "wheel_run"
PART_HEADER = "wheel_part"
# A running task has this one in their place, and Celery copies it to the task's retry.
RETRY_HEADER = "wheel_retry"
# Asks the worker to hand the task's return value to whatever follows from the run's end. If it is
# "needed", a value that cannot be stored fails the run.
RESULT_HEADER = "wheel_result"
DUE_HEADER = "wheel_due_at"
SCHEDULE_HEADER = "periodic_task_name"
SHARD_HEADER = "wheel_shard"
# The workflow, its run, the step, and the schedule that started it.
STEP_HEADER = "wheel_step"


def sources_of(state: RunState) -> tuple[RunState, ...]:
    return tuple(source for source, targets in MOVES.items() if state in targets)


class Sendable(NamedTuple):
    """What a node needs to send a run: its finished `message`, or else the `call` to build one from."""

    id: str
    partition: int
    rank: int
    attempt: int
    due_us: int
    schedule: str | None
    shard: int | None
    task: str
    policy: str
    call: str | None
    needs_code: bool
    message: bytes | None

    @property
    def ticket(self) -> str:
        """Copies of one attempt share a ticket, and only one of them can claim the run."""
        return f"{self.id}:{self.attempt}"

    @property
    def is_step(self) -> bool:
        """Its call is then a `StepCall`, which is a JSON object where any other is an array."""
        return self.call is not None and self.call.startswith("{")

    def part_id(self, part: str) -> str:
        """An id for one of several messages or tasks, the same each time that this attempt is built."""
        return run_id(self.due_us, self.partition, f"{self.ticket}:{part}")
