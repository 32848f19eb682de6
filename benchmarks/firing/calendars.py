"""10,000 different recurrence rules with holidays, due at once, beside as many different cron lines."""

from benchmarks.firing.burst import measure
from benchmarks.scheduling.contenders import Variant, Wheel


def run(bench):
    count = bench.size(10_000, quick=50)
    lines_ms, rules_ms = (
        measure(bench, Wheel, Variant(zones=50, rules=rules), count)[0] for rules in (False, True)
    )
    bench.record(
        f"{count:,} different rules with holidays",
        rules_ms,
        "ms",
        peers={"cron lines": lines_ms},
        target="0.5x",
    )
