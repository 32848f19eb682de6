"""One duty on one thread."""

import logging
import threading
import time

from celery_wheel.base.errors import ConfigError, WheelError

logger = logging.getLogger(__name__)

RETRY_S = 0.25
_REPEAT_LOG_S = 30.0


class Service:
    """Calls `step` until stopped. A step that raises is logged and tried again.

    All the work is in `step`, so a test's timeline can drive a service without its thread.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name or type(self).__name__.lower()
        self.failure: Exception | None = None
        # Set by an owner that ends the process on a `ConfigError`, and reports it itself.
        self.is_supervised = False
        self._failed_s = 0.0
        self._step_began_s: float | None = None
        self._logged_s = 0.0
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=f"wheel-{self.name}", daemon=True)

    def step(self) -> float | None:
        """Do what is due. Return the seconds until the next step, or None to wait for `wake`."""
        raise NotImplementedError

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, timeout_s: float = 5.0) -> None:
        """Let the step under way end, waiting no longer than the timeout."""
        self._stopping = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    @property
    def error(self) -> str | None:
        """Why the last step failed."""
        failure = self.failure
        return None if failure is None else str(failure)

    @property
    def failing_s(self) -> float:
        """How long it is since the first of an unbroken run of failures."""
        return 0.0 if self.failure is None else time.monotonic() - self._failed_s

    @property
    def busy_s(self) -> float:
        """How long the step under way has taken so far."""
        began_s = self._step_began_s
        return 0.0 if began_s is None else time.monotonic() - began_s

    def _attempt(self) -> float | None:
        """One step, with its failure kept in `failure`."""
        self._step_began_s = time.monotonic()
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
                return
            self._woken.wait(self._attempt())

    def _report(self, error: Exception) -> None:
        if self.failure is None:
            self._failed_s = time.monotonic()
        is_news = self.failure is None or time.monotonic() - self._logged_s > _REPEAT_LOG_S
        if is_news and not (self.is_supervised and isinstance(error, ConfigError)):
            self._logged_s = time.monotonic()
            unforeseen = not isinstance(error, WheelError)
            logger.error("The %s failed and will try again: %s", self.name, error, exc_info=unforeseen)
        self.failure = error
