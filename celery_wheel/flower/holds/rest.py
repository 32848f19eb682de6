"""The REST routes of holds and groups."""

from celery_wheel.api import Wheel
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.groups.api import Group, GroupDeletion
from celery_wheel.holds.api import Hold

routes = Routes()


@routes.rest("GET", "/holds", answer={"items": list[Hold]})
def list_holds(wheel: Wheel) -> Json:
    """List the holds that are in force, oldest first."""
    return {"items": [hold.to_json() for hold in wheel.holds()]}


@routes.rest("POST", "/holds", answer=Hold, status=201)
def add_hold(
    wheel: Wheel,
    group: str | None = None,
    task: str | None = None,
    queue: str | None = None,
    everything: bool = False,
    until: str | float | None = None,
    note: str = "",
) -> Json:
    """Hold one group, task or queue, or everything. until is a time with an offset, or a duration such as 2h."""
    hold = wheel.hold(group=group, task=task, queue=queue, everything=everything, until=until, note=note)
    return hold.to_json()


@routes.rest("POST", "/holds/release", answer={"released": list[Hold]})
def release_holds(
    wheel: Wheel,
    id: str | None = None,
    group: str | None = None,
    task: str | None = None,
    queue: str | None = None,
    everything: bool = False,
) -> Json:
    """End one hold by its id, or all those on one group, task or queue, or on everything."""
    released = wheel.release(id, group=group, task=task, queue=queue, everything=everything)
    return {"released": [hold.to_json() for hold in released]}


@routes.rest("GET", "/groups/{group}", answer=Group)
def get_group(wheel: Wheel, group: str) -> Json:
    """Count a group's schedules, workflows and runs."""
    return wheel.groups.get(group).to_json()


@routes.rest("DELETE", "/groups/{group}", answer=GroupDeletion)
def delete_group(wheel: Wheel, group: str) -> Json:
    """Delete a group's schedules and workflows, cancel its unfinished work, and erase its history."""
    return wheel.groups.delete(group).to_json()
