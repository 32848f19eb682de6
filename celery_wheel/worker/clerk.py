"""Writes a worker's claims and endings to one database, in batches and off the thread that consumes."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from sqlalchemy import Connection

from celery_wheel.client.alerts import announce
from celery_wheel.core.endings import Ending
from celery_wheel.core.tickets import Ticket
from celery_wheel.process.service import Service
from celery_wheel.store import claims, endings
from celery_wheel.store.advancing import Outbox
from celery_wheel.store.claims import Claim
from celery_wheel.store.database import Database
from celery_wheel.worker.courier import Courier

T = TypeVar("T")

# An ending is written at once, unless others were written this recently.
_BATCH_S = 0.01
_STALLED_AFTER_S = 1.0
_MOST_AT_ONCE = 500


class _Batcher(Service, Generic[T]):
    """While SQL is down it keeps what it has to write, so each write must be one that can be repeated."""

    def __init__(self, name: str, write: Callable[[list[T]], None], rest_s: float) -> None:
        super().__init__(name)
        self.waiting: deque[T] = deque()
        # It will come round by itself, and takes what has gathered by then.
        self.is_resting = False
        self._write, self._rest_s = write, rest_s

    def step(self) -> float | None:
        self.is_resting = False
        if not self.waiting:
            return None
        self.is_resting = True
        batch = [self.waiting[index] for index in range(min(len(self.waiting), _MOST_AT_ONCE))]
        self._write(batch)
        for _ in batch:
            self.waiting.popleft()
        # A crowd of endings means a backlog, where fewer transactions matter more than prompt ones.
        rest_s = self._rest_s * min(max(len(batch) / 3, 1), 5)
        return rest_s if rest_s or self.waiting else None


class Clerk:
    """Claims have a thread of their own, since a slot stands empty while one is written."""

    def __init__(
        self,
        database: Database,
        worker_id: str,
        courier: Courier,
        on_verdicts: Callable[[Sequence[Claim], dict[Ticket, str]], object],
        on_recorded: Callable[[Sequence[Ending]], object],
    ) -> None:
        self._database, self._worker_id, self._courier = database, worker_id, courier
        self._on_verdicts, self._on_recorded = on_verdicts, on_recorded
        self._claims = _Batcher("claiming of runs", self._write_claims, 0)
        self._endings = _Batcher("reporting of runs", self._write_endings, _BATCH_S)
        self.services: list[Service] = [self._claims, self._endings, courier]

    @property
    def is_stalled(self) -> bool:
        return self._claims.failure is not None or self._claims.busy_s > _STALLED_AFTER_S

    @property
    def is_done(self) -> bool:
        return not self._claims.waiting and not self._endings.waiting and self._courier.is_done

    def claim(self, claim: Claim) -> None:
        """Call `wake` after the last of a batch."""
        self._claims.waiting.append(claim)

    def wake(self) -> None:
        self._claims.wake()

    def end(self, ending: Ending) -> None:
        self._endings.waiting.append(ending)
        if not self._endings.is_resting:
            self._endings.wake()

    def _write_claims(self, asked: list[Claim]) -> None:
        database, worker_id, refusals = self._database, self._worker_id, {}
        if rest := database.execute(
            lambda connection: claims.take_free(connection, database, asked, worker_id)
        ):
            refusals = database.transact(
                lambda connection: claims.settle(connection, database, rest, worker_id)
            )
        self._on_verdicts(asked, refusals)

    def _write_endings(self, reported: list[Ending]) -> None:
        database, ended, outbox = self._database, [], Outbox(self._courier.has_task)

        def end_the_rest(connection: Connection) -> list[endings.Ended]:
            outbox.runs.clear()
            return endings.end(connection, database, rest, database.clock.now_us(), outbox)

        if rest := database.execute(
            lambda connection: endings.end_plain_successes(connection, database, reported)
        ):
            ended = database.transact(end_the_rest)
        self._courier.send(outbox.runs)
        self._on_recorded(reported)
        announce(ended)
