"""What is lost, early or run twice: over 200 random faults, and over 200 warm restarts beside plain Celery."""

from collections import Counter, defaultdict

from tests.chaos.deploys import deploys
from tests.chaos.trial import KILLABLE_BROKERS, trial
from tests.chaos.workloads import HARMLESS
from tests.support import Ensemble, MariaDB

LABELS = {
    "Occurrences": "occurrences",
    "Starts": "tracked tasks",
    "Restarts": "acks_late tasks",
    "Delays": "delayed tasks",
    "Workflows": "workflow runs",
    "Reviews": "workflow runs with signals, maps and clean-ups",
    "Limited": "limited tasks",
    "Fence": "runs",
}


def run(bench):
    if brokers := bench.cases({f"faults on {name}": broker for name, broker in KILLABLE_BROKERS.items()}):
        random_faults(bench, brokers)
    for label, broker in bench.cases(
        {"deploys on Redis": "redis", "deploys on RabbitMQ": "rabbitmq"}
    ).items():
        warm_restarts(bench, label, broker)


def warm_restarts(bench, label, broker):
    size = {"restarts": bench.size(200, quick=8), "tasks": bench.size(100_000, quick=2000)}
    with bench.trial():
        plain = deploys(bench.project(), bench.broker(broker), None, **size)
    with bench.trial():
        ours = deploys(bench.project(), bench.broker(broker), bench.database(), **size)
    note = f"of {ours.pop('expected'):,}"
    for what, count in ours.items():
        peers = {"plain Celery": plain[what]} if what in plain and "succeeded" not in what else {}
        bench.record(f"{size['restarts']} {label}: {what}", count, "", peers=peers, target="0", note=note)


def random_faults(bench, brokers):
    faults, totals = bench.size(100, quick=3), defaultdict(Counter)
    for seed, broker in enumerate(brokers.values()):
        with bench.trial():
            databases = [bench.enter(MariaDB(durable=True)) for _ in range(2)]
            # The ensemble ticks quickly, so that a short session lets more takeovers fit into the run.
            servers = databases, bench.enter(broker()), bench.enter(Ensemble())
            for workload, tally in trial(bench.project(), *servers, faults=faults, seed=seed).items():
                totals[workload].update(tally)

    for workload, tally in totals.items():
        note = f"of {tally.pop('expected'):,}" if "expected" in tally else ""
        for what, count in tally.items():
            work = f"{faults * len(brokers)} faults, {LABELS.get(workload, workload)}: {what}"
            bench.record(work, count, "", target="" if what in HARMLESS else "0", note=note)
