"""`Wheel`, the one API."""

from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from functools import cached_property
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast

from celery import Celery, Task
from celery.local import Proxy
from typing_extensions import Unpack

from celery_wheel.aio import AsyncTwin
from celery_wheel.base.durations import Duration
from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_datetime, to_us
from celery_wheel.calendars import Custom, Excluding, upcoming
from celery_wheel.context import Context
from celery_wheel.holds.rules import target_of
from celery_wheel.interception import canceller, switch_on_at_first_send
from celery_wheel.runs.rules.keywords import check_workflow_name
from celery_wheel.runs.rules.policy import RunKeywords
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.keywords import CalendarKeywords, PeriodicKeywords, check_periodic
from celery_wheel.workflows.rules.keywords import Steps

if TYPE_CHECKING:
    from celery_wheel.aio import AsyncWheel
    from celery_wheel.groups.api import Groups
    from celery_wheel.holds.api import Hold, Holds
    from celery_wheel.limits.api import Limits
    from celery_wheel.monitor.overview import Overview
    from celery_wheel.runs.api import Runs
    from celery_wheel.runs.delays.api import Delays
    from celery_wheel.runs.run import Run
    from celery_wheel.schedules.api import Schedules
    from celery_wheel.schedules.blackouts.api import Blackouts
    from celery_wheel.workflows.api import Workflows

MOST_UPCOMING = 100_000


P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class TypedTask(Protocol[P, R_co]):
    """A Celery task as a type checker sees it, with the signature of the function that it was made from."""

    name: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def delay(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def apply_async(self, *args: Any, **kwargs: Any) -> Any: ...

    def __getattr__(self, name: str) -> Any: ...


class Wheel:
    """The entry point to an app's schedules, delays, runs and workflows.

    It opens nothing until it is used, and is safe across fork and between threads.
    """

    def __init__(self, app: Celery) -> None:
        self.app = app
        self.context = Context.of(app)
        switch_on_at_first_send(self.context)

    # The parts that need SQLAlchemy load when first used, so that defining an app stays quick.

    @cached_property
    def schedules(self) -> "Schedules":
        """The calls that define and manage schedules."""
        from celery_wheel.schedules.api import Schedules

        return Schedules(self.context)

    @cached_property
    def blackouts(self) -> "Blackouts":
        """The calls for the named periods that schedules exclude."""
        from celery_wheel.schedules.blackouts.api import Blackouts

        return Blackouts(self.context)

    @cached_property
    def runs(self) -> "Runs":
        """The calls that read, cancel and replay runs."""
        from celery_wheel.runs.api import Runs
        from celery_wheel.workflows.sql import lifecycle

        return Runs(self.context, lifecycle.replay, canceller(self.context))

    @cached_property
    def workflows(self) -> "Workflows":
        """The calls that define workflows and manage their runs."""
        from celery_wheel.workflows.api import Workflows

        return Workflows(self.context)

    @cached_property
    def groups(self) -> "Groups":
        """The calls that count and erase all that a group has."""
        from celery_wheel.groups.api import Groups

        return Groups(self.context, self.runs)

    @cached_property
    def limits(self) -> "Limits":
        """The calls that show how each of `wheel_limits` is used."""
        from celery_wheel.limits.api import Limits

        return Limits(self.context)

    @cached_property
    def overview(self) -> "Overview":
        """The calls that report the state of the cluster, as `celery wheel status` shows it."""
        from celery_wheel.monitor.overview import Overview

        return Overview(self.context)

    @cached_property
    def aio(self) -> "AsyncWheel":
        """The awaitable twin of each call, as in `await wheel.aio.schedules.put(...)`."""
        return cast("AsyncWheel", AsyncTwin(self))

    @cached_property
    def _delays(self) -> "Delays":
        from celery_wheel.runs.delays.api import Delays

        return Delays(self.context)

    @cached_property
    def _holds(self) -> "Holds":
        from celery_wheel.holds.api import Holds

        return Holds(self.context)

    def delay(
        self,
        signature: Any,
        *,
        after: Duration | None = None,
        at: datetime | None = None,
        key: str | None = None,
        group: str | None = None,
        replace: bool = False,
        connection: Any = None,
        **policy: Unpack[RunKeywords],
    ) -> "Run":
        """Store a signature, or a task with no arguments, to be sent later: by default, now.

        If a waiting run has the `key`, that one is returned, and `replace` gives it this call and time. `policy`
        is `priority`, `retries`, `backoff`, `timeout`, `start_within` and `finish_within`. With a SQLAlchemy
        `connection` or session, the delay commits or rolls back with that transaction.
        By its `group` it can be listed, held and erased along with others.
        """
        fields = {"signature": signature, "after": after, "at": at, "key": key, "group": group, **policy}
        return self._delays.add(fields, replace, connection)

    def delay_many(
        self,
        items: Iterable[Any],
        *,
        after: Duration | None = None,
        at: datetime | None = None,
        group: str | None = None,
        replace: bool = False,
        connection: Any = None,
        **policy: Unpack[RunKeywords],
    ) -> int:
        """Store many delays. Each item is a signature, or a mapping of `signature` and its own keywords of `delay`.

        Either all are stored or none is. Returns how many runs were added.
        """
        defaults = {"after": after, "at": at, "group": group, **policy}
        return self._delays.add_many(items, defaults, replace, connection)

    def cancel(
        self, id: str | None = None, *, key: str | None = None, force: bool = False, connection: Any = None
    ) -> bool:
        """Cancel a run by its id, its task's id or its key. Returns True if it will never run.

        `force` also takes a run that is being sent or is running. Its task is stopped where the pool allows.
        """
        return canceller(self.context).cancel(id, key, force, connection)

    def hold(
        self,
        *,
        group: str | None = None,
        task: Any = None,
        queue: str | None = None,
        everything: bool = False,
        until: datetime | Duration | None = None,
        note: str = "",
    ) -> "Hold":
        """Stop sending the work of one group, task or queue, or everything, until a release or `until`.

        Nothing is dropped: afterwards delays and steps are sent, and schedules follow their `missed` policy. Once
        it has returned, nothing that it covers is sent, bar a run due within the next second.
        """
        return self._holds.place(target_of(group, task, queue, everything), until, note)

    def release(
        self,
        id: str | None = None,
        *,
        group: str | None = None,
        task: Any = None,
        queue: str | None = None,
        everything: bool = False,
    ) -> list["Hold"]:
        """End one hold by its id, or all those that were placed with this keyword. Returns the holds that it ended.

        What another hold covers too stays held.
        """
        if id is None:
            return self._holds.release(target_of(group, task, queue, everything))
        if (group, task, queue, everything) != (None, None, None, False):
            raise InvalidError("release takes either a hold's id or what is held, not both.", "id")
        if not (isinstance(id, str) and id.isdecimal()):
            mend = (
                f"For a group, write group={id!r}." if isinstance(id, str) else "Give the text of its `id`."
            )
            raise InvalidError(f"{id!r} is not the id of a hold. {mend}", "id")
        return self._holds.release(id)

    def holds(self) -> list["Hold"]:
        """List the holds that are in force, oldest first."""
        return self._holds.list()

    def periodic(
        self, schedule: Any, **keywords: Unpack[PeriodicKeywords]
    ) -> Callable[[Callable[P, R]], TypedTask[P, R]]:
        """Define an entry in code, on a function or a task. Its name is the task's unless `name` is given."""
        check_periodic(schedule, keywords)

        def decorate(target: Any) -> Any:
            # Looking inside a lazy task would finalize the app before it is configured.
            task = target if issubclass(type(target), Proxy | Task) else self.app.task(target)
            self.context.periodic.append((task, {"schedule": schedule, **keywords}))
            return task

        return decorate

    def workflow(self, name: str, steps: Steps) -> None:
        """Define a workflow in code. It is checked and stored when a node starts, or this process first starts it."""
        if self.context.workflows.setdefault(check_workflow_name(name), steps) is not steps:
            raise InvalidError(f"Workflow {name!r} is defined twice. Rename one.", "name")

    def upcoming(
        self, schedule: Any, after: datetime | None = None, count: int = 5, **beside: Unpack[CalendarKeywords]
    ) -> list[datetime]:
        """List the next occurrences of a calendar, in UTC and strictly later. Only a blackout needs the database."""
        if type(count) is not int or not 0 <= count <= MOST_UPCOMING:
            raise InvalidError(f"count is {count!r}, but must be from 0 to {MOST_UPCOMING:,}.", "count")
        for keyword in beside.keys() - CalendarKeywords.__annotations__.keys():
            raise InvalidError(f"upcoming has no keyword {keyword!r}.", keyword)
        calendar = Drafter(self.context).calendar(schedule, beside)
        if isinstance(calendar, Excluding):
            from celery_wheel.schedules.blackouts.lookup import with_stored_blackouts

            calendar = with_stored_blackouts(self.context, calendar)
        if isinstance(calendar, Custom):
            raise InvalidError("A custom schedule cannot be asked about any time but now.", "schedule")
        after_us = to_us(datetime.now(timezone.utc) if after is None else after, "after")
        return [to_datetime(at_us) for at_us in upcoming(calendar, after_us, count)]
