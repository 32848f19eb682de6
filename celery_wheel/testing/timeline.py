"""`Timeline`: an app under a clock that the test moves."""

from collections import deque
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from celery_wheel.base.durations import Duration, duration_us
from celery_wheel.base.errors import ConfigError, InvalidError
from celery_wheel.base.instants import read_local_instant, to_datetime, to_us
from celery_wheel.broker.message import Message
from celery_wheel.context import Context
from celery_wheel.node.beat.chosen import scheduler_class_of
from celery_wheel.testing.driver import Driver
from celery_wheel.testing.sandbox import StoppedClock, sandbox, spare_the_disk
from celery_wheel.testing.sent import SentTask
from celery_wheel.testing.worker import InlineWorker

MOST_SENT = 200_000


class Timeline:
    """A clock for an app's tests, which stands still until the test moves it.

    Inside `with`, the app has an empty store of its own and no broker. A time is an aware datetime or
    ISO 8601 text, which without an offset is in the app's zone.
    """

    def __init__(self, app: Any, start: datetime | str | None = None) -> None:
        self.app = app
        self.sent: list[SentTask] = []
        self._clock = StoppedClock(
            self._read(datetime.now(timezone.utc) if start is None else start, "start")
        )
        # Messages whose `eta` a worker would be waiting for.
        self._held: list[Message] = []
        # Messages that a worker could take now, each with whether it has had it before.
        self._queued: deque[tuple[Message, bool]] = deque()
        self._driver: Driver | None = None
        self._stack = ExitStack()

    def __enter__(self) -> "Timeline":
        app = self.app
        if isinstance(Context.of(app).clock, StoppedClock):
            raise ConfigError("This app is in a Timeline already. End that one first.")
        with ExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="celery-wheel-")))
            stack.enter_context(sandbox(app, folder, self._clock, self._publish, self._revoke))
            app.loader.import_default_modules()
            app.finalize()
            try:
                self.scheduler = scheduler_class_of(app)(app, schedule_filename=str(folder / "beat"))
            except SystemExit as refusal:
                raise ConfigError(str(refusal)) from None
            node = self.scheduler.node
            assert node is not None
            stack.callback(node.store.close)
            spare_the_disk(node.store)
            self._driver = Driver(node, self._clock, self._publish)
            self._driver.announce()
            self._worker = InlineWorker(Context.of(app), self._requeue)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._driver = None
        self._stack.close()

    @property
    def now(self) -> datetime:
        """The time by this clock, in the app's zone."""
        return to_datetime(self._clock.at_us).astimezone(self.app.timezone)

    def advance(self, duration: Duration = 0, *, run: bool = False, **parts: float) -> list[SentTask]:
        """Move on by a duration, or by the keywords of `timedelta`. Returns what was sent, the end included.

        With `run`, each task is run as a worker would run it, so that retries, policies and workflows take their
        course. That includes tasks that the test has sent directly since the last move.
        """
        return self.advance_to(self._after(duration, parts), run=run)

    def advance_to(self, end: datetime | str, *, run: bool = False) -> list[SentTask]:
        """Move on to a time, as `advance` does."""
        driver, end_us, before = self._running(), self._read(end, "end"), len(self.sent)
        if end_us < self._clock.at_us:
            raise InvalidError(f"end is {end}, but the clock is at {self.now} and cannot go back.", "end")
        driver.announce()
        if run:
            self._run_until(end_us)
        else:
            driver.run_until(end_us)
        driver.announce()
        self._release_held()
        self._queued.clear()
        self.sent[before:] = sorted(self.sent[before:], key=lambda one: one.at.timestamp())
        return self.sent[before:]

    def outage(self, duration: Duration = 0, *, run: bool = False, **parts: float) -> list[SentTask]:
        """Let that long pass with no scheduler running. Returns what it sends on its return."""
        self._running()
        self._clock.at_us = to_us(self._after(duration, parts))
        return self.advance(run=run)

    def takes(self, task: Any, duration: Duration) -> None:
        """Make a task, given by itself or by name, last this long under `run`. Its function is called at the end."""
        self._running()
        self._worker.durations_us[getattr(task, "name", task)] = duration_us(duration, "duration")

    def _run_until(self, end_us: int) -> None:
        driver, worker, clock = self._running(), self._worker, self._clock
        while True:
            self._release_held()
            while self._queued:
                worker.receive(*self._queued.popleft())
            if worker.next_us is not None and worker.next_us <= clock.at_us:
                driver.announce_now_and_then()
                worker.step()
                continue
            times_us = [end_us, worker.next_us, *(message.eta_us for message in self._held)]
            before = clock.at_us, driver.sendings
            driver.run_until(min(at_us for at_us in times_us if at_us is not None), has_worker=True)
            if (clock.at_us, driver.sendings) == before:
                return

    def _release_held(self) -> None:
        held, self._held = self._held, []
        for message in held:
            self._hand_over(message, message.eta_us or 0)

    def _running(self) -> Driver:
        if self._driver is None:
            raise ConfigError("A Timeline works only inside `with`, or from the wheel_timeline fixture.")
        return self._driver

    def _after(self, duration: Duration, parts: dict[str, float]) -> datetime:
        lengths_us = (duration_us(length, "duration") for length in (duration, timedelta(**parts)))
        return to_datetime(self._clock.at_us + sum(lengths_us))

    def _read(self, time: datetime | str, field: str) -> int:
        return to_us(
            read_local_instant(time, self.app.timezone, field) if isinstance(time, str) else time, field
        )

    def _publish(self, message: Message) -> None:
        if message.is_task:
            self._hand_over(message, max(message.eta_us or 0, self._clock.at_us))

    def _requeue(self, message: Message) -> None:
        self._hand_over(message, self._clock.at_us, is_redelivered=True)

    def _hand_over(self, message: Message, at_us: int, is_redelivered: bool = False) -> None:
        if at_us > self._clock.at_us:
            self._held.append(message)
        elif len(self.sent) < MOST_SENT:
            self.sent.append(SentTask.of(message, at_us, self.app))
            self._queued.append((message, is_redelivered))
        else:
            raise InvalidError(
                f"A timeline holds at most {MOST_SENT:,} tasks. Pause the schedules that this test is not about."
            )

    def _revoke(self, task_id: str) -> None:
        self._held = [message for message in self._held if message.task_id != task_id]
        self._queued = deque(one for one in self._queued if one[0].task_id != task_id)
