"""What a run remembers of its attempts.

A run's row describes its present attempt. What the row has no place for, or is about to forget, goes into a log in
one more column. So the log is pruned, moved and erased with its run, and one that succeeds at once has none.
"""

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from celery_wheel.base.secrets import hide_in_text
from celery_wheel.base.text import storable
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import FINISHED, RunState

MOST_LOGGED = 20
LONGEST_TRACEBACK = 8000

# "retried" means that the task asked for a retry itself.
AttemptState = RunState | Literal["retried"]


class AttemptRecord(NamedTuple):
    """An entry of the log. A message that the broker delivers to a second worker makes a second with its number."""

    number: int
    worker: str | None
    state: AttemptState
    started_us: int | None = None
    finished_us: int | None = None
    error: str | None = None
    traceback: str | None = None
    trace_id: str | None = None


def overwritten(before: RunRecord, after: RunRecord) -> AttemptRecord | None:
    """Return the attempt that a change to a run's row would make it forget, if there is one."""
    is_next = after.attempt != before.attempt
    if not is_next and (before.worker is None or after.worker in (None, before.worker)):
        return None
    if (attempt := _present(before)) and attempt.state == "running":
        # Its task's retry has overtaken its report, or another worker has taken its place.
        return attempt._replace(state="retried" if is_next else "lost")
    return attempt


def reported(before: RunRecord, after: RunRecord | None, ending: Ending) -> AttemptRecord | None:
    """Return what an ending tells that the run's row will not. `after` is None if the ending does not count."""
    if ending.outcome == "returned" or (ending.by_death and after is None):
        return None
    number = before.attempt if ending.attempt is None else ending.attempt
    if number == (after or before).attempt and not ending.traceback:
        return None
    worker, state = (
        ending.worker or before.worker,
        "lost" if ending.outcome == "abandoned" else ending.outcome,
    )
    traceback = ending.traceback and fit_traceback(ending.traceback)
    attempt = AttemptRecord(number, worker, state, None, ending.at_us, ending.error, traceback)
    if (number, worker) == (before.attempt, before.worker):
        return attempt._replace(started_us=before.started_us, trace_id=before.trace_id)
    return attempt if ending.worker else None


def logged(log: Sequence[AttemptRecord], news: Iterable[AttemptRecord]) -> list[AttemptRecord]:
    """Return a log with more in it, of which the first attempt and the latest ones are kept."""
    every = _merged(log, news)
    return every[:1] + every[1:][1 - MOST_LOGGED :]


def attempts_of(run: RunRecord, log: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """Return the attempts of a run that have begun or ended, oldest first."""
    present = _present(run)
    # A late success ends the run while its row stands at a later attempt, which did not do the work.
    earlier = (one for one in log if (run.replayed_attempt or 0) <= one.number < run.attempt)
    if present is None or ("succeeded", run.finished_us) in ((one.state, one.finished_us) for one in earlier):
        return list(log)
    return _merged(log, [present])


def fit_traceback(text: str) -> str:
    """Hide a traceback's secrets, and shorten a long one in the middle, since its two ends tell the most."""
    text, head = hide_in_text(text), LONGEST_TRACEBACK // 4
    if len(text) > LONGEST_TRACEBACK:
        text = f"{text[:head]}\n…\n{text[head + 3 - LONGEST_TRACEBACK :]}"
    return storable(text)


def write_log(log: Sequence[AttemptRecord]) -> bytes:
    """Return the stored form. It is compressed, since the tracebacks of one run mostly repeat."""
    return zlib.compress(json.dumps([one._asdict() for one in log]).encode())


def read_log(stored: bytes | None) -> list[AttemptRecord]:
    """Read what `write_log` wrote. A damaged log counts as empty, so that it cannot keep its run from ending."""
    try:
        entries = json.loads(zlib.decompress(stored)) if stored else []
        return [AttemptRecord._make(map(one.get, AttemptRecord._fields)) for one in entries]
    except (zlib.error, ValueError):
        return []


def _present(run: RunRecord) -> AttemptRecord | None:
    if run.state != "running" and run.state not in FINISHED:
        return None
    # While it runs, the row still has the error of the attempt before.
    error = None if run.state == "running" else run.error
    return AttemptRecord(
        run.attempt, run.worker, run.state, run.started_us, run.finished_us, error, trace_id=run.trace_id
    )


def _merged(log: Sequence[AttemptRecord], news: Iterable[AttemptRecord]) -> list[AttemptRecord]:
    """Add entries to a log. One about an attempt that it has already fills that in, unless it has begun anew."""
    known = {(one.number, one.worker): one for one in log}
    for new in news:
        old = known.get((new.number, new.worker))
        if old and new.started_us in (None, old.started_us):
            filled = AttemptRecord._make(
                was if now is None else now for was, now in zip(old, new, strict=True)
            )
            new = filled._replace(error=new.error) if new.state == "succeeded" else filled
        known[new.number, new.worker] = new
    return sorted(known.values(), key=lambda one: one.number)
