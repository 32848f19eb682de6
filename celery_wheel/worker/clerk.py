"""Writes a worker's claims and endings to one database, in batches and off the thread that consumes."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice

from sqlalchemy import Connection

from celery_wheel.client.alerts import announce
from celery_wheel.core.endings import Ending
from celery_wheel.core.tickets import Ticket
from celery_wheel.process.service import Service
from celery_wheel.store import claims, endings
from celery_wheel.store.claims import Claim
from celery_wheel.store.database import Database

logger = logging.getLogger(__name__)

# An ending is written at once, unless others were written this recently.
_BATCH_S = 0.01
_STALLED_AFTER_S = 1.0
_MOST_AT_ONCE = 500


class Clerk(Service):
    """While SQL is down it keeps what it has to write, and each write can be repeated."""

    def __init__(
        self,
        database: Database,
        worker_id: str,
        on_verdicts: Callable[[Sequence[Claim], dict[Ticket, str]], object],
        on_recorded: Callable[[Sequence[Ending]], object],
    ) -> None:
        super().__init__()
        self._database, self._worker_id = database, worker_id
        self._on_verdicts, self._on_recorded = on_verdicts, on_recorded
        self._claims: deque[Claim] = deque()
        self._endings: deque[Ending] = deque()
        self._next_batch_s = 0.0

    @property
    def is_stalled(self) -> bool:
        return self.failure is not None or self.busy_s > _STALLED_AFTER_S

    @property
    def is_done(self) -> bool:
        return not self._claims and not self._endings

    def claim(self, claim: Claim) -> None:
        """Call `wake` after the last of a batch."""
        self._claims.append(claim)

    def end(self, ending: Ending) -> None:
        self._endings.append(ending)
        if len(self._endings) == 1:
            self.wake()

    def step(self) -> float | None:
        if self._claims:
            self._write_claims(list(islice(self._claims.copy(), _MOST_AT_ONCE)))
        if self._endings and time.monotonic() >= self._next_batch_s:
            self._next_batch_s = time.monotonic() + _BATCH_S
            self._write_endings(list(islice(self._endings.copy(), _MOST_AT_ONCE)))
        if self._claims:
            return 0
        return max(self._next_batch_s - time.monotonic(), 0) if self._endings else None

    def _write_claims(self, asked: list[Claim]) -> None:
        database, worker_id, refusals = self._database, self._worker_id, {}
        if rest := database.execute(
            lambda connection: claims.take_free(connection, database, asked, worker_id)
        ):
            refusals = database.transact(
                lambda connection: claims.settle(connection, database, rest, worker_id)
            )
        for _ in asked:
            self._claims.popleft()
        self._on_verdicts(asked, refusals)

    def _write_endings(self, reported: list[Ending]) -> None:
        database, ended = self._database, []

        def end_the_rest(connection: Connection) -> list[endings.Ended]:
            return endings.end(connection, database, rest, database.clock.now_us())

        if rest := database.execute(
            lambda connection: endings.end_plain_successes(connection, database, reported)
        ):
            ended = database.transact(end_the_rest)
        for _ in reported:
            self._endings.popleft()
        self._on_recorded(reported)
        announce(ended)
