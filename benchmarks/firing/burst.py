"""Crontab entries due at one instant: the time until the last is in the broker."""

import math
import time

from benchmarks.harness import AtLeast
from benchmarks.scheduling.arrivals import Arrivals, sleep_until
from benchmarks.scheduling.contenders import TRACERS, Beat, DjangoBeat, RedBeat, Variant, Wheel
from benchmarks.scheduling.workloads import Burst

# Celery beat and django-celery-beat would take many minutes over 10,000.
CUT_OFF_S = {Wheel: 120, RedBeat: 40, Beat: 10, DjangoBeat: 10}


def run(bench):
    kinds = {
        "Redis": (Variant(), [RedBeat, Beat, DjangoBeat], "50x RedBeat"),
        "a publish receiver": (Variant(receiver=True), [RedBeat], "4x"),
        "RabbitMQ, ours confirmed": (Variant(broker="rabbitmq"), [RedBeat], "12x"),
    }
    cases = {
        f"{count:,} at once, {label}": (count, *kind)
        for label, kind in kinds.items()
        for count in bench.size([1000, 10_000], quick=[50])
    }
    traced = bench.size(2000, quick=50)
    for tracer in TRACERS:
        cases[f"{traced:,} at once, traced by {tracer}"] = (traced, Variant(tracer=tracer), [RedBeat], "50x")
    heavy = bench.size(10_000, quick=50)
    cases[f"{heavy:,} at once, 10 KB of arguments"] = (heavy, Variant(argument_bytes=10_000), [], "600 ms")
    largest = bench.size(100_000, quick=400)
    for count, target in ((largest // 4, ""), (largest // 2, ""), (largest, "1,500 ms")):
        cases[f"{count:,} at once, one node"] = (count, Variant(), [], target)
    cases[f"{largest:,} at once, two nodes"] = (largest, Variant(nodes=2))
    for work, case in bench.cases(cases).items():
        compare(bench, work, *case)


def compare(bench, work, count, variant, peers=(), target=""):
    results = {contender: measure(bench, contender, variant, count) for contender in [Wheel, *peers]}
    notes = [
        f"{contender.name} had sent {sent:,} when cut off"
        for contender, (_, sent) in results.items()
        if sent < count
    ]
    bench.record(
        work,
        results[Wheel][0],
        "ms",
        peers={peer.name: results[peer][0] for peer in peers},
        target=target,
        note="; ".join(notes),
    )


def measure(bench, contender_class, variant, count):
    """Milliseconds from the due instant to the last arrival, and how many arrived."""
    # Each scheduler is up this long beforehand, so that its start is no part of the burst.
    settle_s = variant.nodes + contender_class.settle_s(count * (1 + variant.argument_bytes / 10_000))
    setup_s = contender_class.setup_s + count * contender_class.setup_per_entry_s * (
        1 + variant.argument_bytes / 4000
    )
    bench.warm_up(variant.database, variant.broker, "zookeeper")
    while True:
        with bench.trial():
            began_s = time.time()
            due_s = math.ceil(began_s + setup_s + settle_s)
            contender = contender_class(bench, variant, minute_starts_at_s=due_s)
            contender.store(Burst(count, due_s, variant.argument_bytes, variant.zones, variant.rules))
            contender.start()
            if time.time() + settle_s <= due_s:
                return _time_burst(contender, count, due_s)
            setup_s = (time.time() - began_s) * 1.3
            print(f"  ({contender.name} was not ready in time; again, allowing {setup_s:.0f} s)", flush=True)


def _time_burst(contender, count, due_s):
    cut_off_s = CUT_OFF_S[type(contender)]
    with Arrivals(contender.broker_url) as arrivals:
        sleep_until(due_s - 0.2)
        arrivals.watch(due_s + cut_off_s, count)
        contender.kill()
        messages = arrivals.messages()
    entries = [args[0] for _, args in messages]
    times_s = arrivals.times_s
    assert times_s, f"{contender.name} sent nothing:\n{contender.logs()}"
    assert times_s[0] >= due_s, f"{contender.name} sent {due_s - times_s[0]:.4f} s early"
    assert len(set(entries)) == len(entries), f"{contender.name} sent an entry twice"
    if tracer := contender.variant.tracer:
        traces = {headers[TRACERS[tracer][0]] for headers, _ in messages}
        assert len(traces) == len(messages), f"{contender.name}'s messages do not each have a trace"
    if len(times_s) < count:
        return AtLeast(cut_off_s * 1000), len(times_s)
    return (times_s[-1] - due_s) * 1000, count
