"""Publishes steps that this process has committed as sending, so that they need not wait for a node."""

import logging
from collections.abc import Sequence

from celery_wheel.broker.publisher import Publisher
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sending.messages import PackedRun, pack
from celery_wheel.runs.sending.publishing import publish
from celery_wheel.workflows.steps import StepBuilder

logger = logging.getLogger(__name__)

# Each message may hold megabytes of results.
MOST_AT_ONCE = 50


def publish_steps(
    builder: StepBuilder, publisher: Publisher, steps: Sequence[RunRecord], origin: str | None
) -> list[PackedRun]:
    """Try each step once, and return those that the broker took. A node sends the rest, or says why it cannot."""
    packed = []
    for step in steps:
        try:
            packed.append(pack(publisher, step, [builder.build(step)], origin))
        except Exception:
            logger.debug("Building %s failed.", step.id, exc_info=True)
    return publish(publisher, packed).sent
