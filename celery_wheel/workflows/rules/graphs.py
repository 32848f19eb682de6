"""A workflow's graph, in the form that is stored."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from celery_wheel.base.errors import InvalidError, suggest

MOST_STEPS = 500
LARGEST_GRAPH_BYTES = 256_000
# Steps that become ready together are written in one transaction, and each shard has a copy of its step.
MOST_RUNS = 200_000
LARGEST_COPIES_BYTES = 100_000_000
# With room for the HTTP task's reply, which grows as it is written as JSON.
LARGEST_RESULT_BYTES = 3_000_000
LARGEST_HANDOVER_BYTES = 8_000_000
_PASS_IDS = "Pass ids, and let the tasks load the data."


class Step(NamedTuple):
    """One step of a stored graph. The order of these fields is the stored form."""

    name: str
    task: str
    needs: tuple[str, ...]
    call: str
    policy: str
    rank: int
    shards: int | None
    wait_us: int

    @property
    def size(self) -> int:
        return self.shards or 1

    @property
    def shard_numbers(self) -> Iterable[int | None]:
        return range(self.shards) if self.shards else (None,)


class WorkflowDraft(NamedTuple):
    """A checked workflow on its way into the store."""

    name: str
    graph: str
    group: str | None = None

    def in_group(self, group: str | None) -> "WorkflowDraft":
        return self._replace(group=group)


# Each step comes after those that it needs.
Graph = Mapping[str, Step]


def graph_text(steps: Graph) -> str:
    """Write a graph in its stored form. Raises `InvalidError` for one that could not run to its end."""
    for step in steps.values():
        for need in step.needs:
            if need not in steps:
                raise InvalidError(
                    f"step {step.name!r} needs {need!r}, and there is no such step.{suggest(need, steps)}",
                    f"steps.{step.name}.needs",
                )
    try:
        TopologicalSorter({name: step.needs for name, step in steps.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise InvalidError(
            f"its steps form a cycle: {' needs '.join(map(repr, cycle))}. Remove one of these needs.",
            f"steps.{cycle[0]}.needs",
        ) from None
    # Steps that are written in a possible order keep it, so that an exported graph reads back the same.
    ordered: dict[str, Step] = {}
    while len(ordered) < len(steps):
        for name, step in steps.items():
            if name not in ordered and all(need in ordered for need in step.needs):
                ordered[name] = step
    text = json.dumps(list(ordered.values()), separators=(",", ":"))
    runs = sum(step.size for step in steps.values())
    copies = sum(step.size * len(json.dumps([step.call, step.needs])) for step in steps.values())
    for size, limit, excess, mend in (
        (len(text), LARGEST_GRAPH_BYTES, "its steps take {:,} bytes", _PASS_IDS),
        (runs, MOST_RUNS, "its steps have {:,} shards in all", "Give each shard more to do."),
        (copies, LARGEST_COPIES_BYTES, "the copies for its shards take {:,} bytes", _PASS_IDS),
    ):
        if size > limit:
            raise InvalidError(f"{excess.format(size)}, and the limit is {limit:,}. {mend}", "steps")
    return text


@lru_cache(maxsize=256)
def read_graph(text: str) -> Graph:
    return {name: Step(name, task, tuple(needs), *rest) for name, task, needs, *rest in json.loads(text)}
