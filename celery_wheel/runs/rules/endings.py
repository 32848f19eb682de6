"""Decides what becomes of a run when an attempt ends, and when it is replayed."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from celery_wheel.base.backoff import backoff_s
from celery_wheel.base.instants import SECOND_US
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.runs.rules.record import RunKind, RunRecord
from celery_wheel.runs.rules.states import RunState

LONGEST_BACKOFF_S = 3600
# A run that more workers than this have died with may be what kills them, so it is not handed to another.
MOST_DEATHS = 3
# How long a cancelled task is taken to run on, unless its worker reports that it has stopped or has not.
STOPPING_US = 15 * SECOND_US

# Beside the final states, an attempt can end in these ways:
# "retried": the task sent its own retry to the broker.
# "returned": the message went back to the broker, because it never began or the task requeued it.
# "abandoned": the worker died or killed the task.
Outcome = RunState | Literal["retried", "returned", "abandoned"]

_FINAL_MOVES = {
    move.target: move for move in (Move.SUCCEED, Move.FAIL, Move.LOSE, Move.MISS, Move.CANCEL, Move.GIVE_UP)
}
_UNCLAIMED: dict[str, Any] = dict.fromkeys(("worker", "started_us", "finished_us", "redelivered", "trace_id"))


class Ending(NamedTuple):
    """A report that an attempt has ended.

    It applies only to a run that has this `attempt` and `worker` and a state in `only_from`, where those are given.
    """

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
    # Whether it comes from the death of the run's worker.
    by_death: bool = False
    traceback: str | None = None


def backoff_us(policy: RunPolicy, retried: int) -> int:
    """Return the wait before a retry. It doubles each time, up to an hour unless it began longer."""
    return round(backoff_s(retried, policy.backoff, max(policy.backoff, LONGEST_BACKOFF_S)) * SECOND_US)


def after(run: RunRecord, ending: Ending, policy: RunPolicy, can_be_sent: bool) -> RunRecord | None:
    """Return the run as an ending leaves it, or None if the ending does not count.

    `can_be_sent` says whether the store has the run's call or message, without which it cannot be repeated.
    """
    if ending.only_from is not None and run.state not in ending.only_from:
        return None
    if _is_success_of_worker(run, ending):
        return _finished(run._replace(worker=ending.worker or run.worker), Move.SUCCEED_LATE, ending)
    if ending.attempt not in (None, run.attempt) or ending.worker not in (None, run.worker):
        return None
    if run.stopping_until_us is not None and ending.worker is not None:
        return run._replace(stopping_until_us=None)
    if run.state == "running":
        return _after_running(run, ending, policy, can_be_sent)
    move = _FINAL_MOVES.get(ending.outcome)  # type: ignore[arg-type]
    return _finished(run, move, ending) if move else None


def may_be_replayed(run: RunRecord) -> bool:
    """Whether a finished run may run again. What has succeeded of a workflow stands, as later steps used it."""
    return run.counted != "succeeded" and not (run.state == "succeeded" and run.kind is RunKind.WORKFLOW)


def replayed(run: RunRecord, now_us: int) -> RunRecord:
    """Return a finished run as it waits to be sent again.

    It is a new attempt, so that no copy of an earlier one can claim it. A step still waits out its `wait`.
    """
    at_us = max(now_us, run.due_us) if run.kind is RunKind.STEP else now_us
    again = _next_attempt(run, Move.REPLAY, next_check_us=at_us, error=None, counted=None, deaths=0)
    return again._replace(replayed_attempt=again.attempt, stopping_until_us=None)


def resumed(run: RunRecord, now_us: int) -> RunRecord:
    """Return a finished occurrence as it runs again, because its workflow run does. That counts as a replay."""
    again = _next_attempt(run, Move.OPEN, next_check_us=None, error=None, started_us=now_us, sent_us=now_us)
    return again._replace(replayed_attempt=again.attempt, stopping_until_us=None, trace_id=run.trace_id)


def _is_success_of_worker(run: RunRecord, ending: Ending) -> bool:
    """Whether a worker has done the run's work, even if it has since been taken for dead."""
    if ending.outcome != "succeeded" or ending.attempt is None:
        return False
    # A replay, or the task's own retry, asks for more than the attempts before it did.
    first = max(run.replayed_attempt or 0, run.own_retry_attempt or 0)
    return first <= ending.attempt <= run.attempt and run.state in Move.SUCCEED_LATE.sources


def _after_running(run: RunRecord, ending: Ending, policy: RunPolicy, can_be_sent: bool) -> RunRecord | None:
    outcome, at_us, error = ending.outcome, ending.at_us, ending.error
    if ending.by_death:
        run = run._replace(deaths=run.deaths + 1)
    may_repeat = run.deaths <= MOST_DEATHS or not ending.by_death

    if outcome == "retried":
        sent = _next_attempt(run, Move.GIVE_BACK, sent_us=ending.retry_us or at_us, error=error)
        return sent._replace(own_retry_attempt=sent.attempt)
    if outcome == "returned" and may_repeat:
        if run.redelivered and can_be_sent:
            return run._replace(state=Move.RETRY.target, next_check_us=at_us, **_UNCLAIMED)
        return run._replace(state=Move.GIVE_BACK.target, **_UNCLAIMED)
    if outcome == "abandoned" and may_repeat and run.acks_late and can_be_sent:
        same_message = run.attempt + 1 if run.retry_attempt == run.attempt else None
        return _next_attempt(run, Move.RETRY, next_check_us=at_us, retry_attempt=same_message, error=error)

    move = Move.LOSE if outcome == "returned" or outcome == "abandoned" else _FINAL_MOVES.get(outcome)
    if move in (Move.FAIL, Move.LOSE) and can_be_sent and run.retried < policy.retries:
        again_us = at_us + backoff_us(policy, run.retried)
        return _next_attempt(run, Move.RETRY, next_check_us=again_us, retried=run.retried + 1, error=error)
    if move is Move.CANCEL and run.worker is not None and ending.worker is None:
        run = run._replace(stopping_until_us=at_us + STOPPING_US)
    return _finished(run, move, ending) if move else None


def _next_attempt(run: RunRecord, move: Move, **changes: Any) -> RunRecord:
    fresh: dict[str, Any] = {
        "sent_us": None,
        "start_by_us": None,
        "retry_attempt": None,
        "held_by": None,
        "resends": 0,
    }
    return run._replace(state=move.target, attempt=run.attempt + 1, **_UNCLAIMED | fresh | changes)


def _finished(run: RunRecord, move: Move, ending: Ending) -> RunRecord | None:
    if run.state not in move.sources:
        return None
    if move is Move.CANCEL and run.state == "sending":
        # Its node may be publishing it this instant.
        run = run._replace(sent_us=ending.at_us)
    state, counted, result = move.target, run.counted, None
    # Later steps may have used a result, so a success stands for good.
    if run.kind is RunKind.STEP and counted != "succeeded":
        counted, result = state if state in ("succeeded", "cancelled") else "failed", ending.result
    return run._replace(
        state=state,
        retried=0,
        next_check_us=None,
        pending=None,
        held_by=None,
        finished_us=ending.at_us,
        error=ending.error,
        counted=counted,
        result=result,
    )
