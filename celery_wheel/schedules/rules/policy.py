"""The policy of a schedule: the one model of its keywords.

To add a keyword, add a field to `Policy` and its line to `PolicyKeywords`, and write the rule that reads it. The
API, the CLI's options, the keys of files, their JSON Schema, REST and the editor all follow from the field.
"""

from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt, model_validator

from celery_wheel.base.durations import Duration
from celery_wheel.base.validation import Instant, PositiveSeconds, Seconds
from celery_wheel.runs.rules.policy import RunKeywords, RunPolicy, Trait

MOST_SHARDS = 100_000

Count = Annotated[StrictInt, Field(ge=1, le=2**31 - 1)]
Missed = Literal["once", "all"]
Overlap = Literal["allow", "skip", "queue", "replace"]


class Policy(RunPolicy):
    """The checked policy of a schedule. The fields are stored in this order, so add new ones at the end."""

    missed: Missed = Field("once", description="After an outage, send the latest overdue occurrence or all.")
    deadline: PositiveSeconds | None = Field(None, description="Drop an occurrence that is later than this.")
    overlap: Annotated[Overlap, Trait.NEEDS_TRACKING] = Field(
        "allow", description="What to do while the previous run is unfinished."
    )
    jitter: Seconds = Field(0, description="Delay each occurrence by up to this.")
    start_at: Instant | None = Field(None, description="Fire nothing before this.")
    end_at: Instant | None = Field(None, description="Fire nothing after this.")
    max_runs: Count | None = Field(None, description="Finish after so many occurrences.")
    shards: Annotated[Count, Field(le=MOST_SHARDS)] | None = Field(
        None, description="Send so many runs each time."
    )
    pause_after_failures: Annotated[Count | None, Trait.NEEDS_TRACKING] = Field(
        None, description="Pause after so many failed runs in a row."
    )
    external: StrictBool = Field(False, description="The task lives in another app.")
    description: str = Field("", max_length=2000, description="What it is for, shown beside it.")

    @model_validator(mode="after")
    def _starts_before_it_ends(self) -> "Policy":
        if self.start_at and self.end_at and self.end_at < self.start_at:
            raise ValueError(f"end_at ({self.end_at}) is before start_at ({self.start_at}).")
        return self


class StepPolicyKeywords(RunKeywords, total=False):
    """The fields of `Policy` that a workflow's step takes too."""

    shards: int | None
    external: bool | None
    description: str | None


class PolicyKeywords(StepPolicyKeywords, total=False):
    """The fields of `Policy` as a caller gives them, for type checkers. None stands for the default."""

    missed: Missed | None
    deadline: Duration | None
    overlap: Overlap | None
    jitter: Duration | None
    start_at: datetime | str | None
    end_at: datetime | str | None
    max_runs: int | None
    pause_after_failures: int | None


@lru_cache(maxsize=4096)
def read_policy(text: str) -> Policy:
    """Read a schedule's stored policy. Raises `ValueError` if the text is corrupt.

    A keyword from a later version is refused too, since ignoring it could fire the schedule when it must not.
    """
    return Policy.model_validate_json(text)
