"""The policy of a run: the keywords that schedules, delays and workflow steps all take.

A keyword is a field of `RunPolicy` and a line of `RunKeywords`. Everything else follows from those, as
`schedules.rules.policy` explains.
"""

from enum import Enum, auto
from functools import lru_cache
from typing import Annotated, Any

from pydantic import ConfigDict, Field, StrictInt
from typing_extensions import TypedDict

from celery_wheel.base.durations import Duration
from celery_wheel.base.priority import Priority
from celery_wheel.base.validation import CheckedPriority, Model, PositiveSeconds, Seconds

# How long a task has, after its timeout is raised in it, before its process is killed.
_CLEAN_UP_S = 5


class Trait(Enum):
    """A mark on a policy's field, which is put in its `Annotated` type."""

    # It works only when workers report how their runs end.
    NEEDS_TRACKING = auto()


class RunPolicy(Model):
    """The checked policy of any run. The fields are stored in this order, so add new ones at the end."""

    priority: CheckedPriority | None = Field(None, description="critical, high, normal, low or a number.")
    retries: Annotated[StrictInt, Trait.NEEDS_TRACKING] = Field(
        0, ge=0, le=10_000, description="Retry a failed or lost run so many times."
    )
    backoff: Seconds = Field(10, description="The wait before the first retry.")
    timeout: PositiveSeconds | None = Field(None, description="Stop a run that takes longer.")
    start_within: Annotated[PositiveSeconds | None, Trait.NEEDS_TRACKING] = Field(
        None, description="Report a run that has not started this long after it was due."
    )
    finish_within: Annotated[PositiveSeconds | None, Trait.NEEDS_TRACKING] = Field(
        None, description="Report a run that has not finished this long after it was due."
    )

    @property
    def options(self) -> dict[str, Any]:
        """The part of the policy that Celery itself carries out, as options of `apply_async`."""
        options: dict[str, Any] = {} if self.priority is None else {"priority": self.priority}
        if self.timeout is not None:
            options |= {"soft_time_limit": self.timeout, "time_limit": self.timeout + _CLEAN_UP_S}
        return options

    def needs_tracking(self) -> list[str]:
        """List the keywords in use that work only when workers report how their runs end."""
        return [
            name
            for name, field in type(self).model_fields.items()
            if Trait.NEEDS_TRACKING in field.metadata and getattr(self, name) != field.default
        ]

    def to_text(self) -> str:
        """Write the stored form. It leaves out defaults, so older versions can read it until a new keyword is used."""
        return self.model_dump_json(exclude_defaults=True)


class RunKeywords(TypedDict, total=False):
    """The policy keywords that any run takes: the fields of `RunPolicy`. None stands for the default."""

    priority: Priority | None
    retries: int | None
    backoff: Duration | None
    timeout: Duration | None
    start_within: Duration | None
    finish_within: Duration | None


class StoredRunPolicy(RunPolicy):
    """What the rules of runs read from a stored policy, which may be a schedule's with many more keywords."""

    model_config = ConfigDict(extra="ignore")

    deadline: PositiveSeconds | None = None
    jitter: Seconds = 0
    shards: int | None = None
    pause_after_failures: int | None = None


@lru_cache(maxsize=4096)
def read_run_policy(text: str) -> StoredRunPolicy:
    """Read a run's stored policy. Raises `ValueError` if the text is corrupt."""
    return StoredRunPolicy.model_validate_json(text)
