"""Decides what becomes of a run that was sent, seems to have left its queue, and was never claimed.

It may have been lost, purged, dropped as expired, or run by a worker that does not claim. Or it may still be
there, behind more urgent messages. A second copy is harmless to a worker that claims.
"""

from typing import Literal, NamedTuple

from celery_wheel.base.backoff import backoff_s
from celery_wheel.base.instants import DAY_US, SECOND_US
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import HELD_BY_LIMIT

Fate = Literal["sent again", "missed", "untracked"]

_LONGEST_INTERVAL_S = 900
# A missing run that nobody has claimed for this long is given up, however long its queue is.
_LONGEST_WAIT_US = DAY_US


class Evidence(NamedTuple):
    """What a node knows of one queue."""

    now_us: int
    heartbeat_interval_us: int
    # When something last happened that can lose a message, such as a worker's death or a broker's restart.
    possible_loss_us: int
    # Whether the queue is empty, and every worker on it has listed what it holds.
    is_certain: bool
    has_claiming_workers: bool
    # Whether a worker without `wheel_url` is on the queue, or was a moment ago. It runs every copy.
    has_plain_workers: bool = False
    had_plain_workers: bool = False


def fate_of(run: RunRecord, evidence: Evidence, was_missing: bool, expires_us: int | None) -> Fate | None:
    """Return None if the run is to stay as it is. `was_missing` says that the last look did not find it either."""
    waited_us = evidence.now_us - (run.sent_us or 0)
    is_gone = (evidence.is_certain and was_missing) or waited_us > _LONGEST_WAIT_US
    may_be_lost = (run.sent_us or 0) < evidence.possible_loss_us
    if evidence.has_plain_workers or (evidence.had_plain_workers and not may_be_lost):
        return "untracked" if is_gone else None
    if expires_us is not None and expires_us < evidence.now_us:
        return "missed"
    # Giving up one of these would fail its workflow, let its schedule overlap, or drop a task that has waited its turn.
    holds_back = run.is_step or bool(run.exclusive) or run.held_by == HELD_BY_LIMIT
    if not (may_be_lost or holds_back):
        return "untracked" if is_gone else None
    if waited_us > _LONGEST_WAIT_US and not evidence.has_claiming_workers:
        return "untracked"
    interval_s = backoff_s(run.resends, evidence.heartbeat_interval_us / SECOND_US, _LONGEST_INTERVAL_S)
    is_due = waited_us >= interval_s * SECOND_US and (may_be_lost or evidence.has_claiming_workers)
    return "sent again" if is_due else None
