"""Decides what needs a person. The overview, `status`, `check` and the metrics all report this one verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from celery_wheel.base.durations import rough_duration
from celery_wheel.base.ids import PARTITIONS
from celery_wheel.base.wording import show_count
from celery_wheel.cluster.rules.nodes import StoredNode
from celery_wheel.cluster.rules.workers import StoredWorker

if TYPE_CHECKING:
    from celery_wheel.pools.status import PoolState

# Counting stops here, so a count this large means "at least".
MOST_COUNTED = 10_000
# The same, for the counts that have to read each run's row.
MOST_READ = 1000
# This outlasts a worker's restart, and a node's finding that a worker without wheel_url has taken a run.
UNCONSUMED_AFTER_S = 30
LONG_WAIT_S = 300
JAMMED_TASKS_PER_SLOT = 100
_MOST_NAMED = 3

# It is critical if work is being held up right now.
Severity = Literal["critical", "warning"]


class Kind(NamedTuple):
    """What all concerns of one kind share. `check` lists them under the `subject`."""

    severity: Severity
    subject: str


KINDS = {
    "no_node": Kind("critical", "nodes"),
    "unowned_partitions": Kind("critical", "nodes"),
    "node_not_ready": Kind("critical", "nodes"),
    "unsent_schedules": Kind("critical", "schedules"),
    "unsent_runs": Kind("critical", "runs"),
    "no_worker": Kind("critical", "workers"),
    "pool_without_worker": Kind("critical", "pools"),
    "pool_jammed": Kind("critical", "pools"),
    "queue_without_worker": Kind("critical", "queues"),
    "queue_slow": Kind("critical", "queues"),
    "overdue_runs": Kind("critical", "runs"),
    "failed_runs": Kind("warning", "runs"),
    "lost_runs": Kind("warning", "runs"),
    "missed_firings": Kind("warning", "schedules"),
    "flagged_schedules": Kind("warning", "schedules"),
    "alerts_not_posted": Kind("warning", "alerts"),
}


@dataclass(frozen=True)
class Concern:
    """One thing that needs a person. `kind` is for programs, and `text` for people."""

    kind: str
    severity: Severity
    text: str


@dataclass(frozen=True)
class Backlog:
    """Counts of what should have been sent by now and has not been, and the age of the oldest."""

    schedules: int
    runs: int
    oldest_s: float


class Unstarted(NamedTuple):
    """The runs that were sent to one queue and have not started. `queue` is None where routing does not name it."""

    queue: str | None
    runs: int
    oldest_s: float


class NamedCount(NamedTuple):
    """A count of runs or occurrences, and the names of their schedules, or of the tasks of those without one."""

    number: int = 0
    names: Sequence[str] = ()


class Facts(NamedTuple):
    """All that the verdict depends on, as of one moment."""

    nodes: Sequence[StoredNode]
    workers: Sequence[StoredWorker]
    # False without wheel_url, when no worker reports.
    has_tracking: bool = True
    pools: Sequence["PoolState"] = ()
    backlog: Backlog = Backlog(0, 0, 0)
    schedule_counts: Mapping[str, int] = {}
    unstarted: Sequence[Unstarted] = ()
    # Runs that have broken `start_within` or `finish_within`, and have still not started or finished.
    overdue: NamedCount = NamedCount()
    # These three are of the last day. A run that has been replayed no longer counts as failed or lost.
    failed: NamedCount = NamedCount()
    lost: NamedCount = NamedCount()
    missed: NamedCount = NamedCount()
    alert_error: str | None = None


def concerns(facts: Facts) -> list[Concern]:
    """List what needs a person, the critical first. All is well if the list is empty."""
    found = (*_of_nodes(facts), *_of_workers(facts), *_of_runs(facts))
    return [Concern(kind, KINDS[kind].severity, text) for kind, text in found]


def _of_nodes(facts: Facts) -> Iterator[tuple[str, str]]:
    if not facts.nodes:
        yield "no_node", "No node is alive, so nothing fires. Start one with: celery beat -S wheel"
    elif (unowned := PARTITIONS - sum(node.partitions for node in facts.nodes)) > 0:
        yield (
            "unowned_partitions",
            f"{show_count(unowned, 'partition')} of {PARTITIONS} without a live owner.",
        )
    for node in facts.nodes:
        if node.status.problem:
            yield "node_not_ready", f"Node {node.id} is not ready. {node.status.problem}"
    for noun, count in (("schedule", facts.backlog.schedules), ("run", facts.backlog.runs)):
        if count:
            late = rough_duration(facts.backlog.oldest_s)
            yield (
                f"unsent_{noun}s",
                f"{show_count(count, noun, MOST_COUNTED)} due and not sent, for up to {late}.",
            )


def _of_workers(facts: Facts) -> Iterator[tuple[str, str]]:
    if facts.has_tracking and not facts.workers:
        yield "no_worker", "No worker is reporting. Start one, with wheel_url set."
    # The queues of the pools that are named here, which need no second line.
    named = set[str | None]()
    for pool in facts.pools:
        if not pool.workers:
            named.add(pool.queue)
            text = f"No worker serves pool {pool.name!r}. Run `celery wheel pools {pool.name}`."
            yield "pool_without_worker", text
        elif why := _why_jammed(pool):
            named.add(pool.queue)
            tasks, slots = show_count(pool.depth or 0, "task"), show_count(pool.slots, "slot")
            yield "pool_jammed", f"Pool {pool.name!r} has {tasks} waiting behind {slots}. {why}"
    consumed = {
        queue for one in facts.workers if one.status.state != "draining" for queue in one.status.queues
    }
    for queue, count, oldest_s in (one for one in facts.unstarted if one.queue not in named):
        runs, age = show_count(min(count, MOST_READ), "run", MOST_READ), rough_duration(max(oldest_s, 0))
        waiting = f"{runs} sent and not started, for up to {age}."
        if queue is not None and queue not in consumed and oldest_s >= UNCONSUMED_AFTER_S:
            yield "queue_without_worker", f"No worker consumes the queue {queue!r}. It has {waiting}"
        elif oldest_s >= LONG_WAIT_S:
            yield "queue_slow", waiting if queue is None else f"The queue {queue!r} has {waiting}"


def _why_jammed(pool: "PoolState") -> str | None:
    depth = pool.depth or 0
    if depth and pool.wait_s is not None and pool.wait_s >= LONG_WAIT_S:
        return f"They wait about {rough_duration(pool.wait_s)}."
    if depth <= pool.slots:
        return None
    if pool.overloaded == pool.workers:
        return "All of its workers are overloaded."
    # No wait is known while no task starts.
    if pool.busy >= pool.slots and pool.wait_s is None:
        return "Every slot is busy."
    return "It needs more slots." if depth >= JAMMED_TASKS_PER_SLOT * pool.slots else None


def _of_runs(facts: Facts) -> Iterator[tuple[str, str]]:
    for kind, (count, names), noun, what in (
        ("overdue_runs", facts.overdue, "run", "overdue by start_within or finish_within"),
        ("failed_runs", facts.failed, "run", "failed in the last day"),
        ("lost_runs", facts.lost, "run", "lost with a worker in the last day"),
        ("missed_firings", facts.missed, "firing", "missed in the last day"),
    ):
        if count:
            shown = ", ".join(names[:_MOST_NAMED]) + (" and others" if len(names) > _MOST_NAMED else "")
            yield kind, f"{show_count(min(count, MOST_READ), noun, MOST_READ)} {what}: {shown}."
    if flagged := facts.schedule_counts.get("flagged"):
        yield "flagged_schedules", f"{show_count(flagged, 'schedule', MOST_COUNTED)} flagged with an error."
    if facts.alert_error:
        yield "alerts_not_posted", f"Alerts cannot be posted. {facts.alert_error}"
