"""A schedule's latest runs in brief, what they add up to, and which of them are kept when they are pruned."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from statistics import median
from typing import Any, NamedTuple

from celery_wheel.base.durations import rough_duration
from celery_wheel.base.instants import SECOND_US, optional_datetime, to_datetime
from celery_wheel.base.records import json_fields
from celery_wheel.runs.rules.states import RunState

# So many of the latest runs outlive their rows, and so many of the latest successes.
MOST_KEPT = 5
MOST_LISTED = 10
MOST_TIMED = 20


class BriefRun(NamedTuple):
    """The part of a run that is kept. The order of these fields is the stored form."""

    id: str
    state: RunState
    due_us: int
    started_us: int | None
    finished_us: int | None


@dataclass(frozen=True)
class PastRun:
    """One of a schedule's latest runs. If it `is_pruned`, `wheel.runs` no longer has it."""

    id: str
    state: RunState
    due_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    is_pruned: bool


@dataclass(frozen=True)
class ScheduleHistory:
    """How a schedule's latest runs went."""

    last_succeeded_at: datetime | None
    typical_s: float | None
    """The median time from start to finish of its latest successes. Of a retried run, the last attempt counts."""
    longest_s: float | None
    runs: list[PastRun]
    """The latest first."""

    def describe_duration(self) -> str | None:
        """Put in plain words how long its runs take."""
        if self.typical_s is None or self.longest_s is None:
            return None
        return f"about {rough_duration(self.typical_s)}, and at most {rough_duration(self.longest_s)}"

    def to_json(self) -> dict[str, Any]:
        """Return it as plain JSON values."""
        return json_fields(self) | {"runs": [json_fields(run) for run in self.runs]}


def history_of(present: Iterable[BriefRun], kept: Iterable[BriefRun]) -> ScheduleHistory:
    """Sum up the runs that are still stored together with those that were kept."""
    stored = {run.id: run for run in present}
    latest = _latest_first([*kept, *stored.values()])
    successes = [run for run in latest if run.state == "succeeded"]
    lengths_s = [
        max(run.finished_us - run.started_us, 0) / SECOND_US
        for run in successes[:MOST_TIMED]
        if run.started_us and run.finished_us
    ]
    return ScheduleHistory(
        last_succeeded_at=optional_datetime(max((run.finished_us or 0 for run in successes), default=None)),
        typical_s=median(lengths_s) if lengths_s else None,
        longest_s=max(lengths_s, default=None),
        runs=[
            PastRun(
                *(run.id, run.state, to_datetime(run.due_us)),
                started_at=optional_datetime(run.started_us),
                finished_at=optional_datetime(run.finished_us),
                is_pruned=run.id not in stored,
            )
            for run in latest[:MOST_LISTED]
        ],
    )


def read_kept(text: str | None) -> list[BriefRun]:
    """Read the stored form of the runs that were kept."""
    return [BriefRun._make(fields) for fields in json.loads(text or "[]")]


def kept_with(text: str | None, pruned: Iterable[BriefRun]) -> str:
    """Return the stored form of what is kept once these runs are pruned too."""
    latest = _latest_first([*read_kept(text), *pruned])
    successes = [run for run in latest if run.state == "succeeded"]
    return json.dumps(_latest_first([*latest[:MOST_KEPT], *successes[:MOST_KEPT]]), separators=(",", ":"))


def _latest_first(runs: Iterable[BriefRun]) -> list[BriefRun]:
    """Sort runs by their due times. Of several with one id, the last counts."""
    return sorted({run.id: run for run in runs}.values(), key=lambda run: (run.due_us, run.id), reverse=True)
