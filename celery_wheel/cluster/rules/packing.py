"""Spreads partitions over nodes in proportion to their capacity, with few moves."""

from collections.abc import Collection, Mapping, Sequence

from celery_wheel.base.ids import PARTITIONS

# Nodes whose levels are this close are not worth a move.
_EVEN = 0.01


class Packing:
    """Changes `owners` in place, and only for the `movable` partitions, whose costs must be above zero."""

    def __init__(
        self,
        owners: dict[int, str],
        costs: Sequence[float],
        movable: Collection[int],
        capacities: Mapping[str, float],
    ) -> None:
        self._owners, self._costs, self._movable = owners, costs, frozenset(movable)
        whole = sum(capacities.values())
        self._shares = {node: capacities[node] / whole for node in sorted(capacities)}
        self._total = sum(costs) or 1.0
        self._held: dict[str, set[int]] = {node: set() for node in self._shares}
        self.carried = dict.fromkeys(self._shares, 0.0)
        for partition, node in owners.items():
            if node in self._held:
                self._held[node].add(partition)
                self.carried[node] += costs[partition]

    def fair(self, node: str) -> float:
        return self._total * self._shares[node]

    def level(self, node: str, extra: float = 0.0) -> float:
        """Return what the node carries, where 1 is its fair share."""
        return (self.carried[node] + extra) / self.fair(node)

    def adopt(self) -> None:
        """Place the partitions that have no owner, heaviest first."""
        for partition in sorted(self._movable - self._owners.keys(), key=lambda p: (-self._costs[p], p)):
            cost = self._costs[partition]
            self._give(partition, min(self._shares, key=lambda node: self.level(node, cost)))

    def shift(self, donors: Collection[str], receivers: Collection[str]) -> None:
        """Move work from those donors that are above their share to those receivers that are below theirs."""
        waiting = sorted(receivers)
        for _ in range(2 * PARTITIONS + len(waiting)):
            receiver = min(waiting, key=self.level, default=None)
            if receiver is None or self.level(receiver) >= 1:
                return
            floor = max(1, self.level(receiver) + _EVEN)
            above = sorted((-level, node) for node in donors if (level := self.level(node)) > floor)
            if not any(self._relieve(donor, receiver) for _, donor in above):
                waiting.remove(receiver)

    def _relieve(self, donor: str, receiver: str) -> bool:
        costs = self._costs
        wanted = min(self.carried[donor] - self.fair(donor), self.fair(receiver) - self.carried[receiver])
        # Anything as heavy as this would leave the receiver where the donor is now.
        limit = (self.level(donor) - self.level(receiver)) * self.fair(receiver) * 0.999
        # Counts are evened out as well, because a rare burst that no meter has seen falls on all alike.
        ideal = wanted / max(1.0, min(self._surplus(donor), -self._surplus(receiver)))
        offered = sorted(self._held[donor] & self._movable)
        fitting = (p for p in offered if costs[p] < limit)
        single = min(fitting, key=lambda p: abs(costs[p] - ideal), default=None)
        relief = 0.0 if single is None else costs[single]
        if relief < ideal / 4 and (swap := self._swap(offered, receiver, wanted, relief, limit)):
            self._give(swap[0], receiver)
            self._give(swap[1], donor)
        elif single is not None:
            self._give(single, receiver)
        else:
            return False
        return True

    def _swap(
        self, offered: list[int], receiver: str, wanted: float, least: float, limit: float
    ) -> tuple[int, int] | None:
        """Find two partitions whose exchange shifts about what is wanted, when no single one does."""
        costs = self._costs
        least = max(least, wanted / 4)
        returned = self._held[receiver] & self._movable
        pairs = [
            (abs(costs[out] - costs[back] - wanted), out, back)
            for out in offered
            if costs[out] > least
            for back in returned
            if least < costs[out] - costs[back] < limit
        ]
        return min(pairs)[1:] if pairs else None

    def _surplus(self, node: str) -> float:
        return len(self._held[node]) - PARTITIONS * self._shares[node]

    def _give(self, partition: int, node: str) -> None:
        if (former := self._owners.get(partition)) is not None:
            self._held[former].remove(partition)
            self.carried[former] -= self._costs[partition]
        self._owners[partition] = node
        self._held[node].add(partition)
        self.carried[node] += self._costs[partition]
