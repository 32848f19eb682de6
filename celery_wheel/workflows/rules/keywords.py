"""The keywords of a workflow's step, as a caller gives them."""

from collections.abc import Mapping
from typing import Any, Protocol

from celery_wheel.base.durations import Duration
from celery_wheel.runs.rules.keywords import CallKeywords
from celery_wheel.schedules.rules.policy import StepPolicyKeywords
from celery_wheel.workflows.rules.graphs import When


class TaskOrSignature(Protocol):
    """A Celery task or signature. Celery ships no types, so naming its classes would let anything pass."""

    def apply_async(self, *args: Any, **kwargs: Any) -> Any: ...


class StepKeywords(CallKeywords, StepPolicyKeywords, total=False):
    """One step of a workflow. It has one of `task`, `workflow` and `wait_for`."""

    task: TaskOrSignature | str
    needs: str | list[str] | tuple[str, ...] | set[str] | None
    wait: Duration | None
    map: str | None
    when: When | None
    workflow: str
    wait_for: str
    at_most: Duration | None


# A workflow's steps by name. A step with no other keyword can be given as just its task.
Steps = Mapping[str, StepKeywords | TaskOrSignature | str]
