"""Workflow runs that wait: the time from a signal to the next step, and what they cost an idle node."""

import time
from statistics import median
from types import SimpleNamespace

from benchmarks.firing import idle
from benchmarks.scheduling.delaying import Site
from benchmarks.scheduling.filling import Filler

STEPS = {
    "approval": {"wait_for": "approved", "at_most": "3d"},
    "publish": {"task": "mark", "needs": ["approval"]},
}
_WARM_UP = 5


def mark():
    """The caller has the task too, as an app that shares its code with its workers does."""


def run(bench):
    count, samples = bench.size(1_000_000, quick=5000), bench.size(60, quick=15)
    with bench.trial():
        site = Site(bench)
        site.app.task(mark, name="mark", shared=False, lazy=False)
        site.wheel.workflows.put("review", STEPS)
        node = SimpleNamespace(name="node", nodes=[site.start_node()])
        cpu_before, statements_before = idle.measure(bench, node)

        model = site.wheel.workflows.start("review")
        filler = Filler(site.wheel.context.store.databases[0].engine)
        filler.waiting_workflow_runs(model.id, model.steps["approval"].run_id, count)
        cpu, statements = idle.measure(bench, node)

        site.start_worker()
        ours = median([gap_ms(site, number) for number in range(_WARM_UP + samples)][_WARM_UP:])
    waiting = f"{count:,} runs waiting"
    note = f"from the call to the task's first line; median of {samples}"
    bench.record(f"{waiting}: from a signal to the next step", ours, "ms", target="20 ms", note=note)
    for what, unit, now, before in (
        ("CPU", "% of a core", cpu["node"], cpu_before["node"]),
        ("SQL", "statements/s", statements, statements_before),
    ):
        bench.record(
            f"{waiting}, idle: {what}", now, unit, peers={"none waiting": before}, target="no change"
        )


def gap_ms(site, number):
    id = site.wheel.workflows.start("review").id
    time.sleep(0.03)
    called_s = time.time()
    site.wheel.workflows.signal(id, "approved", {"by": "hook"})
    # Reading the journal would take the CPU from what is being measured.
    time.sleep(0.05)
    return (site.project.wait_for_journal("mark", number + 1)[-1]["at"] - called_s) * 1000
