"""What needs a person."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from celery_wheel.base.durations import rough_duration
from celery_wheel.flower.web.view import counted


class Concern(NamedTuple):
    """One line of the overview's list of what needs attention."""

    text: str
    # The page that shows more.
    link: str
    # Whether tasks are being held up right now.
    is_urgent: bool = True


def concerns(status: Mapping[str, Any], failed: int, lost: int) -> list[Concern]:
    """List what needs a person. `failed` and `lost` count the runs of the last day."""
    found = list(_urgent(status))
    for count, state, how in ((failed, "failed", "failed"), (lost, "lost", "lost with a worker")):
        if count:
            found.append(
                Concern(f"{counted(count, 'run')} {how} in the last day.", f"runs?state={state}", False)
            )
    if flagged := status["schedules"]["flagged"]:
        found.append(
            Concern(
                f"{counted(flagged, 'schedule')} flagged with an error.", "schedules?state=flagged", False
            )
        )
    return found


def _urgent(status: Mapping[str, Any]) -> Iterator[Concern]:
    partitions, backlog = status["partitions"], status["backlog"]
    if not status["nodes"]:
        yield Concern(
            "No scheduler is alive, so nothing fires. Start one with: celery beat -S wheel", "cluster"
        )
    elif (unowned := partitions["total"] - partitions["owned"]) > 0:
        yield Concern(
            f"{counted(unowned, 'partition')} of {partitions['total']} without a live owner.", "cluster"
        )
    for node in status["nodes"]:
        if node["problem"]:
            yield Concern(f"Node {node['id']} is not ready. {node['problem']}", "cluster")
    for kind, link in (("schedule", "schedules"), ("run", "runs?state=waiting")):
        if count := backlog[f"{kind}s"]:
            late = rough_duration(backlog["oldest_s"])
            yield Concern(f"{counted(count, kind)} overdue, by up to {late}.", link)
    if not status["workers"]:
        yield Concern("No worker is reporting. Start one, with wheel_url set.", "cluster")
        return
    for pool in status["pools"]:
        if not pool["workers"]:
            yield Concern(f"Pool {pool['name']} has no worker.", "cluster")
