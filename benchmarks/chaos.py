"""200 random faults, half with each broker: what is lost, early, under two ids or started twice."""

from collections import Counter, defaultdict

from tests.chaos.trial import trial
from tests.chaos.workloads import HARMLESS
from tests.support import Ensemble, MariaDB

LABELS = {
    "Occurrences": "occurrences",
    "Starts": "tracked tasks",
    "Restarts": "acks_late tasks",
    "Delays": "delayed tasks",
    "Workflows": "workflow runs",
    "Fence": "runs",
}


def run(bench):
    brokers = bench.cases({"Redis": "redis", "RabbitMQ": "rabbitmq"})
    faults, totals = bench.size(100, quick=3), defaultdict(Counter)
    for seed, broker in enumerate(brokers.values()):
        with bench.trial():
            # The ensemble ticks quickly, so that a short session lets more takeovers fit into the run.
            servers = [bench.enter(MariaDB(durable=True))], bench.broker(broker), bench.enter(Ensemble())
            for workload, tally in trial(bench.project(), *servers, faults=faults, seed=seed).items():
                totals[workload].update(tally)

    for workload, tally in totals.items():
        note = f"of {tally.pop('expected'):,}" if "expected" in tally else ""
        for what, count in tally.items():
            work = f"{faults * len(brokers)} faults, {LABELS.get(workload, workload)}: {what}"
            bench.record(work, count, "", target="" if what in HARMLESS else "0", note=note)
