"""Writes how a worker's runs have ended to one database, with the workflow steps that follow."""

from collections import deque
from collections.abc import Callable, Sequence

from celery_wheel.base.process.service import Service
from celery_wheel.base.process.threads import ThreadPool
from celery_wheel.compat.worker.consumer import is_idle
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.holds.checking import HoldReader
from celery_wheel.runs.announcing import announce, is_news
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.sql import endings
from celery_wheel.worker.tracking.step_publisher import StepPublisher
from celery_wheel.workflows.sql import lifecycle
from celery_wheel.workflows.sql.advancing import Outbox

# A crowd of endings means a backlog, where few transactions matter more than prompt ones. So after a write, the
# next waits this long for each further ending that was in it.
_REST_PER_ENDING_S = 0.002
_LONGEST_REST_S = 0.05
_LOCKED_REST_S = 0.02
_MOST_AT_ONCE = 500


class EndingWriter(Service):
    """While SQL is down it keeps what it has to write, so every write must be one that can be repeated."""

    def __init__(
        self, database: Database, context: Context, on_recorded: Callable[[Sequence[Ending]], object]
    ) -> None:
        super().__init__("reporting of runs")
        self.step_publisher = StepPublisher(context, database)
        # Receivers are the app's code, and may be slow.
        self.announcer = ThreadPool[endings.Ended](
            "sending of signals", lambda one: announce([one]), _task_of
        )
        self._database, self._on_recorded = database, on_recorded
        self._holds = HoldReader(context.app, database)
        self._waiting: deque[Ending] = deque()
        self._is_resting = False

    @property
    def is_done(self) -> bool:
        return not self._waiting and self.step_publisher.is_done and self.announcer.is_idle

    def add(self, ending: Ending) -> None:
        self._waiting.append(ending)
        if not self._is_resting:
            self.wake()

    def announce(self, ended: Sequence[endings.Ended]) -> None:
        """Have the signals of these runs sent on another thread."""
        self.announcer.add(ended)

    def hurry_if_idle(self) -> None:
        """Cut a rest short if the worker has nothing to do, since it may be waiting for these very next steps."""
        if self._is_resting and self._waiting and not self.failure and is_idle():
            self.wake()

    def step(self) -> float | None:
        self._is_resting = False
        # By index, since another thread may append meanwhile.
        if not (batch := [self._waiting[index] for index in range(min(len(self._waiting), _MOST_AT_ONCE))]):
            return None
        self._is_resting = True
        ended, locked = self._write(batch)
        self._waiting += (one for one in batch if one.id in locked)
        for _ in batch:
            self._waiting.popleft()
        self._on_recorded([one for one in batch if one.id not in locked])
        self.announce([one for one in ended if is_news(one)])
        if len(batch) - len(locked) == _MOST_AT_ONCE or (is_idle() and not locked):
            return 0
        return _LOCKED_REST_S if locked else min((len(batch) - 1) * _REST_PER_ENDING_S, _LONGEST_REST_S)

    def _write(self, batch: list[Ending]) -> tuple[list[endings.Ended], set[str]]:
        """Write endings. Also returns the ids of those left for later, since a user's transaction may hold them."""
        database, outbox = self._database, Outbox(self.step_publisher.has_task, is_held=self._holds.is_held)
        # A step has a result, and something always follows from its end.
        rest = batch
        if any(one.result is None for one in batch):
            rest = database.call(endings.end_plain_successes, batch)
        ended, locked = lifecycle.end_what_is_free(database, rest, outbox)
        self.step_publisher.send(outbox.runs)
        return ended, locked


def _task_of(ended: endings.Ended) -> str:
    return ended.after.task
