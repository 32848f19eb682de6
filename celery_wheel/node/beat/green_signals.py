"""Lets beat stop cleanly in an app that has gevent or eventlet patch the standard library."""

import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType


class DeferredSignals:
    """Moves the handlers of SIGTERM and SIGINT into beat's own loop.

    Beat closes its scheduler inside the handler, and closing waits for a handover. With green threads a handler
    runs in the event loop, which may not wait, or in any other green thread, which its `SystemExit` alone would end.
    """

    def __init__(self) -> None:
        self._pending: Callable[[], object] | None = None

    def install(self) -> None:
        """Take over the present handlers. With real threads they are left as they are."""
        is_green = not isinstance(time.sleep, BuiltinFunctionType)
        if is_green and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if callable(handler := signal.getsignal(number)):
                    signal.signal(number, partial(self._defer, handler))

    def handle(self) -> None:
        """Call the handler of a signal that has arrived."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending()

    def _defer(self, handler: Callable[..., object], number: int, _frame: object) -> None:
        self._pending = partial(handler, number, None)
