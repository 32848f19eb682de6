"""Keeps SQLite connections out of forked processes.

SQLite counts a file's locks in the process's memory. A child that inherits the count waits for ever on a lock that
nobody there will release, or takes none because it seems to have one. Opening new connections does not help.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from sqlalchemy import Engine

from celery_wheel.store.transactions import ANSWER_TIMEOUT_S


class _ForkLock:
    """Makes a fork wait until no other thread is using a connection, and then closes them all."""

    def __init__(self) -> None:
        self._engines: WeakSet[Engine] = WeakSet()
        self._reset()
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._reset
        )

    @contextmanager
    def held(self, engine: Engine) -> Iterator[None]:
        if engine.dialect.name != "sqlite":
            yield
            return
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._forks or me in self._inside)
            self._inside.append(me)
            self._engines.add(engine)
        try:
            yield
        finally:
            with self._changed:
                if me in self._inside:
                    self._inside.remove(me)
                self._changed.notify_all()

    def _before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: set(self._inside) <= {threading.get_ident()}, ANSWER_TIMEOUT_S)
            for engine in self._engines:
                engine.dispose()

    def _after_fork(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forks = 0


between_forks = _ForkLock().held
