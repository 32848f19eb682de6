"""Incidents, which are what a person on call should hear of, and the rules by which a run is overdue."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.base.ids import partition_of, run_id
from celery_wheel.base.instants import DAY_US, SECOND_US, is_held
from celery_wheel.runs.rules.policy import read_run_policy
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import UNSTARTED

IncidentKind = Literal["failed", "lost", "missed", "overdue"]
Within = Literal["start_within", "finish_within"]

# How long an incident is kept, shown, and tried to be posted.
FRESH_US = DAY_US
# One transaction names at most this many of the schedules that have missed occurrences.
_MOST_NAMED = 20
_WITHIN: tuple[Within, ...] = ("start_within", "finish_within")
_BAD_ENDS: dict[str, IncidentKind] = {"failed": "failed", "lost": "lost", "missed": "missed"}
_EXCEPTION = re.compile(r"([A-Za-z_]\w{0,99}): ")


class Incident(NamedTuple):
    """A run that failed, was lost, missed or overdue, or a number of occurrences that were missed.

    It leaves the store in alerts, so it holds no argument, no key and no error's text, which may repeat either.
    """

    id: str
    partition: int
    kind: IncidentKind
    at_us: int
    task: str
    due_us: int
    schedule: str | None = None
    run: str | None = None
    # The type of the exception, or the keyword that was broken.
    cause: str | None = None
    number: int = 1


class Expectation(NamedTuple):
    """The time by which a run's policy expects it to have started, or to have finished.

    Once it `is_broken`, only its signal is left to send, and `by_us` is when another try at that is due.
    """

    run: str
    keyword: Within
    partition: int
    by_us: int
    is_broken: bool = False


def of_run(run: RunRecord, kind: IncidentKind, now_us: int, cause: str | None = None) -> Incident:
    """Return an incident of one run. The cause defaults to the type of the exception in its error."""
    if cause is None and (found := _EXCEPTION.match(run.error or "")):
        cause = found[1]
    id = run_id(now_us, run.partition)
    return Incident(id, run.partition, kind, now_us, run.task, run.due_us, run.schedule, run.id, cause)


def of_ends(finished: Sequence[RunRecord], now_us: int) -> list[Incident]:
    """Return the incidents of those of these runs that have ended badly."""
    return [of_run(run, kind, now_us) for run in finished if (kind := _BAD_ENDS.get(run.state))]


def of_missed(name: str, task: str, due_us: int, number: int, now_us: int) -> Incident:
    """Return the incident of a schedule that has missed a number of occurrences, the first at `due_us`."""
    partition = partition_of(name)
    return Incident(run_id(now_us, partition), partition, "missed", now_us, task, due_us, name, number=number)


def condensed(missed: Sequence[Incident]) -> list[Incident]:
    """Keep the first few of many schedules' missed occurrences, and sum the rest by task.

    After an outage a million schedules may miss one each, and a row for each would slow their catching up.
    """
    by_task = defaultdict[str, list[Incident]](list)
    for one in missed[_MOST_NAMED:]:
        by_task[one.task].append(one)
    sums = (
        some[0]._replace(schedule=None, number=sum(one.number for one in some)) if len(some) > 1 else some[0]
        for some in by_task.values()
    )
    return [*missed[:_MOST_NAMED], *sums]


def expectations_of(run: RunRecord, now_us: int) -> list[Expectation]:
    """Return what the policy of a new run expects of it.

    The time counts from when it is due. A run that was added after that, such as a backfill, cannot be sent so
    early, and its time counts from when it may be.
    """
    with suppress(*CORRUPT_ROW_ERRORS):
        policy = read_run_policy(run.policy)
        from_us = run.due_us + round(policy.jitter * SECOND_US)
        if run.state == "waiting" and run.next_check_us is not None and not is_held(run.next_check_us):
            from_us = max(run.next_check_us, now_us)
        return [
            Expectation(run.id, keyword, run.partition, from_us + round(within_s * SECOND_US))
            for keyword in _WITHIN
            if (within_s := getattr(policy, keyword)) is not None
        ]
    return []


def is_overdue(run: RunRecord, expected: Expectation) -> bool:
    """Whether a run has broken an expectation whose time has passed, even if it has caught up since."""
    # A delay that was replaced may have dropped the keyword.
    if f'"{expected.keyword}"' not in run.policy:
        return False
    # Whoever replays or holds a run knows that it is late.
    if run.replayed_attempt is not None or is_held(run.next_check_us):
        return False
    # The first two will never run, and of the third nobody knows.
    if run.state in ("cancelled", "missed", "untracked"):
        return False
    if expected.keyword == "finish_within":
        return run.finished_us is None or run.finished_us > expected.by_us
    # A retry has lost the time at which the first attempt started.
    if run.attempt:
        return False
    return run.state in UNSTARTED or (run.started_us or 0) > expected.by_us
