"""Decides, from its run, whether a place is still of any use."""

from collections.abc import Collection

from celery_wheel.base.instants import SECOND_US
from celery_wheel.limits.rules.ledger import Place
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import HELD_BY_LIMIT, UNFINISHED

# A run that something else keeps back for longer than this must not keep a share meanwhile.
_SOON_US = 10 * SECOND_US


def waits_for_limit(run: RunRecord) -> bool:
    """Whether a run's message has left the broker, and only its limits will have it sent again."""
    return run.state == "waiting" and run.held_by == HELD_BY_LIMIT and run.next_check_us is None


def is_abandoned(place: Place, run: RunRecord | None, live_workers: Collection[str], now_us: int) -> bool:
    """Whether nobody will come to start this place's task, or to say that it has ended.

    A silent worker keeps its shares until a node has declared it dead, and so has taken its runs from it.
    """
    is_current = run is not None and run.attempt == place.attempt and run.state in UNFINISHED
    if place.state == "running":
        is_running = is_current and run is not None and (run.state, run.worker) == ("running", place.worker)
        return not is_running and place.worker not in live_workers
    return not is_current or run is None or (run.next_check_us or 0) > now_us + _SOON_US
