"""All that the command line, REST and the pages show of one run."""

from dataclasses import dataclass
from typing import Any

from celery_wheel.base.ids import partition_in
from celery_wheel.context import Context
from celery_wheel.runs.arguments import read_arguments
from celery_wheel.runs.run import Attempt, Run
from celery_wheel.runs.sql import attempts


@dataclass(frozen=True)
class RunDetails:
    """A run with its attempts, and with its arguments as `Arguments.shown` gives them."""

    run: Run
    args: list[Any] | str | None
    kwargs: dict[str, Any] | str | None
    attempts: list[Attempt]

    @classmethod
    def of(cls, context: Context, run: Run) -> "RunDetails":
        shown = read_arguments(context, run.id).shown(context.app.tasks.get(run.task))
        return cls(run, **shown, attempts=read_attempts(context, run.id))

    def to_json(self) -> dict[str, Any]:
        told = {
            "args": self.args,
            "kwargs": self.kwargs,
            "attempts": [one.to_json() for one in self.attempts],
        }
        return self.run.to_json() | told


def read_attempts(context: Context, id: str) -> list[Attempt]:
    database = context.store.of_partition(partition_in(id))
    return [Attempt.of(one) for one in database.call(attempts.read, id)]
