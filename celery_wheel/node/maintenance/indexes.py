"""Has a node build the indexes that a migration has left for later."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from celery_wheel.base.process.service import Service
from celery_wheel.db.database import Database
from celery_wheel.db.watchdog import in_background
from celery_wheel.store.migrations.indexes import build_missing

logger = logging.getLogger(__name__)

_LOOK_AGAIN_S = 1.0
# A build that has failed may have read much of a large table.
_TRY_AGAIN_S = 60.0


class IndexBuilder(Service):
    """Rests for good once all are there. A build has its own thread, since a step that long would count as stuck."""

    def __init__(self, database: Database, is_caretaker: Callable[[], bool]) -> None:
        super().__init__("building of indexes")
        self._database, self._is_caretaker = database, is_caretaker
        self._build: Future[bool] | None = None
        self._next_try_s = 0.0

    def step(self) -> float | None:
        now_s = self.runtime.monotonic()
        if self._build is None and now_s >= self._next_try_s and self._is_caretaker():
            self._build = in_background(partial(self._database.execute, build_missing))
        if self._build is None or not self._build.done():
            return _LOOK_AGAIN_S
        build, self._build, self._next_try_s = self._build, None, now_s + _TRY_AGAIN_S
        if error := build.exception():
            logger.warning("An index could not be built, so some searches are slow for now. %s", error)
        return _TRY_AGAIN_S if error or not build.result() else None
