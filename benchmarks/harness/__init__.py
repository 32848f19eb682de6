"""What a benchmark is written with."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import OURS, AtLeast, percentile

__all__ = ["OURS", "AtLeast", "Bench", "percentile"]
