"""The REST routes of blackouts."""

from typing import Annotated, Any

from celery_wheel.api import Wheel
from celery_wheel.flower.web.openapi import described_as
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.schedules.blackouts.api import BlackoutJson

routes = Routes()

Periods = Annotated[list[Any], described_as(list[tuple[str, str] | str])]


@routes.rest("GET", "/blackouts", answer={"items": list[BlackoutJson]})
def list_blackouts(wheel: Wheel) -> Json:
    """List blackouts by name."""
    return {"items": [one.to_json() for one in wheel.blackouts.list()]}


@routes.rest("GET", "/blackouts/{name}", answer=BlackoutJson)
def get_blackout(wheel: Wheel, name: str) -> BlackoutJson:
    """Get one blackout."""
    return wheel.blackouts.get(name).to_json()


@routes.rest("PUT", "/blackouts/{name}", answer=BlackoutJson)
def put_blackout(wheel: Wheel, name: str, periods: Periods) -> BlackoutJson:
    """Create a blackout or replace its periods, each of which is a date, two dates or two times with offsets."""
    return wheel.blackouts.put(name, periods).to_json()


@routes.rest("DELETE", "/blackouts/{name}", answer={"deleted": str})
def delete_blackout(wheel: Wheel, name: str) -> Json:
    """Delete a blackout that no schedule excludes."""
    wheel.blackouts.delete(name)
    return {"deleted": name}
