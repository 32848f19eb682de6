"""What being installed adds to every `celery` command."""

import statistics
import sys
import time

from benchmarks.harness import OURS

# Celery finds extensions through their entry points, so without ours it runs as if we were not installed.
_COMMAND = """
import importlib.metadata as metadata, sys, time
found, load = metadata.entry_points, metadata.EntryPoint.load
metadata.entry_points = lambda **which: metadata.EntryPoints(
    point for point in found(**which) if {installed} or not point.value.startswith({ours!r})
)

def timed_load(point):
    began = time.perf_counter()
    loaded = load(point)
    if point.value.startswith({ours!r}):
        print((time.perf_counter() - began) * 1000, file=sys.stderr)
    return loaded

metadata.EntryPoint.load = timed_load
sys.argv = ["celery", "--help"]
from celery.__main__ import main
main()
"""


def run(bench):
    project = bench.project()

    def help_ms(installed):
        """The whole command, and the loading of our entry point within it."""
        began = time.perf_counter()
        done = project.execute(sys.executable, "-c", _COMMAND.format(installed=installed, ours=OURS))
        elapsed_ms = (time.perf_counter() - began) * 1000
        assert ("\n  wheel " in done.stdout) == bool(done.stderr) == installed, done
        return elapsed_ms, float(done.stderr or 0)

    help_ms(installed=True)  # Fills the caches.
    rounds = [(*help_ms(installed=True), help_ms(installed=False)[0]) for _ in range(bench.size(15, 2))]
    whole, loading, plain = map(statistics.median, zip(*rounds, strict=True))
    bench.record("`celery --help`", whole, "ms", peers={"Celery alone": plain})
    # Two whole commands differ by more than this from one time to the next, so their difference says nothing.
    bench.record("of which loading ours", loading, "ms", target="30 ms", note=f"median of {len(rounds)}")
