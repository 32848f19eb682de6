"""The threads and the monotonic time that services run on."""

import threading
import time
from collections.abc import Callable


class Runtime:
    """Real threads and real time. The simulation gives a node a virtual runtime in its place."""

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def event(self) -> threading.Event:
        return threading.Event()

    def start_thread(self, target: Callable[[], object], name: str) -> threading.Thread:
        """Start a thread that does not keep the process from exiting."""
        thread = threading.Thread(target=target, name=f"wheel-{name}", daemon=True)
        thread.start()
        return thread


REAL_RUNTIME = Runtime()
