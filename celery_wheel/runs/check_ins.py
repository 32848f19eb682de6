"""Tells Sentry Crons of occurrences that start a workflow. They have no task, so its integration never sees them."""

from celery_wheel.base.ids import run_id
from celery_wheel.base.instants import SECOND_US
from celery_wheel.broker.tracing import Trace, inside
from celery_wheel.compat import sentry
from celery_wheel.runs.rules.record import RunKind, RunRecord


def check_in(run: RunRecord) -> None:
    """Report that a monitored occurrence is running, or how it has ended. Its retries share one check-in."""
    if run.trace is None or run.kind is not RunKind.WORKFLOW or sentry.integration() is None:
        return
    if (monitor := Trace.from_text(run.trace).monitor) is None:
        return
    from sentry_sdk.crons import capture_checkin

    id = run_id(run.due_us, run.partition, f"{run.id}:{run.replayed_attempt}").replace("-", "")
    status = {"running": "in_progress", "succeeded": "ok"}.get(run.state, "error")
    took_s = (
        max(run.finished_us - run.started_us, 0) / SECOND_US if run.finished_us and run.started_us else None
    )
    with inside(run.trace):
        capture_checkin(run.schedule, id, status, took_s, monitor)  # type: ignore[arg-type]
