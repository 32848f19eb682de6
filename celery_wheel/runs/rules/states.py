"""A run's states, and the headers that tie a message to its run."""

from typing import Literal, get_args

from celery_wheel.base.instants import SECOND_US

RunState = Literal[
    "waiting", "sending", "sent", "running", "succeeded", "failed", "lost", "missed", "cancelled", "untracked"
]
RUN_STATES: tuple[RunState, ...] = get_args(RunState)

UNSTARTED: tuple[RunState, ...] = ("waiting", "sending", "sent")
UNFINISHED: tuple[RunState, ...] = (*UNSTARTED, "running")
FINISHED: tuple[RunState, ...] = tuple(state for state in RUN_STATES if state not in UNFINISHED)
# A run that is still in sending this long after its time is sent again, by whoever then owns it.
GRACE_US = 3 * SECOND_US

# A run's `held_by`, from when one of `wheel_limits` has made it wait until a worker claims it.
HELD_BY_LIMIT = "limit"

# The header by which a worker claims a run, and the one on each of a run's messages when it has several.
RUN_HEADER = "wheel_run"
PART_HEADER = "wheel_part"
# A running task has this one in their place, and Celery copies it to the task's retry.
RETRY_HEADER = "wheel_retry"
# Beside each of those three, the origin: the store that has the run, and the app. The first release sends none.
ORIGIN_HEADER = "wheel_origin"
# Asks the worker to hand the task's return value to whatever follows from the run's end. If it is
# "needed", a value that cannot be stored fails the run.
RESULT_HEADER = "wheel_result"
DUE_HEADER = "wheel_due_at"
SCHEDULE_HEADER = "periodic_task_name"
# The group of the run that a part belongs to.
GROUP_HEADER = "wheel_group"
SHARD_HEADER = "wheel_shard"
# The workflow, its run, the step, and the schedule that started it.
STEP_HEADER = "wheel_step"
