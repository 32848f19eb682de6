"""The base class of everything that repeats one duty on a thread of its own."""

import logging
import re
import threading

from celery_wheel.base.errors import ConfigError, WheelError
from celery_wheel.base.process.runtime import REAL_RUNTIME, Runtime

logger = logging.getLogger(__name__)

# The wait after a failed step. It does not grow, since work is late for as long as a recovery goes unnoticed.
RETRY_S = 0.25
_REPEAT_LOG_S = 30.0


class Service:
    """A service calls `step` until it is stopped. A step that raises is logged and tried again.

    All the work is in `step`, so a test's timeline can drive a service without its thread.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(self).__name__).lower()
        self.runtime = REAL_RUNTIME
        self.failure: Exception | None = None
        # Set by an owner that ends the process on a `ConfigError`, and reports it itself.
        self.is_supervised = False
        self._failed_s = 0.0
        self._step_began_s: float | None = None
        self._logged_s = 0.0
        self._woken = threading.Event()
        self._stopping = False
        self._thread: threading.Thread | None = None

    def step(self) -> float | None:
        """Do what is due. Return the seconds until the next step, or None to wait for `wake`."""
        raise NotImplementedError

    def finish(self) -> None:
        """Do what is left once the service is stopped, on its own thread."""

    def start(self, runtime: Runtime = REAL_RUNTIME) -> None:
        self.runtime, self._woken = runtime, runtime.event()
        self._thread = runtime.start_thread(self._run, self.name)

    def wake(self) -> None:
        """Have the next step begin at once. Any thread may call this."""
        self._woken.set()

    def stop(self, timeout_s: float = 5.0) -> None:
        """Let the step under way end, waiting no longer than the timeout."""
        self._stopping = True
        self.wake()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout_s)

    @property
    def error(self) -> str | None:
        """The reason why the last step failed."""
        failure = self.failure
        return None if failure is None else str(failure)

    @property
    def failing_s(self) -> float:
        """The seconds since the first of an unbroken run of failures."""
        return 0.0 if self.failure is None else self.runtime.monotonic() - self._failed_s

    @property
    def busy_s(self) -> float:
        """The seconds that the step under way has taken so far."""
        began_s = self._step_began_s
        return 0.0 if began_s is None else self.runtime.monotonic() - began_s

    def _attempt(self) -> float | None:
        """Take one step, and keep its failure in `failure`."""
        self._step_began_s = self.runtime.monotonic()
        try:
            wait_s = self.step()
        except Exception as error:
            self._report(error)
            return RETRY_S
        finally:
            self._step_began_s = None
        if self.failure is not None:
            logger.info("The %s has recovered.", self.name)
            self.failure = None
        return wait_s

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._stopping:
                break
            self._woken.wait(self._attempt())
        try:
            self.finish()
        except WheelError as error:
            logger.warning("The %s could not finish: %s", self.name, error)

    def _report(self, error: Exception) -> None:
        if self.failure is None:
            self._failed_s = self.runtime.monotonic()
        is_news = self.failure is None or self.runtime.monotonic() - self._logged_s > _REPEAT_LOG_S
        if is_news and not (self.is_supervised and isinstance(error, ConfigError)):
            self._logged_s = self.runtime.monotonic()
            unforeseen = not isinstance(error, WheelError)
            logger.error("The %s failed and will try again: %s", self.name, error, exc_info=unforeseen)
        self.failure = error
