"""What a step's result can mean: that the rest is skipped, or the elements for a mapped step."""

from typing import Any, NamedTuple

from kombu.utils import json

from celery_wheel.base.errors import InvalidError
from celery_wheel.schedules.rules.policy import MOST_SHARDS
from celery_wheel.workflows.rules.graphs import LARGEST_COPIES_BYTES, MOST_RUNS, PASS_IDS

_SKIP_KEY = "celery_wheel.skip_rest"
_SKIP_TEXT = f'{{"{_SKIP_KEY}":'


class SkipRest(dict[str, str]):
    """Return this from a step's task to skip the steps that follow it. The step itself succeeds.

    It is a plain mapping, so that Celery's result backend can store it like any other value.
    """

    def __init__(self, reason: str = "") -> None:
        super().__init__({_SKIP_KEY: str(reason)})


class Shape(NamedTuple):
    """Where the result of a begun step is found."""

    # Its number of shards or elements, or None for a single run.
    parts: int | None = None
    # Each of its runs stands for a workflow run, which has the result.
    is_workflow: bool = False


def skips_rest(result: str | None) -> bool:
    """Whether a task's stored result is a `SkipRest`."""
    return result is not None and result.startswith(_SKIP_TEXT)


def elements_of(value: Any, source: str, other_runs: int, call_bytes: int) -> list[str]:
    """Return as JSON each element of the result of the step `source`. Raises `InvalidError` if it cannot be mapped.

    `other_runs` is how many the workflow run has already, and `call_bytes` what each element's run has to copy.
    """
    about = f"It maps the result of {source!r}, which"
    if not isinstance(value, list):
        raise InvalidError(
            f"{about} must be a list, not {'None' if value is None else type(value).__name__}."
        )
    for size, limit, excess, mend in (
        (len(value), MOST_SHARDS, "has {:,} elements", "Give each element more to do."),
        (len(value) + other_runs, MOST_RUNS, "makes {:,} runs in all", "Give each element more to do."),
        (len(value) * call_bytes, LARGEST_COPIES_BYTES, "takes {:,} bytes in copies of the step", PASS_IDS),
    ):
        if size > limit:
            raise InvalidError(f"{about} {excess.format(size)}, and the limit is {limit:,}. {mend}")
    return [json.dumps(element) for element in value]
