"""Tasks that a worker claims and reports on, beside the same tasks in a plain worker."""

from typing import NamedTuple

from benchmarks.harness.turns import medians_by_turns
from benchmarks.scheduling.delaying import Site
from tests.support import Proxy, wait_for

_SOURCE = """
@app.task(name="brief")
def brief():
    time.sleep(0.01)
"""


class Load(NamedTuple):
    broker: str
    target: str
    task: str = "empty"
    processes: int = 2
    sql_latency_s: float = 0


LOADS = {
    "empty tasks, tracked, on Redis": Load("redis", "2x"),
    "empty tasks, tracked, on RabbitMQ": Load("rabbitmq", "0.8x"),
    "tasks of 10 ms, tracked, with 5 ms to SQL": Load("redis", "0.95x", "brief", 16, 0.005),
}


def run(bench):
    count, turns = bench.size(6000, quick=3000), bench.size(3, quick=1)
    for work, load in bench.cases(LOADS).items():

        def rate(tracked, load=load):
            with bench.trial():
                site = Site(bench, broker=load.broker)
                url = site.app.conf.wheel_url
                far_url = load.sql_latency_s and bench.enter(Proxy(url, latency_s=load.sql_latency_s)).url
                return measure(site, count, tracked, load.task, load.processes, far_url)

        plain, ours = medians_by_turns(rate, (False, True), turns)
        note = f"prefork, {load.processes} processes; the queue is filled beforehand; median of {turns}"
        peers = {"plain worker": plain}
        bench.record(work, ours, "a second", peers=peers, better="higher", target=load.target, note=note)


def measure(site, count, tracked, task="empty", processes=2, workers_url=None):
    """From a marking task, which comes once the worker has warmed up, to one at the end of the queue."""
    wheel, module = site.wheel, site.project.folder / "proj.py"
    node = site.start_node() if tracked else None
    for name, times in ((task, count // 5), ("mark", 1), (task, count), ("mark", 1)):
        if tracked:
            wheel.delay_many(site.app.signature(name) for _ in range(times))
            node.wait_until(lambda: not wheel.runs.list(state=["waiting", "sending"], limit=1))
        else:
            for _ in range(times):
                site.plain.send_task(name)
    # The node has read the app by now, so only the worker is far from SQL.
    url = site.app.conf.wheel_url
    module.write_text(module.read_text().replace(url, workers_url or url) + _SOURCE)
    site.start_worker(f"--concurrency={processes}", plain=not tracked)
    wait_for(lambda: len(site.project.journal("mark")) == 2, timeout=300, interval=0.5)
    if tracked:
        wait_for(lambda: not wheel.runs.list(state=["sent", "running"], limit=1))
        assert not wheel.runs.list(state=["failed", "lost", "untracked"], limit=1)
    first, last = site.project.journal("mark")
    return count / (last["at"] - first["at"])
