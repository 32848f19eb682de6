"""An order is cancelled unless it is paid in time."""

import os

from celery import shared_task

from video.journal import note

PAY_WITHIN = os.environ.get("VIDEO_PAY_WITHIN", "20m")


def settle(order: int, state: str) -> bool:
    """Give an unpaid order its final state. Each site puts its own function here, which uses its own table."""
    return True


@shared_task
def cancel_unpaid(order: int) -> None:
    if settle(order, "cancelled"):
        note(f"Cancelled order {order}, which was not paid")
