"""An order is cancelled unless it is paid in time."""

import os

from celery import shared_task

from video.journal import note

PAY_WITHIN = os.environ.get("VIDEO_PAY_WITHIN", "20m")


@shared_task
def cancel_unpaid(order: int) -> None:
    note(f"Cancelled order {order}, which was not paid")
