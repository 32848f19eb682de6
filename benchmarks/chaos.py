"""200 random faults over two databases, half with each broker: what is lost, early or started twice."""

from collections import Counter, defaultdict

from tests.chaos.trial import KILLABLE_BROKERS, trial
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
    brokers = bench.cases(KILLABLE_BROKERS)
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
