"""Checks workflows that have other workflows as steps."""

from collections.abc import Collection, Iterable, Mapping

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.workflows.rules.graphs import read_graph

# A workflow that is started by itself is the first level.
MOST_LEVELS = 5


def children_of(graph: str) -> dict[str, str]:
    """Return the name of each workflow in a stored graph, with the first step that runs it."""
    return {step.workflow: step.name for step in reversed(list(read_graph(graph).values())) if step.workflow}


def check_children_exist(name: str, graph: str, known: Collection[str]) -> None:
    """Raise `InvalidError` if a step runs a workflow that is not among the known ones."""
    for child, step in children_of(graph).items():
        if child not in known:
            raise InvalidError(
                f"Workflow {name!r}: step {step!r}: there is no workflow {child!r}.{suggest(child, known)}",
                f"steps.{step}.workflow",
            )


def check_nesting(graphs: Mapping[str, str], changed: Iterable[str]) -> None:
    """Raise `InvalidError` if one of the changed workflows contains itself, or makes any too deep."""
    longest: dict[str, list[str]] = {}

    def longest_chain(name: str, above: list[str]) -> list[str]:
        if name in above or len(above) + len(longest.get(name, [name])) > MOST_LEVELS:
            raise _refusal(graphs, [*above, *longest.get(name, [name])])
        if name not in longest:
            children = children_of(graphs[name]) if name in graphs else {}
            chains = [longest_chain(child, [*above, name]) for child in children]
            longest[name] = [name, *max(chains, key=len, default=list[str]())]
        return longest[name]

    # The changed ones go first, so that the error is about one of them where it can be.
    for name in (*changed, *graphs):
        longest_chain(name, [])


def _refusal(graphs: Mapping[str, str], chain: list[str]) -> InvalidError:
    *above, last = chain
    problem = f"it has more than {MOST_LEVELS} levels of workflows, which is the limit"
    if last in above:
        chain, problem = chain[above.index(last) :], "it contains itself"
    return InvalidError(
        f"Workflow {chain[0]!r}: {problem}: {' runs '.join(map(repr, chain))}.",
        f"steps.{children_of(graphs[chain[0]])[chain[1]]}.workflow",
    )
