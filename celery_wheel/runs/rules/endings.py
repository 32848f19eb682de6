"""What becomes of a run when an attempt ends."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from celery_wheel.base.instants import SECOND_US
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.runs.rules.states import MOVES, RunState

LONGEST_BACKOFF_S = 3600

# Beside the final states: the task sent its own retry; it gave its message back or never began; its worker died.
Outcome = RunState | Literal["retried", "returned", "abandoned"]


class Ending(NamedTuple):
    """It applies only to a run that has this `attempt` and `worker` and one of these states, where given."""

    id: str
    outcome: Outcome
    at_us: int
    error: str | None = None
    attempt: int | None = None
    worker: str | None = None
    only_from: Sequence[RunState] | None = None
    # The task's return value as JSON, if its message asked for that.
    result: str | None = None
    # When the task's own retry is due.
    retry_us: int | None = None


class Standing(NamedTuple):
    """The part of a run that an ending changes."""

    state: RunState
    attempt: int = 0
    retried: int = 0
    retry_attempt: int | None = None
    next_check_us: int | None = None
    worker: str | None = None
    sent_us: int | None = None
    started_us: int | None = None
    finished_us: int | None = None
    error: str | None = None


def backoff_us(policy: RunPolicy, retried: int) -> int:
    """It doubles with each retry, up to an hour unless it began longer."""
    longest_s = max(policy.backoff, LONGEST_BACKOFF_S)
    return round(min(policy.backoff * (1 << min(retried, 40)), longest_s) * SECOND_US)


def after(
    run: Standing, ending: Ending, policy: RunPolicy, acks_late: bool, can_be_sent: bool
) -> Standing | None:
    """None if the ending comes too late to count."""
    outcome, at_us, error = ending.outcome, ending.at_us, ending.error
    if ending.attempt not in (None, run.attempt) or ending.worker not in (None, run.worker):
        return None
    if ending.only_from is not None and run.state not in ending.only_from:
        return None
    following, was_running = run.attempt + 1, run.state == "running"
    if outcome == "retried":
        sent = Standing("sent", following, run.retried, sent_us=ending.retry_us or at_us, error=error)
        return sent if was_running else None
    if was_running and can_be_sent and (outcome == "returned" or (outcome == "abandoned" and acks_late)):
        same_message = following if run.retry_attempt == run.attempt else None
        return Standing("waiting", following, run.retried, same_message, next_check_us=at_us, error=error)
    state: RunState = "lost" if outcome == "returned" or outcome == "abandoned" else outcome
    if was_running and can_be_sent and state in ("failed", "lost") and run.retried < policy.retries:
        again_us = at_us + backoff_us(policy, run.retried)
        return Standing("waiting", following, run.retried + 1, next_check_us=again_us, error=error)
    if state not in MOVES[run.state]:
        return None
    return run._replace(state=state, retried=0, next_check_us=None, finished_us=at_us, error=error)
