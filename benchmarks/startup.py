"""What being installed adds to every `celery` command."""

import statistics
import sys
import time

from benchmarks.harness import OURS

# Celery finds extensions through their entry points, so without ours it runs as if we were not installed.
_COMMAND = """
import importlib.metadata, sys
found = importlib.metadata.entry_points
importlib.metadata.entry_points = lambda **which: importlib.metadata.EntryPoints(
    point for point in found(**which) if not point.value.startswith({hidden!r})
)
sys.argv = ["celery", "--help"]
from celery.__main__ import main
main()
"""


def run(bench):
    project = bench.project()

    def help_ms(installed):
        began = time.perf_counter()
        done = project.execute(sys.executable, "-c", _COMMAND.format(hidden=() if installed else OURS))
        elapsed_ms = (time.perf_counter() - began) * 1000
        assert ("\n  wheel " in done.stdout) == installed, done.stdout
        return elapsed_ms

    help_ms(installed=True)  # Fills the caches.
    pairs = [(help_ms(installed=True), help_ms(installed=False)) for _ in range(bench.size(15, 2))]
    ours, plain = map(statistics.median, zip(*pairs, strict=True))
    added = statistics.median(with_us - without for with_us, without in pairs)
    bench.record("`celery --help`", ours, "ms", peers={"Celery alone": plain})
    bench.record("of which ours", added, "ms", target="30 ms", note=f"median of {len(pairs)} pairs")
