"""SQLite, through Python's own library. It has no server to wait for."""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from celery_wheel.db.drivers.base import Driver, OnSilence, Session
from celery_wheel.store.transactions import ANSWER_TIMEOUT_S


class SQLite(Driver):
    """The driver for SQLite."""

    connect_arguments: ClassVar = {"timeout": ANSWER_TIMEOUT_S}

    def connect(self, arguments: Sequence[Any], keywords: Mapping[str, Any], on_silence: OnSilence) -> Any:
        return sqlite3.connect(*arguments, **keywords)

    def set_up(self, raw: Any, session: Session) -> None:
        """Do nothing, since a file has no session to set up."""


DRIVER = SQLite()
