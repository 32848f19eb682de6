"""Publishes what this worker has committed: the next steps of workflows, and tasks that a limit has let through."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.process.service import Service
from celery_wheel.broker.links.link import EncodedMessages
from celery_wheel.broker.publisher import Publisher
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sending.messages import PackedRun, pack_stored
from celery_wheel.runs.sending.publishing import publish
from celery_wheel.runs.sending.recording import record_sent
from celery_wheel.workflows.sending import MOST_AT_ONCE, publish_steps
from celery_wheel.workflows.steps import StepBuilder

# By then an idle worker has claimed the step, and has not had to wait for the row.
_RECORD_AFTER_S = 0.2
_NO_MESSAGES = EncodedMessages((), ())


class StepPublisher(Service):
    """Tries each step once. What it drops is still in sending, so a node sends it or says why it cannot."""

    def __init__(self, context: Context, database: Database) -> None:
        super().__init__("sending of workflow steps")
        self._context, self._database = context, database
        self._waiting: deque[RunRecord] = deque()
        self._unrecorded: list[PackedRun] = []
        self._record_at_s, self._sent_us = 0.0, 0

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self._unrecorded or self.busy_s)

    def has_task(self, task: str) -> bool:
        """Whether this worker can build a step. Without the task it could not tell which arguments to give it."""
        return task in self._context.app.tasks

    def send(self, steps: Sequence[RunRecord]) -> None:
        if steps:
            self._waiting.extend(steps)
            self.wake()

    def step(self) -> float | None:
        if not self._unrecorded:
            self._record_at_s = time.monotonic() + _RECORD_AFTER_S
        for _ in range(0, len(self._waiting), MOST_AT_ONCE):
            self._publish([self._waiting.popleft() for _ in range(min(len(self._waiting), MOST_AT_ONCE))])
        if (wait_s := self._record_at_s - time.monotonic()) > 0:
            return wait_s if self._unrecorded else None
        if sent := self._unrecorded:
            self._database.call(record_sent, sent, self._sent_us)
            self._unrecorded = []
        return None

    @cached_property
    def _tools(self) -> tuple[StepBuilder, Publisher]:
        self._context.app.set_current()
        return StepBuilder(self._context), Publisher(self._context.app)

    def _publish(self, runs: list[RunRecord]) -> None:
        (builder, publisher), limited = self._tools, []
        for run in runs:
            with suppress(InvalidError):
                if run.message is not None:
                    packed = pack_stored(publisher, run, self._context.origin, self._database.clock.now_us())
                    limited.append(packed._replace(encoded=packed.encoded._replace(has_queued=True)))
        sent = publish(publisher, limited).sent
        steps = [run for run in runs if run.message is None]
        sent += publish_steps(builder, publisher, steps, self._context.origin)
        self._unrecorded += (one._replace(encoded=_NO_MESSAGES) for one in sent)
        self._sent_us = self._database.clock.now_us()
