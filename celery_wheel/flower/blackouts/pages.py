"""The list of blackouts, and what its buttons do."""

from celery_wheel.api import Wheel
from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError
from celery_wheel.flower.web.dialogs import Box, Done, Fragment, ask, search_text
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.schedules.blackouts.api import Blackout

routes = Routes()

_PERIODS_HELP = (
    "One to a line: a date, two dates such as 2030-12-24 to 2030-12-26, or two times with offsets."
)


@routes.page("/blackouts")
def blackouts(wheel: Wheel, q: str | None = None) -> Json:
    text = (search_text(q) or "").lower()
    found = [one for one in wheel.blackouts.list() if text in one.name.lower()]
    return {"blackouts": found, "lines": _lines, "filters": {"q": q}}


@routes.action("/blackouts/save")
def save(
    wheel: Wheel, name: str = "", seen: str | None = None, periods: str = "", confirmed: bool = False
) -> Done | Fragment:
    """Create a blackout, or edit one whose `changed_at` was `seen`."""
    if not confirmed:
        box = Box("periods", "Periods", control="lines", help=_PERIODS_HELP)
        if seen is None:
            return ask("New blackout", [], "Save", {}, [Box("name", "Name"), box])
        found = wheel.blackouts.get(name)
        values = {"name": name, "seen": found.changed_at.isoformat()}
        box = box._replace(value="\n".join(_lines(found)))
        return ask(f"Edit: {name}", ["The schedules that exclude it move at once."], "Save", values, [box])
    _check_unchanged(wheel, name := name.strip(), seen)
    wheel.blackouts.put(name, [line for line in periods.splitlines() if line.strip()])
    return Done(f"Saved {name}.")


@routes.action("/blackouts/delete")
def delete(wheel: Wheel, name: str, seen: str, confirmed: bool = False) -> Done | Fragment:
    _check_unchanged(wheel, name, seen)
    if not confirmed:
        return ask(f"Delete: {name}", ["This cannot be undone."], "Delete", {"name": name, "seen": seen})
    wheel.blackouts.delete(name)
    return Done(f"Deleted {name}.")


def _check_unchanged(wheel: Wheel, name: str, seen: str | None) -> None:
    try:
        stored = wheel.blackouts.get(name).changed_at.isoformat()
    except NotFoundError:
        stored = None
    if seen is None and stored:
        raise InvalidError(f"There is a blackout {name!r} already. Edit it, or choose another name.", "name")
    if seen != stored:
        raise ConflictError(f"Nothing was done: {name} has changed or been deleted since it was shown.")


def _lines(blackout: Blackout) -> list[str]:
    return [" to ".join(dict.fromkeys(period.to_json())) for period in blackout.periods]
