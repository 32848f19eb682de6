"""Measured figures, and how they compare: with a peer's, or across setups."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import median, median_low
from typing import Literal

OURS = "celery_wheel"


class AtLeast(float):
    """A measurement that was cut off: the true value is greater."""


class Median(float):
    """The middle one of several measurements, which remembers their `spread`: the least and the greatest."""

    @classmethod
    def of(cls, values):
        if len(values) == 1 or any(isinstance(value, AtLeast) for value in values):
            return median_low(values)
        middle = cls(median(values))
        middle.spread = min(values), max(values)
        return middle


@dataclass(frozen=True)
class Figure:
    work: str
    ours: float
    unit: str
    peers: dict[str, float] = field(default_factory=dict)
    better: Literal["lower", "higher"] = "lower"
    target: str = ""
    note: str = ""

    @property
    def values(self):
        return [(OURS, self.ours), *self.peers.items()]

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
        spread = " ({} to {})".format(*map(rounded, value.spread)) if isinstance(value, Median) else ""
        return f"{shown(value)} {self.unit}".strip() + spread


def medians_of(figures):
    """One figure for each work, of those that repeats of a benchmark recorded."""
    by_work = defaultdict(list)
    for figure in figures:
        by_work[figure.work].append(figure)
    return [
        replace(
            repeats[-1],
            ours=Median.of([one.ours for one in repeats]),
            peers={name: Median.of([one.peers[name] for one in repeats]) for name in repeats[-1].peers},
        )
        for repeats in by_work.values()
    ]


@dataclass(frozen=True)
class Grid:
    """Figures in one unit, by row and then by column. A row need not have every column."""

    title: str
    unit: str
    better: Literal["lower", "higher"] = "lower"
    rows: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def columns(self):
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    def put(self, row, column, value):
        self.rows.setdefault(row, {})[column] = value

    def texts(self, row):
        cells = self.rows[row]
        return [shown(cells[column]) if column in cells else "" for column in self.columns]

    def shortfalls(self, row):
        """How many times worse than the best of its row each figure is, or NaN where that is unknown."""
        values = [self.rows[row].get(column) or math.nan for column in self.columns]
        costs = [1 / value for value in values] if self.better == "higher" else values
        least = min((cost for cost in costs if cost > 0), default=math.nan)
        return [cost / least for cost in costs]


def shown(value):
    return f"{'> ' if isinstance(value, AtLeast) else ''}{rounded(value)}"


def rounded(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percentile(values, percent):
    """The smallest of `values` that `percent` of them do not exceed."""
    return sorted(values)[max(math.ceil(len(values) * percent / 100) - 1, 0)]
