"""What runs during the faults, and its checker. A checker asks the product nothing: it does its own arithmetic.

A workload has `source` for the app, `begin` and `end`, and `tally`, which counts what went wrong.
"""

import itertools
import math
import random
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime, timezone

from celery_wheel import StoreError, cron, every
from tests.chaos.rig import WATCHED
from tests.support import wait_for

# Counts that are reported, and break no promise.
HARMLESS = {
    "expected",
    "repeated copies",
    "killed as it began, and reported lost",
    "ended again after a kill",
    "killed before its acknowledgement, and started again",
}
# The longest that a worker which is not stalled takes to get a started task's acknowledgement to the broker.
_ACKNOWLEDGING_S = 0.25
_STATES = "SELECT state FROM celery_wheel_workflow_runs WHERE workflow = '{}'"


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
        self._stored_s = time.time()

    def counts(self, key):
        """A schedule owes nothing from before it was stored, which on a busy machine is after its start."""
        return key[1] < self.ended_s and not self._start_s <= key[1] <= self._stored_s

    def expected(self):
        """Each is a schedule's number and a due time in seconds."""
        return {
            (number, second)
            for number, period_s in enumerate(self._periods_s)
            for second in range(self._start_s, math.ceil(self.ended_s))
            if (second if number % 2 else second - self._start_s) % period_s == 0
            and self.counts((number, second))
        }

    def tally(self):
        seen = [((*one.args, one.due_at), one.id, one.arrived_at) for one in list(self.rig.watcher.messages)]
        return tally_of(self.expected(), [one for one in seen if self.counts(one[0])], "repeated copies")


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


def _task_source(name, **options):
    return f"""
@app.task(name={name!r}, bind=True, **{options!r})
def {name}(task, number):
    fields = dict(number=number, due=task.request.headers["wheel_due_at"], worker=os.getppid())
    record("{name} started", **fields)
    time.sleep(0.05)
    record("{name} ended", **fields)
"""


class Logged(Workload):
    """Judged by the log that the tasks themselves keep."""

    task = None

    def logged(self, event):
        entries = self.rig.project.journal(f"{self.task} {event}")
        keyed = [((one["number"], datetime.fromisoformat(one["due"]).timestamp()), one) for one in entries]
        return [(key, entry) for key, entry in keyed if self.counts(key)]

    def last_active_s(self, worker):
        """When a worker last started any task. It may have stalled from then until it was killed."""
        entries = self.rig.project.journal()
        return max(one["at"] for one in entries if one.get("worker") == worker and "started" in one["event"])

    def tally(self):
        starts, expected = self.logged("started"), self.expected()
        tally = tally_of(expected, [(key, one["task_id"], one["at"]) for key, one in starts], "started twice")
        # As in Celery, the broker delivers a message again unless its acknowledgement had arrived.
        previous, unacknowledged = {}, 0
        for key, entry in starts:
            if before := previous.get(key):
                killed_s = self.rig.killed_s.get(before["worker"], math.inf)
                # A worker that loses the broker reads nothing from its pool until that is back.
                cuts_s = (self.last_active_s(before["worker"]), *self.rig.broker_killed_s)
                was_cut = any(abs(cut_s - before["at"]) < _ACKNOWLEDGING_S for cut_s in cuts_s)
                unacknowledged += was_cut and killed_s < entry["at"]
            previous[key] = entry
        tally["killed before its acknowledgement, and started again"] = unacknowledged
        tally["started twice"] -= unacknowledged
        # A worker can be killed between its claim and the task's first line. The run must then say so.
        lost = self.rig.query(
            f"SELECT id, due_us FROM celery_wheel_runs WHERE task = '{self.task}' AND state = 'lost'"
        )
        started = {entry["task_id"] for _, entry in starts}
        reported = Counter(due_us / 1e6 for id, due_us in lost if id not in started)
        missing = Counter(due_s for _, due_s in expected - {key for key, _ in starts})
        tally["killed as it began, and reported lost"] = excused = (reported & missing).total()
        tally["lost"] -= excused
        return tally


class Starts(Logged, Occurrences):
    task, queue, source = "plain", "celery", _task_source("plain")


class Restarts(Logged, Occurrences):
    """An `acks_late` task must come to its end, and may start again only after its worker has died."""

    task, queue, source = "late", "celery", _task_source("late", acks_late=True)

    def tally(self):
        seen = [(key, entry["task_id"], entry["at"]) for key, entry in self.logged("ended")]
        tally, previous = tally_of(self.expected(), seen, "ended again after a kill"), {}
        tally["started again while its worker lived"] = 0
        for key, entry in self.logged("started"):
            if key in previous and self.rig.killed_s.get(previous[key], math.inf) > entry["at"]:
                tally["started again while its worker lived"] += 1
            previous[key] = entry["worker"]
        return tally


class Calling(Workload):
    """A client calls throughout, from a thread that runs `call` until `_ending` is set."""

    def start_calling(self):
        self._ending = threading.Event()
        self._client = threading.Thread(target=self.call, daemon=True)
        self._client.start()
        self.rig.callback(self._ending.set)

    def end(self):
        self._ending.set()
        self._client.join()

    def insist(self, call):
        """Repeat a call until it gets through. A client's breaker stays open for a moment after a fault."""
        wait_for(lambda: call() is None, ignore=StoreError)


class Delays(Logged, Calling):
    """A client stores delays throughout, and cancels some. A call that fails promises nothing either way."""

    task, source = "delayed", _task_source("delayed")

    def begin(self, rig):
        super().begin(rig)
        self._accepted, self._cancelled, self._unknown = set(), set(), set()
        self.start_calling()

    def counts(self, key):
        return key not in self._unknown

    def expected(self):
        return self._accepted - self._cancelled - self._unknown

    def tally(self):
        tally = super().tally()
        tally["started though cancelled"] = len(self._cancelled & {key for key, _ in self.logged("started")})
        return tally

    def call(self):
        wheel, rng = self.rig.wheel, random.Random(0)
        for number in itertools.count():
            key = number, math.ceil(time.time() + rng.uniform(0, 3))
            try:
                at = datetime.fromtimestamp(key[1], timezone.utc)
                run = wheel.delay(wheel.app.signature(self.task, [number]), at=at)
                self._accepted.add(key)
                if self._ending.wait(0.3):
                    return
                if number % 3 == 0 and wheel.cancel(run.id):
                    self._cancelled.add(key)
            except StoreError:
                self._unknown.add(key)
                if self._ending.wait(0.3):
                    return


class Workflows(Calling):
    """A client starts diamonds throughout, by key, repeating a call that fails. Every run must reach its end."""

    source = """
from celery_wheel import current_run

@app.task(name="step", bind=True)
def step(task, number, results):
    run = current_run()
    fields = dict(number=number, step=run.step, shard=run.shard, worker=os.getppid())
    record("step started", got=results, **fields)
    time.sleep(0.02)
    record("step ended", **fields)
    return number
"""
    SHARDS = 3

    def begin(self, rig):
        super().begin(rig)
        step = {"task": "step", "external": True, "retries": 100, "backoff": 0}
        steps = {
            "first": step,
            "left": {**step, "needs": ["first"], "shards": self.SHARDS},
            "right": {**step, "needs": ["first"]},
            "join": {**step, "needs": ["left", "right"]},
        }
        rig.wheel.workflows.put("diamond", steps)
        self._started = 0
        self.start_calling()

    def end(self):
        super().end()
        # The last call may have failed after it had started its run.
        self.insist(self._start_one)

    def tally(self):
        states = [state for (state,) in self.rig.query(_STATES.format("diamond"))]
        joined = {one["number"] for one in self.rig.project.journal("step ended") if one["step"] == "join"}
        tally = Counter(
            {
                "expected": self._started,
                "lost": self._started - min(states.count("succeeded"), len(joined)),
                "invented": max(len(states) - self._started, 0),
                "step started again while its worker lived": 0,
                "step started without the results that it needs": 0,
            }
        )
        previous = {}
        for entry in self.rig.project.journal("step started"):
            number, name, _ = key = entry["number"], entry["step"], entry["shard"]
            if key in previous and self.rig.killed_s.get(previous[key], math.inf) > entry["at"]:
                tally["step started again while its worker lived"] += 1
            previous[key] = entry["worker"]
            owed = {"first": {}, "join": {"left": [number] * self.SHARDS, "right": number}}
            if entry["got"] != owed.get(name, {"first": number}):
                tally["step started without the results that it needs"] += 1
        return tally

    def call(self):
        while not self._ending.wait(0.5):
            with suppress(StoreError):
                self._start_one()

    def _start_one(self):
        self.rig.wheel.workflows.start("diamond", {"number": self._started}, key=str(self._started))
        self._started += 1
