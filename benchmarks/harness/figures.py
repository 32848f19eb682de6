"""A measured figure, and how it compares with a peer's."""

import math
from dataclasses import dataclass, field
from typing import Literal

OURS = "celery_wheel"


class AtLeast(float):
    """A measurement that was cut off: the true value is greater."""


@dataclass(frozen=True)
class Figure:
    work: str
    ours: float
    unit: str
    peers: dict[str, float] = field(default_factory=dict)
    better: Literal["lower", "higher"] = "lower"
    target: str = ""
    note: str = ""

    def ratio(self, peer):
        """How many times better than the peer we are, as text. Under 1, we lose."""
        above, below = self.peers[peer], self.ours
        if self.better == "higher":
            above, below = below, above
        if below <= 0 or (isinstance(above, AtLeast) and isinstance(below, AtLeast)):
            return ""
        bound = "> " if isinstance(above, AtLeast) else "< " if isinstance(below, AtLeast) else ""
        return f"{bound}{rounded(above / below)}x"

    def show(self, value):
        return f"{'> ' if isinstance(value, AtLeast) else ''}{rounded(value)} {self.unit}".strip()


def rounded(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percentile(values, percent):
    """The smallest of `values` that `percent` of them do not exceed."""
    return sorted(values)[max(math.ceil(len(values) * percent / 100) - 1, 0)]
