"""`wheel.aio`: an awaitable twin of each call of `Wheel`, which does the work on a thread.

One class serves every call when the program runs. The classes under `TYPE_CHECKING` only give type checkers the
signatures, which they take from the calls themselves.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from functools import reduce
from itertools import islice
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# The calls that return an iterator which reads as it goes. Their twins are for `async for`.
_SCANS = {("schedules", "scan")}
_SCANNED_AT_ONCE = 1000


class AsyncTwin:
    """Stands for a `Wheel`, or a part or a call of it. It looks that up only on the thread, since it may import."""

    def __init__(self, wheel: "Wheel", path: tuple[str, ...] = ()) -> None:
        self._wheel, self._path = wheel, path

    def __getattr__(self, name: str) -> "AsyncTwin":
        if name.startswith("_") or not (self._path or hasattr(type(self._wheel), name)):
            raise AttributeError(f"wheel.aio has no attribute {name!r}")
        return AsyncTwin(self._wheel, (*self._path, name))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        def call() -> Any:
            function: Any = reduce(getattr, self._path, self._wheel)
            return function(*args, **keywords)

        return self._scan(call) if self._path in _SCANS else self._on_a_thread(call)

    async def _scan(self, begin: Callable[[], Iterator[R]]) -> AsyncIterator[R]:
        items = await self._on_a_thread(begin)
        while some := await self._on_a_thread(lambda: list(islice(items, _SCANNED_AT_ONCE))):
            for item in some:
                yield item

    async def _on_a_thread(self, call: Callable[[], R]) -> R:
        import asyncio

        if not self._wheel.context.settings.django_database:
            return await asyncio.to_thread(call)
        from asgiref.sync import sync_to_async

        # On the thread of Django's own async queries, the call shares their connection and so a test's transaction.
        running: Awaitable[R] = sync_to_async(call)()
        return await running


if TYPE_CHECKING:
    from celery_wheel.api import Wheel
    from celery_wheel.groups.api import Groups
    from celery_wheel.limits.api import Limits
    from celery_wheel.monitor.overview import Overview
    from celery_wheel.runs.api import Runs
    from celery_wheel.schedules.api import Schedules
    from celery_wheel.schedules.blackouts.api import Blackouts
    from celery_wheel.workflows.api import Workflows

    class Twin(Generic[P, R]):
        def __init__(self, call: Callable[Concatenate[Any, P], R]) -> None: ...

        def __call__(self, *args: P.args, **keywords: P.kwargs) -> Coroutine[Any, Any, R]: ...

    class ScanTwin(Generic[P, R]):
        def __init__(self, call: Callable[Concatenate[Any, P], Iterator[R]]) -> None: ...

        def __call__(self, *args: P.args, **keywords: P.kwargs) -> AsyncIterator[R]: ...

    class AsyncSchedules:
        put = Twin(Schedules.put)
        create = Twin(Schedules.create)
        update = Twin(Schedules.update)
        put_many = Twin(Schedules.put_many)
        sync = Twin(Schedules.sync)
        apply = Twin(Schedules.apply)
        get = Twin(Schedules.get)
        history = Twin(Schedules.history)
        list = Twin(Schedules.list)
        scan = ScanTwin(Schedules.scan)
        pause = Twin(Schedules.pause)
        resume = Twin(Schedules.resume)
        delete = Twin(Schedules.delete)
        trigger = Twin(Schedules.trigger)
        backfill = Twin(Schedules.backfill)

    class AsyncBlackouts:
        put = Twin(Blackouts.put)
        get = Twin(Blackouts.get)
        list = Twin(Blackouts.list)
        delete = Twin(Blackouts.delete)

    class AsyncRuns:
        get = Twin(Runs.get)
        attempts = Twin(Runs.attempts)
        list = Twin(Runs.list)
        count = Twin(Runs.count)
        cancel_all = Twin(Runs.cancel_all)
        replay = Twin(Runs.replay)
        replay_many = Twin(Runs.replay_many)
        replay_all = Twin(Runs.replay_all)

    class AsyncWorkflows:
        put = Twin(Workflows.put)
        get = Twin(Workflows.get)
        list = Twin(Workflows.list)
        delete = Twin(Workflows.delete)
        start = Twin(Workflows.start)
        find = Twin(Workflows.find)
        signal = Twin(Workflows.signal)
        get_run = Twin(Workflows.get_run)
        list_runs = Twin(Workflows.list_runs)
        cancel = Twin(Workflows.cancel)
        resume = Twin(Workflows.resume)
        step_runs = Twin(Workflows.step_runs)
        result = Twin(Workflows.result)

    class AsyncGroups:
        get = Twin(Groups.get)
        delete = Twin(Groups.delete)

    class AsyncLimits:
        list = Twin(Limits.list)
        get = Twin(Limits.get)
        keys = Twin(Limits.keys)
        waiting = Twin(Limits.waiting)

    class AsyncOverview:
        concerns = Twin(Overview.concerns)
        facts = Twin(Overview.facts)
        nodes = Twin(Overview.nodes)
        owners = Twin(Overview.owners)
        count_schedules = Twin(Overview.count_schedules)
        count_runs = Twin(Overview.count_runs)
        schedule_counts = Twin(Overview.schedule_counts)
        run_counts = Twin(Overview.run_counts)
        count_due = Twin(Overview.count_due)
        backlog = Twin(Overview.backlog)
        trend = Twin(Overview.trend)
        outcomes = Twin(Overview.outcomes)
        upcoming = Twin(Overview.upcoming)

    class AsyncWheel:
        groups: AsyncGroups
        schedules: AsyncSchedules
        blackouts: AsyncBlackouts
        runs: AsyncRuns
        workflows: AsyncWorkflows
        limits: AsyncLimits
        overview: AsyncOverview
        delay = Twin(Wheel.delay)
        delay_many = Twin(Wheel.delay_many)
        cancel = Twin(Wheel.cancel)
        hold = Twin(Wheel.hold)
        release = Twin(Wheel.release)
        holds = Twin(Wheel.holds)
        upcoming = Twin(Wheel.upcoming)
