"""A workflow's graph, in the form that is stored."""

import json
from collections.abc import Mapping
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, NamedTuple, get_args

from celery_wheel.base.errors import InvalidError, suggest

MOST_STEPS = 500
LARGEST_GRAPH_BYTES = 256_000
# Steps that become ready together are written in one transaction, and each shard has a copy of its step.
MOST_RUNS = 200_000
LARGEST_COPIES_BYTES = 100_000_000
# With room for the HTTP task's reply, which grows as it is written as JSON.
LARGEST_RESULT_BYTES = 3_000_000
LARGEST_HANDOVER_BYTES = 8_000_000
PASS_IDS = "Pass ids, and let the tasks load the data."


When = Literal["succeeded", "failed", "always"]
WHENS: tuple[When, ...] = get_args(When)
# The name under which a mapped step's task, or its workflow, gets its element.
ITEM = "item"


class Step(NamedTuple):
    """One step of a stored graph. The fields without a default are stored in this order."""

    name: str
    # What its runs store as their task. A step that has none stores its workflow or its event here, with a prefix.
    task: str
    needs: tuple[str, ...]
    call: str
    policy: str
    rank: int
    shards: int | None
    wait_us: int
    # The need over whose result it is mapped.
    map: str | None = None
    when: When = "succeeded"
    workflow: str | None = None
    wait_for: str | None = None
    at_most_us: int | None = None

    @property
    def is_handler(self) -> bool:
        """Whether it can begin although a step that it needs has not succeeded."""
        return self.when != "succeeded"

    def to_stored(self) -> list[Any]:
        """Return its stored form, which the first release can read unless one of the later fields is used."""
        fields, defaults = self._asdict(), self._field_defaults
        later = {name: fields[name] for name, default in defaults.items() if fields[name] != default}
        return [value for name, value in fields.items() if name not in defaults] + ([later] if later else [])

    @classmethod
    def from_stored(cls, stored: list[Any]) -> "Step":
        *first, later = stored if isinstance(stored[-1], dict) else (*stored, {})
        step = cls(*first, **later)
        return step._replace(needs=tuple(step.needs))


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
                verb, keyword = ("maps", "map") if need == step.map else ("needs", "needs")
                raise InvalidError(
                    f"step {step.name!r} {verb} {need!r}, and there is no such step.{suggest(need, steps)}",
                    f"steps.{step.name}.{keyword}",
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
    text = json.dumps([step.to_stored() for step in ordered.values()], separators=(",", ":"))
    runs = sum(step.shards or 1 for step in steps.values())
    copies = sum((step.shards or 1) * len(json.dumps([step.call, step.needs])) for step in steps.values())
    for size, limit, excess, mend in (
        (len(text), LARGEST_GRAPH_BYTES, "its steps take {:,} bytes", PASS_IDS),
        (runs, MOST_RUNS, "its steps have {:,} shards in all", "Give each shard more to do."),
        (copies, LARGEST_COPIES_BYTES, "the copies for its shards take {:,} bytes", PASS_IDS),
    ):
        if size > limit:
            raise InvalidError(f"{excess.format(size)}, and the limit is {limit:,}. {mend}", "steps")
    return text


@lru_cache(maxsize=256)
def read_graph(text: str) -> Graph:
    return {step.name: step for step in map(Step.from_stored, json.loads(text))}


def ancestors(graph: Graph, name: str) -> list[str]:
    """List the steps that a step needs, directly or through others, in the graph's order."""
    found = set(graph[name].needs)
    for step in reversed(list(graph.values())):
        if step.name in found:
            found.update(step.needs)
    return [one for one in graph if one in found]


def final_steps(graph: Graph) -> list[str]:
    """List the steps whose results are the workflow's own: those that only handlers follow, and no handler."""
    ordinary = [step for step in graph.values() if not step.is_handler]
    needed = {need for step in ordinary for need in step.needs}
    return [step.name for step in ordinary if step.name not in needed]
