"""A burst and a steady load with one thing changed at a time: database, broker, arguments, network, nodes."""

from benchmarks.firing import burst, steady
from benchmarks.harness import percentile
from benchmarks.scheduling.contenders import Variant, Wheel

VARIANTS = {
    "MariaDB and Redis": Variant(),
    "SQLite": Variant(database="sqlite"),
    "PostgreSQL": Variant(database="postgresql"),
    "RabbitMQ": Variant(broker="rabbitmq"),
    "10 KB arguments": Variant(argument_bytes=10_000),
    "different cron lines over 50 zones": Variant(zones=50),
    "a Redis result backend": Variant(result_backend=True),
    "task events on": Variant(events=True),
    "5 ms to SQL and broker": Variant(latency_s=0.005),
    "two nodes": Variant(nodes=2),
}


def run(bench):
    count = bench.size(10_000, quick=50)
    for label, variant in bench.cases(VARIANTS).items():
        burst.compare(bench, f"{count:,} at once, {label}", count, variant)
        if variant.zones:
            continue  # A steady load is made of intervals, which have no zone.
        with bench.trial():
            wheel = Wheel(bench, variant)
            wheel.start()
            lateness_ms = steady.measure(bench, wheel, duration_s=bench.size(4, quick=1))
        assert min(lateness_ms) >= 0, f"{label}: a firing was early"
        bench.record(
            f"{steady.rate(bench):,} a second, {label}", percentile(lateness_ms, 99), "ms late at p99"
        )
