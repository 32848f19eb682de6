"""A site that has been in use: a node, Flower and a client, on a store full of schedules and runs."""

import runpy
import statistics
import time
from contextlib import closing
from datetime import datetime, timezone

from benchmarks.scheduling import contenders
from benchmarks.scheduling.filling import Filler
from benchmarks.scheduling.workloads import TASK
from celery_wheel import Wheel, cron
from celery_wheel.store import schema
from tests.support import wait_for
from tests.support.flower import Visitor

WORKFLOW = "line"
STEPS = {
    "first": {"task": TASK},
    "second": {"task": TASK, "needs": ["first"]},
    "third": {"task": TASK, "needs": ["second"]},
}


class StockedSite:
    """A worker runs the models that `fill` copies, and is then stopped, so that it weighs on nothing."""

    def __init__(self, bench, variant):
        self.beat = contenders.Wheel(bench, variant)
        self.project = self.beat.project
        self.beat.launch()
        worker = self.project.worker(wait=False)
        self.app = runpy.run_path(str(self.project.folder / "proj.py"))["app"]
        self.wheel = Wheel(bench.enter(self.app))
        (self.database,) = bench.enter(closing(self.wheel.context.store)).databases
        self.args = ["x" * variant.argument_bytes]
        # Daily, and never during a benchmark.
        self.cron_line = f"0 {(datetime.now(timezone.utc).hour + 12) % 24} * * *"
        self._write_models()
        flower = self.project.flower(env={"FLOWER_UNAUTHENTICATED_API": "true"})
        self.visitor = bench.enter(Visitor(flower.url))
        wait_for(lambda: self.wheel.workflows.get_run(self._flow.id).state == "succeeded")
        wait_for(lambda: all(self.wheel.runs.get(run.id).is_finished for run in self._runs))
        worker.stop()

    def fill(self, *, schedules, delays, runs, workflow_runs, failing_one_in=10):
        filler = Filler(self.database.engine)
        filler.schedules(f"model-{TASK}", schedules)
        filler.delays(self._delay.id, delays)
        filler.history(*(run.id for run in self._runs), runs, failing_one_in)
        filler.workflow_runs(self._flow.id, workflow_runs)

    def forget(self, prefix):
        """Remove the schedules whose names begin so, and their runs."""
        with self.database.connect() as connection:
            for name in (schema.schedules.c.name, schema.runs.c.schedule):
                theirs = self.database.rows_of(name.table), name.between(prefix, f"{prefix}~")
                connection.execute(name.table.delete().where(*theirs))

    def visit(self, path, method="GET", body=None):
        reply = self.visitor.request(method, path, json=body)
        assert reply.is_success, f"{method} {path}: {reply.text}"

    def _write_models(self):
        schedules, self._runs = self.wheel.schedules, []
        for task in (TASK, "fail"):
            schedules.put(f"model-{task}", task, cron(self.cron_line), args=self.args)
            self._runs.append(schedules.trigger(f"model-{task}"))
        self._delay = self.wheel.delay(self.app.signature(TASK, self.args), after="1d", key="model")
        self.wheel.workflows.put(WORKFLOW, STEPS)
        self._flow = self.wheel.workflows.start(WORKFLOW, {"text": self.args[0]})


def took_ms(call):
    began_s = time.perf_counter()
    call()
    return (time.perf_counter() - began_s) * 1000


def typical_ms(times_ms):
    """The median, without the first call, which also loads code and fills caches."""
    return statistics.median(times_ms[1:])
