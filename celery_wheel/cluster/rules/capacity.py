"""What a node reports, and how much work that makes it good for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from celery_wheel.base.resources import Resources

_CUT_AFTER_S, _CUT = 10.0, 0.6
_RAISE_AFTER_S, _RAISE = 30.0, 1.25
_LEAST_ALLOWANCE = 0.05


@dataclass(frozen=True)
class NodeReport:
    """What a member tells the leader about itself."""

    weight: float = 1.0
    resources: Resources = field(default_factory=Resources)
    rate: float = 0.0
    """Firings a second, lately."""
    lateness_s: float = 0.0
    loads: Mapping[int, float] = field(default_factory=dict)
    """All of `LoadMeter.rates`."""
    able: bool = True
    """False while the node cannot reach SQL or the broker, is stuck, or is stopping."""

    def __post_init__(self) -> None:
        if not (0 < self.capacity < math.inf and all(0 <= load < math.inf for load in self.loads.values())):
            raise ValueError("A report needs a weight and CPUs above zero, and loads of zero or more.")

    @property
    def capacity(self) -> float:
        return self.weight * self._cores

    @property
    def busy(self) -> float:
        """The share in use of the CPU that the node could use."""
        return self.resources.process_cpu / self._cores

    @property
    def strain(self) -> float:
        """How hard pressed the node is. Above 1, it is short of CPU or memory."""
        return max(self.resources.cpu_wait / 0.2, self.busy / 0.85, (self.resources.memory - 0.8) / 0.15)

    @property
    def calm(self) -> bool:
        """Whether one raise of its allowance could not strain it. The gap to `strain` stops swings."""
        return self.resources.cpu_wait < 0.05 and self.busy < 0.55 and self.resources.memory < 0.9

    @property
    def _cores(self) -> float:
        return min(self.resources.cpus, 1.0)  # A node is one Python process.


@dataclass(frozen=True)
class StrainHistory:
    """What the leader remembers of a node's strain, and the allowance that follows from it."""

    allowance: float = 1.0
    """The part of its capacity that the node is given work for."""
    strained_s: float = 0.0
    calm_s: float = 0.0

    def after(self, report: NodeReport, elapsed_s: float, can_shed: bool) -> "StrainHistory":
        """Cut the allowance quickly under lasting strain, and raise it slowly in lasting calm."""
        strained = can_shed and report.strain > 1
        recovering = report.calm and self.allowance < 1
        strained_s = max(0.0, self.strained_s + (elapsed_s if strained else -elapsed_s))
        calm_s = max(0.0, self.calm_s + (elapsed_s if recovering else -elapsed_s))
        if strained_s >= _CUT_AFTER_S:
            return StrainHistory(max(self.allowance * _CUT, _LEAST_ALLOWANCE))
        if calm_s >= _RAISE_AFTER_S:
            return StrainHistory(min(self.allowance * _RAISE, 1.0))
        return replace(self, strained_s=strained_s, calm_s=calm_s)


def loads_differ(old: Mapping[int, float], new: Mapping[int, float]) -> bool:
    change = sum(abs(new.get(partition, 0) - old.get(partition, 0)) for partition in {*old, *new})
    return change > 0.02 * sum(old.values())


def is_news(old: NodeReport, new: NodeReport) -> bool:
    """Whether the leader might decide otherwise on the new report."""
    return (
        (old.able, old.capacity, old.calm, old.strain > 1)
        != (new.able, new.capacity, new.calm, new.strain > 1)
        or abs(old.strain - new.strain) > 0.25
        or loads_differ(old.loads, new.loads)
    )
