"""Publishes the next steps of workflows, which this worker committed as it ended the ones before."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from celery_wheel.base.process.service import Service
from celery_wheel.base.text import fit_name
from celery_wheel.broker.message import Message
from celery_wheel.broker.publisher import Publisher
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import firing
from celery_wheel.workflows.steps import StepBuilder

logger = logging.getLogger(__name__)

# By then an idle worker has claimed the step, and has not had to wait for the row.
_RECORD_AFTER_S = 0.2
# Each message may hold megabytes of results.
_MOST_AT_ONCE = 50


class StepPublisher(Service):
    """It tries each step once. What it drops is still in sending, so a node sends it or says why it cannot."""

    def __init__(self, context: Context, database: Database) -> None:
        super().__init__("sending of workflow steps")
        self._context, self._database = context, database
        self._waiting: deque[RunRecord] = deque()
        # The ids of those that were published, by queue and time. A node judges by the times what has vanished.
        self._unrecorded: dict[tuple[str | None, int], list[str]] = defaultdict(list)
        self._record_at_s = 0.0

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self._unrecorded or self.busy_s)

    def has_task(self, task: str) -> bool:
        """Without the task it could not tell which arguments to give it."""
        return task in self._context.app.tasks

    def send(self, steps: Sequence[RunRecord]) -> None:
        if steps:
            self._waiting.extend(steps)
            self.wake()

    def step(self) -> float | None:
        if not self._unrecorded:
            self._record_at_s = time.monotonic() + _RECORD_AFTER_S
        for _ in range(0, len(self._waiting), _MOST_AT_ONCE):
            self._publish([self._waiting.popleft() for _ in range(min(len(self._waiting), _MOST_AT_ONCE))])
        if (wait_s := self._record_at_s - time.monotonic()) > 0:
            return wait_s if self._unrecorded else None
        for (queue, sent_us), ids in list(self._unrecorded.items()):
            sent: dict[str, Any] = {"state": "sent", "sent_us": sent_us, "queue": queue}
            self._database.execute(partial(firing.record, ids=sorted(ids), attempt=0, **sent))
            del self._unrecorded[queue, sent_us]
        return None

    @cached_property
    def _tools(self) -> tuple[StepBuilder, Publisher]:
        self._context.app.set_current()
        return StepBuilder(self._context), Publisher(self._context.app)

    def _publish(self, steps: list[RunRecord]) -> None:
        (builder, publisher), built = self._tools, list[tuple[str, Message]]()
        for step in steps:
            try:
                built.append((step.id, builder.build(step)))
            except Exception:
                logger.debug("Building %s failed.", step.id, exc_info=True)
        refusals = publisher.send([publisher.prepare([message]) for _, message in built])
        sent_us = self._database.clock.now_us()
        for index, (id, message) in enumerate(built):
            if index not in refusals:
                self._unrecorded[fit_name(message.queue), sent_us].append(id)
