"""Empty tasks that a worker claims and reports on, beside the same tasks in a plain worker."""

from benchmarks.harness.turns import medians_by_turns
from benchmarks.scheduling.delaying import Site
from tests.support import wait_for


def run(bench):
    count, turns = bench.size(6000, quick=1000), bench.size(3, quick=1)

    def rate(tracked):
        with bench.trial():
            return measure(Site(bench), count, tracked)

    plain, ours = medians_by_turns(rate, (False, True), turns)
    note = f"prefork, 2 processes; the queue is filled beforehand; median of {turns}"
    peers = {"plain worker": plain}
    bench.record(
        "empty tasks, tracked", ours, "a second", peers=peers, better="higher", target="0.7x", note=note
    )


def measure(site, count, tracked):
    """From a marking task, which comes once the worker has warmed up, to one at the end of the queue."""
    wheel, warm_up = site.wheel, count // 5
    node = site.start_node() if tracked else None
    for name, times in (("empty", warm_up), ("mark", 1), ("empty", count), ("mark", 1)):
        if tracked:
            wheel.delay_many(site.app.signature(name) for _ in range(times))
            node.wait_until(lambda: not wheel.runs.list(state=["waiting", "sending"], limit=1))
        else:
            for _ in range(times):
                site.plain.send_task(name)
    site.start_worker(plain=not tracked)
    wait_for(lambda: len(site.project.journal("mark")) == 2, timeout=300, interval=0.5)
    if tracked:
        wait_for(lambda: not wheel.runs.list(state=["sent", "running"], limit=1))
        assert not wheel.runs.list(state=["failed", "lost", "untracked"], limit=1)
    first, last = site.project.journal("mark")
    return count / (last["at"] - first["at"])
