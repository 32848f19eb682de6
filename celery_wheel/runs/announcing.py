"""Sends the signals of runs that have ended badly, and the check-ins of scheduled workflows."""

from collections.abc import Iterable

from celery_wheel import signals
from celery_wheel.runs.check_ins import check_in
from celery_wheel.runs.rules.record import RunKind
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql.endings import Ended


def is_news(one: Ended) -> bool:
    """Whether `announce` may have anything to say of this end. It has nothing of most successes."""
    return one.after.state != "succeeded" or (
        one.after.trace is not None and one.after.kind is RunKind.WORKFLOW
    )


def announce(ended: Iterable[Ended]) -> None:
    """Send `run_failed`, `run_lost` or `run_missed` for each. Call it once the transaction has committed."""
    for one in ended:
        check_in(one.after)
        if one.after.state not in ("failed", "lost", "missed"):
            continue
        run = Run.from_row(one.after)
        if run.state == "missed":
            signals.run_missed.send(
                sender=run.task, schedule=run.schedule or run.id, due_at=run.due_at, count=1
            )
        else:
            (signals.run_failed if run.state == "failed" else signals.run_lost).send(sender=run.task, run=run)
