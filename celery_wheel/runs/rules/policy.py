"""The policies of a schedule and of its runs."""

from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator

from celery_wheel.base.instants import read_instant
from celery_wheel.base.validation import CheckedPriority, Model, Seconds

MOST_SHARDS = 100_000
# How long a task has, after its timeout is raised in it, before its process is killed.
_CLEAN_UP_S = 5

Instant = Annotated[datetime, BeforeValidator(read_instant)]
Count = Annotated[StrictInt, Field(ge=1, le=2**31 - 1)]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]


class RunPolicy(Model):
    """What any run may carry, whether it comes from a schedule, a delay or a workflow."""

    priority: CheckedPriority | None = None
    retries: Annotated[StrictInt, Field(ge=0, le=10_000)] = 0
    backoff: Seconds = 10
    timeout: PositiveSeconds | None = None

    @property
    def options(self) -> dict[str, Any]:
        """What of it Celery itself carries out, as options of `apply_async`."""
        options: dict[str, Any] = {} if self.priority is None else {"priority": self.priority}
        if self.timeout is not None:
            options |= {"soft_time_limit": self.timeout, "time_limit": self.timeout + _CLEAN_UP_S}
        return options

    def to_text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class Policy(RunPolicy):
    missed: Literal["once", "all"] = "once"
    deadline: PositiveSeconds | None = None
    overlap: Literal["allow", "skip", "queue", "replace"] = "allow"
    jitter: Seconds = 0
    start_at: Instant | None = None
    end_at: Instant | None = None
    max_runs: Count | None = None
    shards: Annotated[Count, Field(le=MOST_SHARDS)] | None = None
    pause_after_failures: Count | None = None
    external: StrictBool = False
    description: Annotated[str, Field(max_length=2000)] = ""

    @model_validator(mode="after")
    def _starts_before_it_ends(self) -> "Policy":
        if self.start_at and self.end_at and self.end_at < self.start_at:
            raise ValueError(f"end_at ({self.end_at}) is before start_at ({self.start_at}).")
        return self

    def needs_tracking(self) -> list[str]:
        """The keywords in use that work only when workers report how their runs end."""
        return [
            name
            for name in ("overlap", "retries", "pause_after_failures")
            if getattr(self, name) != Policy.model_fields[name].default
        ]


@lru_cache(maxsize=4096)
def read_policy(text: str) -> Policy:
    return Policy.model_validate_json(text)
