"""One chaos run, from starting the processes to the verdict."""

import math
import time
from functools import partial

from tests.chaos.limited import Limited
from tests.chaos.nemesis import Nemesis
from tests.chaos.reviews import Reviews
from tests.chaos.rig import Rig
from tests.chaos.workloads import HARMLESS, Delays, Fence, Occurrences, Restarts, Starts, Workflows
from tests.support import PASSWORD, RabbitMQ, Redis, wait_for

SESSION_TIMEOUT_S = 2
# Each keeps what it has confirmed when its process is killed.
KILLABLE_BROKERS = {
    "Redis": partial(Redis, {"appendonly": "yes", "appendfsync": "always"}),
    "RabbitMQ": RabbitMQ,
}


def trial(project, databases, broker, ensemble, *, faults, seed, gap_s=1.5, workloads=None):
    """Returns the tally of each workload by its name."""
    workloads = workloads or [
        Occurrences(),
        Starts(6),
        Restarts(6),
        Delays(),
        Workflows(),
        Reviews(),
        Limited(),
    ]
    workloads = [Fence(), *workloads]
    source = "".join(workload.source for workload in workloads)
    settings = {"wheel_session_timeout": SESSION_TIMEOUT_S, "wheel_heartbeat_interval": 1}
    with Rig(project, databases, broker, ensemble, source, **settings) as rig:
        rig.add_nodes(3)
        rig.add_workers(2 if source else 0)
        for workload in workloads:
            workload.begin(rig)
        rig.wait_until_shared()
        Nemesis(rig, seed).strike(faults, gap_s, 2.5 * SESSION_TIMEOUT_S)
        # Every node must recover by itself. On a starved machine they need not all be ready at one moment.
        for node in rig.nodes:
            wait_for(node.links.is_ready, 120)
        for workload in workloads:
            workload.end()
        wait_for_backlog(workloads)
        assert not [process.log_path for process in project.processes if PASSWORD in process.log]
        return {type(workload).__name__: workload.tally() for workload in workloads}


def wait_for_backlog(workloads):
    """Until nothing is missing, or nothing more has turned up for a long time."""
    fewest, progress_s = math.inf, time.monotonic()
    while missing := sum(workload.tally()["lost"] for workload in workloads):
        if missing < fewest:
            fewest, progress_s = missing, time.monotonic()
        elif time.monotonic() - progress_s > 90:
            return
        time.sleep(0.5)


def broken_promises(tallies):
    return {
        f"{name}: {what}": count
        for name, tally in tallies.items()
        for what, count in tally.items()
        if count and what not in HARMLESS
    }
