"""Measuring several sides by turns, so that a drift in the machine's speed falls on all of them."""

from benchmarks.harness.figures import Median


def medians_by_turns(measure, sides, turns):
    """The median of `measure(side)` for each side, in their order."""
    rounds = [[measure(side) for side in sides] for _ in range(turns)]
    return [Median.of(figures) for figures in zip(*rounds, strict=True)]
