"""What runs during the faults, and its checker. A checker asks the product nothing: it does its own arithmetic.

A workload has `source` for the app, `begin` and `end`, and `tally`, which counts what went wrong.
"""

import math
import time
from collections import Counter, defaultdict
from datetime import datetime, timezone

from celery_wheel import cron, every
from tests.chaos.rig import WATCHED

# Counts that are reported, and break no promise.
HARMLESS = {"expected", "repeated copies"}


class Workload:
    source = ""

    def begin(self, rig):
        self.rig = rig

    def end(self):
        self.ended_s = time.time()


class Occurrences(Workload):
    """Intervals and cron lines, judged by the messages that reach the broker."""

    task, queue = "watched", WATCHED

    def __init__(self, count=24):
        self._periods_s = [(1, 2, 3)[number % 3] for number in range(count)]

    def begin(self, rig):
        super().begin(rig)
        self._start_s = math.ceil(time.time()) + 2
        rig.wheel.schedules.put_many(
            {
                "name": f"{self.task} {number}",
                "task": self.task,
                "schedule": cron(f"*/{period_s} * * * * *") if number % 2 else every(seconds=period_s),
                "start_at": datetime.fromtimestamp(self._start_s, timezone.utc),
                "args": [number],
                "options": {"queue": self.queue},
                "missed": "all",
                "external": True,
            }
            for number, period_s in enumerate(self._periods_s)
        )

    def expected(self):
        """Each is a schedule's number and a due time in seconds."""
        return {
            (number, second)
            for number, period_s in enumerate(self._periods_s)
            for second in range(self._start_s, math.ceil(self.ended_s))
            if (second if number % 2 else second - self._start_s) % period_s == 0
        }

    def tally(self):
        seen = [((*one.args, one.due_at), one.id, one.arrived_at) for one in list(self.rig.watcher.messages)]
        return tally_of(self.expected(), [one for one in seen if one[0][1] < self.ended_s], "repeated copies")


def tally_of(expected, seen, repeats):
    """`seen` holds a key that ends in its due time, a task id, and when it was seen."""
    ids = defaultdict(set)
    for key, id, _ in seen:
        ids[key].add(id)
    return Counter(
        {
            "expected": len(expected),
            "lost": len(expected - ids.keys()),
            "invented": len(ids.keys() - expected),
            "early": sum(at_s < key[-1] for key, _, at_s in seen),
            "under two ids": sum(len(its) > 1 for its in ids.values()),
            repeats: len(seen) - len(ids),
        }
    )


class Fence(Workload):
    """Row locks and derived ids keep an occurrence single. What the fence adds is that only the owner commits."""

    def begin(self, rig):
        super().begin(rig)
        rig.audit_commits()

    def tally(self):
        return Counter({"committed by a former owner": len(self.rig.unfenced_commits())})


class Starts(Occurrences):
    """Judged by the log that the tasks themselves keep."""

    task, queue = "work", "celery"
    source = """
@app.task(name="work")
def work(number):
    record("started", number=number, due=work.request.headers["wheel_due_at"])
    time.sleep(0.02)
"""

    def tally(self):
        return tally_of(self.expected(), self._starts(), "started twice")

    def _starts(self):
        starts = [
            (
                (entry["number"], datetime.fromisoformat(entry["due"]).timestamp()),
                entry["task_id"],
                entry["at"],
            )
            for entry in self.rig.project.journal("started")
        ]
        return [start for start in starts if start[0][1] < self.ended_s]
