"""Tasks under two limits at once during the faults, and their checker."""

import itertools
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from contextlib import suppress

from celery_wheel import StoreError
from tests.chaos.workloads import Calling

CUSTOMERS, AT_ONCE, RATE = 3, 2, 6


class Limited(Calling):
    """A client sends more than the limits allow, as delays and as plain tasks. No key may be left stuck."""

    source = f"""
app.conf.wheel_limits = {{
    "each": {{"tasks": "limited", "concurrency": 1, "per": "customer"}},
    "all": {{"tasks": "limited", "concurrency": {AT_ONCE}, "rate": "{RATE}/s", "fair_by": "customer"}},
}}

@app.task(name="limited", acks_late=True)
def limited(number, customer):
    fields = dict(number=number, customer=customer, worker=os.getppid())
    record("limited started", **fields)
    time.sleep(0.05)
    record("limited ended", **fields)
"""

    def begin(self, rig):
        super().begin(rig)
        self._accepted = set()
        self.start_calling()

    def call(self):
        wheel = self.rig.wheel
        for burst in itertools.count():
            for number in range(6 * burst, 6 * burst + 6):
                signature = wheel.app.signature("limited", [number, number % CUSTOMERS])
                # As in Celery, a plain task can go down with a worker or the broker. It is owed once it has a run.
                if number % 2 and not self.rig.broker:
                    signature.delay()
                    continue
                with suppress(StoreError):
                    wheel.delay(signature)
                    self._accepted.add(number)
            if self._ending.wait(2):
                return

    def tally(self):
        entries = [one for one in self.rig.project.journal() if one["event"].startswith("limited ")]
        ended = {one["number"] for one in entries if one["event"] == "limited ended"}
        stuck = self.rig.query(
            "SELECT digest FROM celery_wheel_limit_keys WHERE running OR reserved OR waiting"
        )
        unfinished = self.rig.query(
            "SELECT id FROM celery_wheel_runs WHERE task = 'limited' AND state != 'succeeded'"
        )
        # A key that is still in use counts as lost work, so that the trial waits for it.
        lost = len(self._accepted - ended) + len(unfinished) + len(stuck)
        return Counter(
            {"expected": len(self._accepted), "lost": lost, **excesses(entries, self.rig.killed_s)}
        )


def excesses(entries, killed_s):
    """Count the starts that broke a limit. A task whose worker was killed has ended then."""
    over_key = over_all = 0
    running, starts_s = {}, []
    for entry in sorted(entries, key=lambda one: one["at"]):
        running.pop(entry["pid"], None)
        if entry["event"] == "limited started":
            alive = defaultdict(int)
            for other in running.values():
                alive[other["customer"]] += killed_s.get(other["worker"], math.inf) > entry["at"]
            over_key += alive[entry["customer"]] >= 1
            over_all += sum(alive.values()) >= AT_ONCE
            running[entry["pid"]] = entry
            starts_s.append(entry["at"])
    # A task's first line can come long after its start was counted, but only for as many as may run at once.
    over_rate = sum(
        bisect_left(starts_s, at_s + span_s) - first > RATE * span_s + AT_ONCE
        for first, at_s in enumerate(starts_s)
        for span_s in (1, 5)
    )
    return {"two of a key at once": over_key, "over the concurrency": over_all, "over the rate": over_rate}
