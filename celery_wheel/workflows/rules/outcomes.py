"""Decides how each step of a workflow run stands, from how the runs of the steps have ended."""

import json
from collections.abc import Container, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from celery_wheel.workflows.rules.graphs import Graph, Step

# The first release stored only so many fields of a tally, and refuses more.
_FIRST_FIELDS = 5


class Tally(NamedTuple):
    """How the runs of a begun step have ended. With counts, a shard costs the same however many there are."""

    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    last_end_us: int | None = None
    error: str | None = None
    # For a mapped step, the length of its list. If that could not be used, it is 0 and `failed` is 1.
    elements: int | None = None
    # One of its runs has returned `SkipRest`.
    skips_rest: bool = False
    # It ended badly, and then a resume took away its reason to run. It counts as not begun.
    is_withdrawn: bool = False

    @property
    def ended(self) -> int:
        return self.succeeded + self.failed + self.cancelled

    def parts(self, step: Step) -> int | None:
        """Return how many shards or elements the step has, or None if it is a single run."""
        return step.shards if self.elements is None else self.elements

    def size(self, step: Step) -> int:
        """Return how many runs the step has."""
        return (step.shards or 1) if self.elements is None else self.elements

    def is_over(self, step: Step) -> bool:
        return self.ended >= self.size(step)


class Outcome(IntEnum):
    """What a step means to those that need it. Of several needs, the one with the highest value decides."""

    SUCCEEDED = 0
    # It was not called for, or it has asked that the rest be skipped. Nothing has gone wrong.
    SKIPPED = 1
    # These two also stand for a step that never began for that reason.
    CANCELLED = 2
    FAILED = 3
    UNDECIDED = 4


class Review(NamedTuple):
    """How the steps of a run stand."""

    outcomes: dict[str, Outcome]
    # The steps that are to begin now, or to be sent again.
    ready: list[Step]
    # The steps that have ended badly and are no longer called for.
    withdrawn: list[str]


def review(
    graph: Graph, tallies: Mapping[str, Tally], is_cancelled: bool = False, again: Container[str] = ()
) -> Review:
    """Decide every step. One that is in `again` is ready too, provided that its needs still call for it."""
    found = Review({}, [], [])
    outcomes = found.outcomes
    for name, step in graph.items():
        if (tally := tallies.get(name)) is not None and not tally.is_withdrawn and name not in again:
            outcomes[name] = outcome = _outcome_of_begun(step, tally)
            if outcome not in (Outcome.FAILED, Outcome.CANCELLED):
                continue
            if _instead_of_running(step, [outcomes[need] for need in step.needs], False) is None:
                continue
            found.withdrawn.append(name)
        instead = _instead_of_running(step, [outcomes[need] for need in step.needs], is_cancelled)
        outcomes[name] = Outcome.UNDECIDED if instead is None else instead
        if instead is None:
            found.ready.append(step)
    return found


def _outcome_of_begun(step: Step, tally: Tally) -> Outcome:
    if not tally.is_over(step):
        return Outcome.UNDECIDED
    if tally.failed or tally.cancelled:
        return Outcome.FAILED if tally.failed else Outcome.CANCELLED
    return Outcome.SKIPPED if tally.skips_rest else Outcome.SUCCEEDED


def _instead_of_running(step: Step, needs: Sequence[Outcome], is_cancelled: bool) -> Outcome | None:
    """Return the outcome of a step whose needs do not call for it, or None if they do."""
    worst = max(needs, default=Outcome.SUCCEEDED)
    if worst is Outcome.UNDECIDED:
        return worst
    if step.when == "always":
        return None
    if is_cancelled:
        return max(worst, Outcome.CANCELLED)
    if step.when == "failed":
        return None if worst is Outcome.FAILED else max(worst, Outcome.SKIPPED)
    return None if worst is Outcome.SUCCEEDED else worst


def read_tallies(text: str) -> dict[str, Tally]:
    return {name: Tally(*values) for name, values in json.loads(text).items()}


def tallies_text(tallies: Mapping[str, Tally]) -> str:
    """Write the stored form, which the first release can read unless one of the later fields is used."""
    unused = Tally()[_FIRST_FIELDS:]
    return json.dumps(
        {name: one[:_FIRST_FIELDS] if one[_FIRST_FIELDS:] == unused else one for name, one in tallies.items()}
    )
