"""Pushes to viewers. Each viewer's own digest is a schedule made at run time."""

from celery_wheel import cron
from video.app import app, wheel
from video.journal import note


@app.task
def push(campaign: str, viewer: int | None = None) -> None:
    note(f"Pushed '{campaign}' to {'everyone' if viewer is None else f'viewer {viewer}'}")


def subscribe(viewer: int, zone: str) -> None:
    """Jitter keeps a million digests from leaving in the same second."""
    wheel.schedules.put(
        f"digest:{viewer}", push, cron("0 9 * * sat", tz=zone), args=["weekend", viewer], jitter="10m"
    )


def unsubscribe(viewer: int) -> None:
    wheel.schedules.delete(f"digest:{viewer}")
