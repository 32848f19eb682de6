"""The leader's decision: which node should own each partition."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from celery_wheel.base.ids import PARTITIONS
from celery_wheel.cluster.rules.capacity import NodeReport, StrainHistory
from celery_wheel.cluster.rules.load import WINDOW_S
from celery_wheel.cluster.rules.packing import Packing

# Work moves between settled nodes only when one has been this far over its share for this long, and when
# the move takes at least this much off it. Reports of one burst arrive seconds apart.
_TOLERANCE = 0.06
REBALANCE_AFTER_S = 8.0
_LEAST_GAIN = 0.03
_ONE_EACH = (1.0,) * PARTITIONS


@dataclass(frozen=True)
class Assignment:
    """The owners, and all that the next decision needs to remember, whichever node makes it."""

    partitions: Mapping[str, frozenset[int]] = field(default_factory=dict)
    members: frozenset[str] = frozenset()
    able: frozenset[str] = frozenset()
    standings: Mapping[str, StrainHistory] = field(default_factory=dict)
    """The history of each member that has been able. The name is a key of the stored JSON."""
    loads: Mapping[int, float] = field(default_factory=dict)
    inherited: Mapping[int, float] = field(default_factory=dict)
    """The part of `loads` that nodes which have left measured. It fades as their successors measure."""
    inherited_s: float = 0.0
    uneven_s: float = 0.0

    @property
    def owners(self) -> dict[int, str]:
        return {partition: node for node, held in self.partitions.items() for partition in held}


def by_node(owners: Mapping[int, str]) -> dict[str, frozenset[int]]:
    held: dict[str, set[int]] = {}
    for partition, node in owners.items():
        held.setdefault(node, set()).add(partition)
    return {node: frozenset(held[node]) for node in sorted(held)}


def assign(
    previous: Assignment,
    reports: Mapping[str, NodeReport],
    elapsed_s: float = 0.0,
    awaited: Collection[str] = (),
    rebalance_after_s: float = REBALANCE_AFTER_S,
) -> Assignment:
    """Decide again, `elapsed_s` after the previous decision, from the report of every member.

    `awaited` nodes are absent but expected back. They keep their partitions, and nothing is rebalanced.
    """
    able = {node: report for node, report in reports.items() if report.able}
    state = _with_loads(previous, reports, elapsed_s)
    state = replace(state, members=frozenset(reports), able=frozenset(able), uneven_s=0.0)
    state = _with_standings(state, able, elapsed_s)
    if not able:
        return state

    loads = [state.loads.get(partition, 0.0) for partition in range(PARTITIONS)]
    capacities = {node: report.capacity * state.standings[node].allowance for node, report in able.items()}
    kept = {p: n for p, n in previous.owners.items() if 0 <= p < PARTITIONS and (n in able or n in awaited)}
    # A node that comes back from being unable is no newcomer: it waits, in case it fails again.
    newcomers = () if awaited else able.keys() - previous.standings.keys() - previous.partitions.keys()
    owners = _spread(kept, loads, capacities, able, newcomers)
    if not awaited and (even := _rebalanced(owners, loads, capacities)) != owners:
        if previous.uneven_s + elapsed_s >= rebalance_after_s:
            owners = even
        else:
            state = replace(state, uneven_s=previous.uneven_s + elapsed_s)
    return replace(state, partitions=by_node(owners))


def _with_loads(state: Assignment, reports: Mapping[str, NodeReport], elapsed_s: float) -> Assignment:
    loads: dict[int, float] = {}
    for node in sorted(reports):
        for partition, load in reports[node].loads.items():
            loads[partition] = loads.get(partition, 0.0) + load
    if reports.keys() != state.members:
        left_s = float(WINDOW_S)
        inherited = {p: gap for p, load in state.loads.items() if (gap := load - loads.get(p, 0.0)) > 0}
    else:
        left_s = max(state.inherited_s - elapsed_s, 0.0)
        inherited = {p: load * left_s / state.inherited_s for p, load in state.inherited.items() if left_s}
    for partition, load in inherited.items():
        loads[partition] = loads.get(partition, 0.0) + load
    return replace(state, loads=loads, inherited=inherited, inherited_s=left_s if inherited else 0.0)


def _with_standings(state: Assignment, able: Mapping[str, NodeReport], elapsed_s: float) -> Assignment:
    standings = {node: history for node, history in state.standings.items() if node in state.members}
    least_strain = min((report.strain for report in able.values()), default=0.0)
    for node, report in able.items():
        held = [state.loads.get(partition, 0.0) for partition in state.partitions.get(node, ())]
        # One partition that fills a node would fill the next one too.
        indivisible = report.busy > 0.85 and max(held, default=0.0) > sum(held) / 2
        can_shed = least_strain < min(report.strain / 2, 1) and not indivisible
        standings[node] = standings.get(node, StrainHistory()).after(report, elapsed_s, can_shed)
    return replace(state, standings=standings)


def _spread(
    before: Mapping[int, str],
    loads: Sequence[float],
    capacities: Mapping[str, float],
    donors: Collection[str],
    receivers: Collection[str],
) -> dict[int, str]:
    """Even out load with the partitions that have some, and then counts with the others."""
    owners = dict(before)
    loaded = {partition for partition, load in enumerate(loads) if load > 0}
    for costs, movable in ((loads, loaded), (_ONE_EACH, set(range(PARTITIONS)) - loaded)):
        packing = Packing(owners, costs, movable, capacities)
        packing.adopt()
        packing.shift(donors, receivers)
    return owners


def _rebalanced(
    owners: dict[int, str], loads: Sequence[float], capacities: Mapping[str, float]
) -> dict[int, str]:
    """Employ idle nodes, or else relieve those that carry more than chance explains, and no others."""
    nodes = capacities.keys()
    if (employed := _spread(owners, loads, capacities, nodes, nodes - set(owners.values()))) != owners:
        return employed
    even = _spread(owners, loads, capacities, nodes, nodes)
    # Counts matter only as far as partitions without load can mend them.
    recounted = owners | {partition: node for partition, node in even.items() if not loads[partition]}
    overloaded = set()
    for costs, outcome in ((loads, even), (_ONE_EACH, recounted)):
        old, new = Packing(owners, costs, (), capacities), Packing(outcome, costs, (), capacities)
        for node, carried in old.carried.items():
            # Two standard deviations of a count of firings, or one partition.
            chance = 2 * math.sqrt(carried / WINDOW_S) if costs is loads else 1
            enough = max(chance, _LEAST_GAIN * old.fair(node))
            if old.level(node) > 1 + _TOLERANCE and carried - new.carried[node] > enough:
                overloaded.add(node)
    return _spread(owners, loads, capacities, overloaded, nodes) if overloaded else owners
