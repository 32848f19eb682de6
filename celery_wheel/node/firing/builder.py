"""Has Celery build the messages of a firing, by way of the beat class, so that its overrides and patches apply."""

import threading
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from typing import Any

from celery.beat import BeatLazyFunc

from celery_wheel.base.errors import NotFoundError, StoreError
from celery_wheel.base.instants import SECOND_US, to_datetime
from celery_wheel.broker import tracing
from celery_wheel.broker.canvases import CANVASES, canvas_of
from celery_wheel.broker.message import Message
from celery_wheel.broker.observers import building_is_observed, building_is_overridden
from celery_wheel.broker.publisher import Publisher
from celery_wheel.broker.recorder import Recorder
from celery_wheel.calendars import Cron
from celery_wheel.calendars.adapter import CalendarSchedule
from celery_wheel.calendars.zones import load_zone
from celery_wheel.compat import sentry
from celery_wheel.compat.beat import BEAT_HEADERS, copy_entry
from celery_wheel.context import Context
from celery_wheel.node.beat.entries import LACKING, Entries
from celery_wheel.node.firing.failures import UnavailableError
from celery_wheel.node.firing.firing import BuildTime, Firing, Timing
from celery_wheel.runs.check_ins import check_in
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.record import RunRecord, workflow_of
from celery_wheel.runs.rules.states import DUE_HEADER, SCHEDULE_HEADER, SHARD_HEADER
from celery_wheel.runs.sending.messages import due_header, pack, pack_stored
from celery_wheel.schedules.rules.definition import read_calendar
from celery_wheel.schedules.rules.monitors import cron_line
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.workflows.steps import StepBuilder

# A message that is sent late keeps its `countdown` and `expires` to within this, or a hundredth of them.
_TIMING_TOLERANCE_US = 250_000


@dataclass(slots=True)
class _Build:
    """The building of one run, which an override may turn into several sends."""

    run: RunRecord
    sends: int = 0
    error: Exception | None = None

    def new_part_id(self) -> str:
        self.sends += 1
        return self.run.part_id(f"task {self.sends}")


class _ThreadState(threading.local):
    recorder: Recorder | None = None
    build: _Build | None = None


class MessageBuilder:
    """Builds and packs firings. It is safe between threads. `scheduler` is the beat class."""

    def __init__(
        self, scheduler: Any, entries: Entries, publisher: Publisher, context: Context, tracked: bool
    ) -> None:
        self._scheduler, self._app, self._entries = scheduler, scheduler.app, entries
        self._publisher, self._context, self._clock = publisher, context, context.clock
        self._tracked = tracked
        self._thread = _ThreadState()
        self._steps = StepBuilder(Context.of(self._app))
        self._celery_schedule = lru_cache(maxsize=1024)(lambda text: read_calendar(text).to_celery(self._app))

    def set_build_times(self, firings: Iterable[Firing]) -> None:
        """Decide how soon each may be built. What was built before a receiver appeared is built again."""
        of_task, has_crons = cache(self._build_time_of), sentry.has_crons()
        for firing in firings:
            run = firing.run
            if run.message is not None:
                firing.build_time = BuildTime.ANY
            elif run.workflow_run is not None or (run.needs_code and self._has_lazy_arguments(run)):
                firing.build_time = BuildTime.WHEN_DUE
            elif has_crons and sentry.monitors(run.schedule or ""):
                # Sentry would count a check-in that came a moment early for the occurrence before.
                firing.build_time = BuildTime.WHEN_DUE
            else:
                firing.build_time = of_task(run.task)
            if firing.build_time is not BuildTime.ANY:
                firing.packed = firing.timing = None

    def build(self, firing: Firing) -> None:
        """Set `firing.packed`, or bring it up to date. It stays None if it turns out to need the due time."""
        run = firing.run
        if firing.packed is not None:
            self._retime(firing)
        elif run.message is not None:
            firing.packed = pack_stored(self._publisher, run, self._context.origin, self._clock.now_us())
        elif run.is_step:
            firing.packed = pack(self._publisher, run, [self._step_message(run)], self._context.origin)
        elif firing.only_checks_in:
            check_in(run._replace(state="running"))
            firing.packed = pack(self._publisher, run, [], None)
        elif name := run.workflow:
            raise NotFoundError(f"There is no workflow {name!r}, or the schedule's kwargs cannot be read.")
        elif firing.build_time is BuildTime.WHEN_DUE:
            # A delayed canvas is no entry of beat's, for each of which a tracer would begin a trace.
            apply = self._scheduler.apply_entry if run.schedule else self._scheduler.apply_async
            messages = self._record(run, self._entry(run, firing.schedule), apply)
            firing.packed = pack(self._publisher, run, messages, self._context.origin, self._tracked)
        elif not self._build_ahead(firing):
            firing.build_time, firing.head_start_us = BuildTime.WHEN_DUE, 0

    def send(self, entry: Any, producer: Any, send_task: Callable[[Any], Any]) -> Any:
        """Send an entry under ids that repeat. The beat class passes each `apply_async` through here."""
        build = self._thread.build
        try:
            if entry.task in CANVASES:
                canvas = canvas_of(self._app, entry, None if build is None else build.new_part_id)
                return canvas.apply_async(producer=producer, **_canvas_options(entry.options))
            if build is None or "task_id" in entry.options:
                return send_task(entry)
            entry.options["task_id"] = build.new_part_id() if build.sends else build.run.id
            build.sends += 1
            try:
                return send_task(entry)
            finally:
                # An override may send the same entry again, as another task.
                del entry.options["task_id"]
        except Exception as error:
            if build is not None:
                build.error = error
            raise

    def _build_time_of(self, task: str) -> BuildTime:
        if task in CANVASES or workflow_of(task):
            return BuildTime.WHEN_DUE
        if not self._scheduler.observes_sending() and not building_is_observed(self._app, task):
            return BuildTime.ANY
        if self._scheduler.overrides_sending() or building_is_overridden(self._app, task):
            return BuildTime.WHEN_DUE
        return BuildTime.ONCE_COMMITTED

    def _has_lazy_arguments(self, run: RunRecord) -> bool:
        local = self._entries.local(run.schedule)
        values = (*(local.entry.args or ()), *local.entry.kwargs.values()) if local else ()
        return any(isinstance(value, BeatLazyFunc) for value in values)

    def _build_ahead(self, firing: Firing) -> bool:
        """Build messages as they would be at the due time. Returns False if their times cannot be moved there."""
        run, conf = firing.run, self._app.conf
        entry = self._entry(run, firing.schedule)
        expires = entry.options.get("expires", getattr(self._app.tasks.get(run.task), "expires", None))
        has_countdown = bool(entry.options.get("countdown"))
        # Protocol 1 has `eta` and `expires` inside the body, and an event repeats them in its own.
        if (has_countdown or expires) and (conf.task_protocol == 1 or conf.task_send_sent_event):
            return False
        # Beat's `apply_entry` logs each entry, which the recorder does for one that nobody saw being built.
        is_unseen = firing.build_time is BuildTime.ANY
        apply = self._scheduler.apply_async if is_unseen else self._scheduler.apply_entry
        messages = self._record(run, entry, apply, max(firing.fire_us - self._clock.now_us(), 0) / SECOND_US)
        if messages and (messages[0].eta_us is not None or messages[0].expires_us is not None):
            if len(messages) > 1 or not messages[0].can_retime:
                return False
            timing = Timing(self._clock.now_us(), has_countdown, not isinstance(expires, datetime | str), 0)
            messages[0] = self._timed(firing, messages[0], timing)
        firing.packed = pack(self._publisher, run, messages, self._context.origin, self._tracked)
        return True

    def _retime(self, firing: Firing) -> None:
        if firing.packed is not None and firing.timing is not None and firing.encoded.messages:
            message = self._timed(firing, firing.encoded.messages[0], firing.timing)
            firing.packed = firing.packed._replace(encoded=self._publisher.prepare([message]))
        else:
            firing.timing = None

    def _timed(self, firing: Firing, message: Message, timing: Timing) -> Message:
        """Make the message's relative times count from when it will be sent, and note that in the firing."""
        from_us = max(firing.fire_us, self._clock.now_us())
        message = message.retimed(
            from_us - timing.from_us, eta=timing.has_countdown, expires=timing.has_lifetime
        )
        lifetime_us = 0 if timing.has_countdown else (message.ttl_ms or 0) * 1000
        tolerance_us = max(_TIMING_TOLERANCE_US, lifetime_us // 100)
        firing.timing = timing._replace(from_us=from_us, good_until_us=from_us + tolerance_us)
        return message

    def _step_message(self, run: RunRecord) -> Message:
        try:
            with self._scheduler.user_code():
                return self._steps.build(run)
        except StoreError as error:
            raise UnavailableError(str(error)) from None

    def _entry(self, run: RunRecord, schedule: StoredSchedule | None) -> Any:
        """Make the entry that beat would have had in hand for this run."""
        local = self._entries.local(run.schedule)
        if local is not None and (run.needs_code or local.draft.definition.call == run.call):
            entry = copy_entry(local.entry)
            entry.task, entry.options = run.task, deepcopy(entry.options) if entry.options else {}
        elif run.needs_code or run.call is None:
            raise UnavailableError(LACKING)
        else:
            args, kwargs, options = Call.from_text(run.call)
            entry = self._scheduler.Entry(
                name=run.schedule, task=run.task, args=args, kwargs=kwargs, options=options, app=self._app,
                last_run_at=to_datetime(run.due_us),
            )  # fmt: skip
        if schedule is not None:
            if entry.schedule is None or type(entry.schedule) is CalendarSchedule:
                entry.schedule = self._celery_schedule(schedule.definition.calendar)
            if sentry.monitors(schedule.name):
                calendar = read_calendar(schedule.definition.calendar)
                if isinstance(calendar, Cron) and (line := cron_line(calendar)):
                    entry.schedule = sentry.as_crontab(
                        line, load_zone(calendar.zone or "UTC"), entry.schedule
                    )
            entry.last_run_at = to_datetime(schedule.progress.last_us or schedule.created_us)
            entry.total_run_count = schedule.progress.fired
        policy = read_policy(run.policy)
        entry.options.update(policy.options)
        headers = entry.options["headers"] = entry.options.get("headers") or {}
        headers[DUE_HEADER] = due_header(run.due_us)
        headers.setdefault(SCHEDULE_HEADER, run.schedule)
        if run.trace is not None:
            headers |= tracing.Trace.from_text(run.trace).headers()
        if run.shard is not None:
            headers[SHARD_HEADER] = [run.shard, policy.shards]
        return entry

    def _record(
        self, run: RunRecord, entry: Any, apply: Callable[..., object], ahead_s: float = 0
    ) -> list[Message]:
        """Call `apply` with a producer that keeps the messages and sends nothing."""
        thread = self._thread
        if thread.recorder is None:
            self._app.set_current()
            thread.recorder = Recorder(self._app, follow_results=False)
        thread.build = build = _Build(run)
        try:
            with (
                thread.recorder.record(ahead_s=ahead_s) as messages,
                self._scheduler.user_code(),
                tracing.inside(run.trace),
            ):
                apply(entry, producer=thread.recorder.producer)
        finally:
            thread.build = None
        # Beat's `apply_entry` logs an error and swallows it. Half a canvas must not be sent.
        if build.error is not None and (not messages or run.task in CANVASES):
            raise build.error
        return messages


def _canvas_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return a canvas's options. It has no one id, and carries beat's headers like any entry."""
    kept = {name: value for name, value in options.items() if name != "task_id"}
    return {**kept, "headers": {**(options.get("headers") or {}), **BEAT_HEADERS}}
