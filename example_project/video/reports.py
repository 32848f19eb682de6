"""Slow work, which must neither pile up nor leave holes."""

import time

from celery_wheel import cron, every
from video.app import wheel
from video.journal import note


@wheel.periodic(every(seconds=4), overlap="skip")
def viewing_figures() -> None:
    note("Began to count viewers, which takes five seconds")
    time.sleep(5)


@wheel.periodic(cron("30 2 * * *"), missed="all", retries=3, backoff="5m", timeout="1h")
def royalties() -> None:
    """Each day is owed its report, even after an outage."""
    note("Worked out a day's royalties")
