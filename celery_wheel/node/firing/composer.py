"""Has Celery build the messages of a run, sooner or later."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from celery.beat import BeatLazyFunc

from celery_wheel.base.clock import Clock
from celery_wheel.base.errors import NotFoundError, StoreError, WheelError
from celery_wheel.base.instants import SECOND_US, to_datetime
from celery_wheel.broker.canvases import CANVASES, canvas_of
from celery_wheel.broker.message import Message
from celery_wheel.broker.observers import building_is_observed
from celery_wheel.broker.publisher import Publisher
from celery_wheel.broker.recorder import Recorder
from celery_wheel.calendars.adapter import CalendarSchedule
from celery_wheel.context import Context
from celery_wheel.node.beat.entries import LACKING, Entries
from celery_wheel.node.firing.firing import Built
from celery_wheel.runs.rules.states import (
    DUE_HEADER,
    PART_HEADER,
    RUN_HEADER,
    SCHEDULE_HEADER,
    SHARD_HEADER,
    Sendable,
)
from celery_wheel.schedules.rules.definition import Call, read_calendar
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.workflows.rules.graphs import workflow_of
from celery_wheel.workflows.steps import StepBuilder


class LackingError(WheelError):
    """The run needs something that this node does not have for now, such as an object from code."""


@dataclass(slots=True)
class _Building:
    run: Sendable
    sends: int = 0
    error: Exception | None = None


class _Thread(threading.local):
    recorder: Recorder | None = None
    building: _Building | None = None


class Composer:
    """Safe between threads. `scheduler` is the beat class, whose overrides and patches all apply."""

    def __init__(
        self, scheduler: Any, entries: Entries, publisher: Publisher, clock: Clock, tracked: bool
    ) -> None:
        self._prepared: dict[Sendable, Built] = {}
        self._scheduler, self._app, self._entries = scheduler, scheduler.app, entries
        self._publisher, self._clock, self._tracked = publisher, clock, tracked
        self._thread = _Thread()
        self._steps = StepBuilder(Context.of(self._app))
        # Asked once for a whole burst.
        self._is_observed_at = lru_cache(maxsize=1024)(lambda task, _fire_us: self._is_observed(task))
        self._celery_schedule = lru_cache(maxsize=1024)(lambda text: read_calendar(text).to_celery(self._app))

    def prepare(self, run: Sendable, schedule: StoredSchedule, fire_us: int) -> bool:
        """Build a run that is not committed yet. `ahead` uses that only if it is given the very same run."""
        built = None if self._is_observed(run.task) else self._early(run, schedule, fire_us)
        if built:
            self._prepared[run] = built
        return built is not None

    def discard(self, run: Sendable) -> None:
        self._prepared.pop(run, None)

    def ahead(self, run: Sendable, schedule: StoredSchedule | None, fire_us: int) -> Built | None:
        """None if anything could tell that it was built before its time."""
        if run.message is not None:
            return self.now(run, schedule)
        if run.is_step or self._is_observed_at(run.task, fire_us):
            return None
        return self._prepared.pop(run, None) or self._early(run, schedule, fire_us)

    def now(self, run: Sendable, schedule: StoredSchedule | None) -> Built:
        if run.message is not None:
            headers = {DUE_HEADER: _iso(run.due_us), RUN_HEADER: run.ticket}
            message = Message.from_bytes(run.message).with_headers(**headers)
            return Built(self._publisher.prepare([message]), message.task_id, message.queue, True)
        if run.is_step:
            return self._step(run)
        if name := workflow_of(run.task):
            raise NotFoundError(f"There is no workflow {name!r}, or the schedule's kwargs cannot be read.")
        messages = self._record(run, self._entry(run, schedule), self._scheduler.apply_entry)
        return self._parcel(run, messages)._replace(logged=True)

    def send(self, entry: Any, producer: Any, send_task: Callable[[Any], Any]) -> Any:
        """The beat class passes each `apply_async` through here, which gives the task an id that repeats."""
        building = self._thread.building
        with _noting_errors(building):
            if entry.task in CANVASES:
                new_id = None if building is None else _part_ids(building)
                return canvas_of(self._app, entry, new_id).apply_async(
                    producer=producer, **_own(entry.options)
                )
            if building is None or "task_id" in entry.options:
                return send_task(entry)
            entry.options["task_id"] = _part_ids(building)() if building.sends else building.run.id
            building.sends += 1
            try:
                return send_task(entry)
            finally:
                # An override may send the same entry again, as another task.
                del entry.options["task_id"]

    def _is_observed(self, task: str) -> bool:
        return bool(
            task in CANVASES
            or workflow_of(task)
            or self._scheduler.observes_sending()
            or building_is_observed(self._app, task)
        )

    def _early(self, run: Sendable, schedule: StoredSchedule | None, fire_us: int) -> Built | None:
        entry = self._entry(run, schedule)
        if run.needs_code and any(
            isinstance(one, BeatLazyFunc) for one in (*entry.args, *entry.kwargs.values())
        ):
            return None
        ahead_s = max(fire_us - self._clock.now_us(), 0) / SECOND_US
        messages = self._record(run, entry, self._scheduler.apply_async, ahead_s)
        first = messages[0] if messages else None
        if first is None or (first.eta_us is None and first.expires_us is None):
            return self._parcel(run, messages)
        # An event repeats the task's `eta` and `expires` in its body.
        if not first.can_retime or len(messages) > 1:
            return None
        expires = entry.options.get("expires", getattr(self._app.tasks.get(run.task), "expires", None))
        now_us = self._clock.now_us()
        messages[0] = first.retimed(
            max(fire_us - now_us, 0),
            eta=bool(entry.options.get("countdown")),
            expires=not isinstance(expires, datetime | str),
        )
        return self._parcel(run, messages)._replace(timed_for_us=max(fire_us, now_us))

    def _step(self, run: Sendable) -> Built:
        try:
            with self._scheduler.user_code():
                message = self._steps.build(run)
        except StoreError as error:
            raise LackingError(str(error)) from None
        return Built(self._publisher.prepare([message]), message.task_id, message.queue, True)

    def _entry(self, run: Sendable, schedule: StoredSchedule | None) -> Any:
        local = self._entries.local(run.schedule)
        if local is not None and (run.needs_code or local.draft.definition.call == run.call):
            entry = object.__new__(type(local.entry))
            vars(entry).update(vars(local.entry), task=run.task)
            entry.options = deepcopy(entry.options) if entry.options else {}
        elif run.needs_code or run.call is None:
            raise LackingError(LACKING)
        else:
            args, kwargs, options = Call.from_text(run.call)
            entry = self._scheduler.Entry(
                name=run.schedule, task=run.task, args=args, kwargs=kwargs, options=options, app=self._app,
                last_run_at=to_datetime(run.due_us),
            )  # fmt: skip
        if schedule is not None:
            if entry.schedule is None or type(entry.schedule) is CalendarSchedule:
                entry.schedule = self._celery_schedule(schedule.definition.calendar)
            entry.last_run_at = to_datetime(schedule.progress.last_us or schedule.created_us)
            entry.total_run_count = schedule.progress.fired
        policy = read_policy(run.policy)
        entry.options.update(policy.options)
        headers = entry.options["headers"] = entry.options.get("headers") or {}
        headers[DUE_HEADER] = _iso(run.due_us)
        headers.setdefault(SCHEDULE_HEADER, run.schedule)
        if run.shard is not None:
            headers[SHARD_HEADER] = [run.shard, policy.shards]
        return entry

    def _record(
        self, run: Sendable, entry: Any, apply: Callable[..., object], ahead_s: float = 0
    ) -> list[Message]:
        thread = self._thread
        if thread.recorder is None:
            self._app.set_current()
            thread.recorder = Recorder(self._app, follow_results=False)
        thread.building = building = _Building(run)
        try:
            with thread.recorder.record(ahead_s=ahead_s) as messages, self._scheduler.user_code():
                apply(entry, producer=thread.recorder.producer)
        finally:
            thread.building = None
        # Beat's `apply_entry` logs an error and swallows it.
        if building.error is not None and not messages:
            raise building.error
        return messages

    def _parcel(self, run: Sendable, messages: list[Message]) -> Built:
        tasks = [index for index, message in enumerate(messages) if message.is_task]
        if self._tracked and len(tasks) == 1:
            messages[tasks[0]] = messages[tasks[0]].with_headers(**{RUN_HEADER: run.ticket})
        elif self._tracked:
            for number, index in enumerate(tasks):
                messages[index] = messages[index].with_headers(
                    **{PART_HEADER: run.part_id(f"message {number}")}
                )
        first = messages[tasks[0]] if tasks else None
        task_id, queue = (first.task_id, first.queue) if first else (None, None)
        return Built(self._publisher.prepare(messages), task_id, queue, len(tasks) == 1)


@contextmanager
def _noting_errors(building: _Building | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if building is not None:
            building.error = error
        raise


def _part_ids(building: _Building) -> Callable[[], str]:
    def new_id() -> str:
        building.sends += 1
        return building.run.part_id(f"task {building.sends}")

    return new_id


def _own(options: dict[str, Any]) -> dict[str, Any]:
    """A canvas has no one id, and carries beat's header like any entry."""
    kept = {name: value for name, value in options.items() if name != "task_id"}
    return {**kept, "headers": {**(options.get("headers") or {}), "celery_beat_task": True}}


@lru_cache(maxsize=256)
def _iso(instant_us: int) -> str:
    return to_datetime(instant_us).isoformat()
