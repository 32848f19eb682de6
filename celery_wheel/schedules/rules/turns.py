"""Decides which runs of a schedule may be sent, when its `overlap` lets only one occurrence run at a time."""

from collections.abc import Iterable, Sequence

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import UNFINISHED
from celery_wheel.schedules.rules.timetable import read_timetable


def takes_turns(calendar: str, policy: str) -> bool:
    """Whether a stored schedule runs one occurrence at a time. A corrupt one holds nothing back."""
    try:
        return read_timetable(calendar, policy, None).watches_previous
    except CORRUPT_ROW_ERRORS:
        return False


def waits_for_runs(calendar: str, policy: str) -> bool:
    """Whether the time of a stored schedule's next firing depends on when its last run ends."""
    if not takes_turns(calendar, policy):
        return False
    timetable = read_timetable(calendar, policy, None)
    return timetable.policy.overlap == "queue" or timetable.rest_us is not None


def is_in_flight(run: RunRecord, now_us: int) -> bool:
    """Whether a run's task may be executing now, or may begin without a node sending it first."""
    if run.state == "waiting":
        # The broker seems to have lost its message, which may yet turn up.
        return run.sent_us is not None
    return run.state in UNFINISHED or (run.stopping_until_us or 0) > now_us


def whose_turn(in_flight: Sequence[RunRecord], waiting: Iterable[RunRecord]) -> list[RunRecord]:
    """Return those of a schedule's waiting runs that may be sent now.

    They are the other shards of the occurrence in flight or, if there is none, the oldest occurrence.
    """
    due_times, shards = {run.due_us for run in in_flight}, {run.shard for run in in_flight}
    chosen = []
    for run in sorted(waiting, key=lambda run: (run.due_us, run.id)):
        # Two triggers can have one due time, and are then told apart by having the same shard.
        if due_times <= {run.due_us} and run.shard not in shards:
            due_times.add(run.due_us)
            shards.add(run.shard)
            chosen.append(run)
    return chosen
