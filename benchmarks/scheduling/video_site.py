"""A video site's mixed load. Tasks sleep for their run time, as if they waited on another service."""

import math
import random
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

DAY_S = 86_400
SWITCHES_A_SECOND = 4
MEAN_RUNTIME_S = {"switch": 0.005, "push": 0.01, "report": 2.0}
# Of each cycle's flood of pushes against its reports: together, just after, and just before.
PUSH_OFFSETS_S = (0, 1, -1)


@dataclass(frozen=True)
class VideoSite:
    """Switches are due every second. Once a cycle come a flood of pushes and a batch of reports.

    Everything is due on a whole second, as with cron, so some switches share their instant with each flood.
    """

    start_s: int
    cycles: int
    cycle_s: int
    pushes: int
    reports: int

    def firings(self):
        """Each task's class, due time and run time. Every contender gets the same, in the same order."""
        due = [("switch", second) for second in range(self.cycles * self.cycle_s)] * SWITCHES_A_SECOND
        for cycle in range(self.cycles):
            second = cycle * self.cycle_s + 1
            due += [("report", second)] * self.reports
            due += [("push", second + PUSH_OFFSETS_S[cycle % len(PUSH_OFFSETS_S)])] * self.pushes
        chance = random.Random(0)
        chance.shuffle(due)
        # Log-normal: about one task in ten takes twice its class's mean, or longer.
        sigma = 0.8
        return [
            (
                kind,
                self.start_s + second,
                chance.lognormvariate(math.log(MEAN_RUNTIME_S[kind]) - sigma**2 / 2, sigma),
            )
            for kind, second in due
        ]

    def entries(self):
        for number, (kind, due_s, runtime_s) in enumerate(self.firings()):
            yield {
                "name": f"video-{number}",
                "task": kind,
                "args": [number, due_s, runtime_s],
                "schedule": DAY_S,
                "start_at": datetime.fromtimestamp(due_s, timezone.utc),
            }

    def store_in_redbeat(self, app):
        """RedBeat has no `start_at`, but an interval falls due one period after its last run."""
        from redbeat import RedBeatSchedulerEntry

        for entry in self.entries():
            last_run_at = entry.pop("start_at") - timedelta(seconds=DAY_S)
            RedBeatSchedulerEntry(**entry, last_run_at=last_run_at, app=app).save()
