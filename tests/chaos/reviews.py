"""A workload of workflows that fan out, wait for a signal, run another workflow, fail and clean up."""

import math
import random
from collections import Counter
from contextlib import suppress
from functools import partial

from celery_wheel import ConflictError, StoreError
from tests.chaos.workloads import Calling

ELEMENTS = [0, 1, 2]
# Each step that must come to its end, with its element.
_OWED = [
    ("find", None),
    *(("each", item) for item in ELEMENTS),
    ("publish", None),
    ("undo", None),
    ("tidy", None),
]


class Reviews(Calling):
    """A client starts runs and signals each once, early or late. It repeats a call only if that has failed."""

    source = """
from celery_wheel import current_run

@app.task(name="review")
def review(number, item=None, approval=None, failures=None):
    fields = dict(number=number, step=current_run().step, item=item, worker=os.getppid())
    record("review started", approval=approval, failures=list(failures or ()), **fields)
    time.sleep(0.02)
    record("review ended", **fields)
    if fields["step"] == "break":
        raise ValueError("It is meant to fail.")
    return [0, 1, 2]
"""

    def begin(self, rig):
        super().begin(rig)
        step = {"task": "review", "external": True, "retries": 100, "backoff": 0}
        rig.wheel.workflows.put("publishing", {"publish": step})
        steps = {
            "find": step,
            "each": {**step, "map": "find"},
            "approval": {"wait_for": "approved", "at_most": "1h", "needs": ["each"]},
            "inner": {"workflow": "publishing", "needs": ["approval"]},
            "break": {**step, "needs": ["inner"], "retries": 0},
            "undo": {**step, "needs": ["break"], "when": "failed"},
            "tidy": {**step, "needs": ["undo"], "when": "always"},
        }
        rig.wheel.workflows.put("review", steps)
        self._started, self._unsignalled = 0, {}
        self.start_calling()

    def end(self):
        super().end()
        # The last call may have failed after it had started its run.
        self.insist(self._start_one)
        for number in list(self._unsignalled):
            self.insist(partial(self._signal, number))

    def call(self):
        rng = random.Random(0)
        while not self._ending.wait(1):
            with suppress(StoreError):
                self._start_one()
                for number in [one for one in self._unsignalled if rng.random() < 0.4]:
                    self._signal(number)

    def tally(self):
        journal = self.rig.project.journal
        ended = {(one["number"], one["step"], one["item"]) for one in journal("review ended")}
        whole = sum(all((number, *owed) in ended for owed in _OWED) for number in range(self._started))
        query = "SELECT state FROM celery_wheel_workflow_runs WHERE workflow = 'review'"
        states = [state for (state,) in self.rig.query(query)]
        tally = Counter(
            {
                "expected": self._started,
                "lost": self._started - min(states.count("failed"), whole),
                "invented": max(len(states) - self._started, 0),
                "handler or element started again while its worker lived": 0,
                "published without the data of its signal": 0,
                "handler started without the failure": 0,
            }
        )
        previous = {}
        for entry in journal("review started"):
            number, step, _ = key = entry["number"], entry["step"], entry["item"]
            if key in previous and self.rig.killed_s.get(previous[key], math.inf) > entry["at"]:
                tally["handler or element started again while its worker lived"] += 1
            previous[key] = entry["worker"]
            if step == "publish" and entry["approval"] != {"of": number}:
                tally["published without the data of its signal"] += 1
            if step in ("undo", "tidy") and entry["failures"] != ["break"]:
                tally["handler started without the failure"] += 1
        return tally

    def _start_one(self):
        run = self.rig.wheel.workflows.start("review", {"number": self._started}, key=str(self._started))
        self._unsignalled[self._started] = run.id
        self._started += 1

    def _signal(self, number):
        # A call that failed may have got through, and the run may have ended since.
        with suppress(ConflictError):
            self.rig.wheel.workflows.signal(self._unsignalled[number], "approved", {"of": number})
        del self._unsignalled[number]
