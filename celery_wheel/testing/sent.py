"""A task's message, as a test sees it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from celery_wheel.base.instants import to_datetime
from celery_wheel.broker.message import Message
from celery_wheel.runs.rules.states import SCHEDULE_HEADER


@dataclass(frozen=True)
class SentTask:
    """A task that a timeline has sent, with what a worker would receive."""

    task: str
    at: datetime
    """When a worker could first start it, in the app's time zone."""
    args: list[Any]
    kwargs: dict[str, Any]
    schedule: str | None
    queue: str | None
    priority: int | None
    id: str = field(repr=False)
    headers: dict[str, Any] = field(repr=False)
    app: Any = field(repr=False, compare=False)

    @classmethod
    def of(cls, message: Message, at_us: int, app: Any) -> "SentTask":
        """Read a message that a worker could first start at `at_us`."""
        headers, (args, kwargs) = message.headers, message.arguments([message.content_type])
        return cls(
            task=str(message.task_name),
            at=to_datetime(at_us).astimezone(app.timezone),
            args=args,
            kwargs=kwargs,
            schedule=headers.get(SCHEDULE_HEADER),
            queue=message.queue,
            priority=message.priority,
            id=str(message.task_id),
            headers=headers,
            app=app,
        )

    def run(self) -> Any:
        """Run the task here, with its id and headers. Returns its result, or raises its error."""
        task = self.app.tasks[self.task]
        return task.apply(self.args, self.kwargs, task_id=self.id, headers=self.headers, throw=True).result
