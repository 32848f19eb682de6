"""Equal nodes and schedules with very uneven rates: how far the busiest node is above the mean."""

import random
import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timezone

from benchmarks.scheduling.contenders import Variant, Wheel
from benchmarks.scheduling.rowlock import RowLock
from benchmarks.scheduling.workloads import TASK
from tests.support import Watcher

# How many schedules have each period. The 30 quickest make over a third of the firings.
COUNTS = {0.25: 30, 1: 80, 5: 300, 60: 2000}
# Each window holds the same number of firings from every schedule but the slowest.
WINDOW_S = 10


@dataclass(frozen=True)
class Uneven:
    start_s: float

    def entries(self):
        rng = random.Random(0)
        periods_s = [period_s for period_s, count in COUNTS.items() for _ in range(count)]
        for number, period_s in enumerate(periods_s):
            start_at = datetime.fromtimestamp(self.start_s + rng.uniform(0, period_s), timezone.utc)
            yield {
                "name": f"uneven-{number}",
                "task": TASK,
                "schedule": period_s,
                "args": [number],
                "start_at": start_at,
            }


def run(bench):
    bench.warm_up("mariadb", "zookeeper")
    for nodes in bench.cases({"3 nodes": 3, "5 nodes": 5}).values():
        # Ours moves work only once it has measured an excess for some time.
        ours = measure(bench, Wheel, nodes, settle_s=bench.size(25, quick=2))
        theirs = measure(bench, RowLock, nodes, settle_s=2)
        bench.record(
            f"{nodes} nodes: busiest over the mean", ours, "%", peers={RowLock.name: theirs}, target="10%"
        )


def measure(bench, kind, nodes, settle_s):
    with bench.trial():
        contender = kind(bench, Variant(nodes=nodes))
        watcher = bench.enter(Watcher(contender.broker_url))
        contender.start()
        if kind is Wheel:
            program = (
                f"from {__name__} import Uneven; storing.in_wheel(app, {Uneven(time.time())!r}.entries())"
            )
            contender.project.python(program)
        else:
            contender.store(Uneven(time.time()))
        watcher.wait(1)
        time.sleep(settle_s)
        before = len(watcher.messages)
        time.sleep(bench.size(WINDOW_S, quick=2))
        # Celery names the sending process in each message.
        sent = Counter(message.headers["origin"] for message in watcher.messages[before:])
        contender.kill()
    return (max(sent.values()) / (sent.total() / nodes) - 1) * 100
