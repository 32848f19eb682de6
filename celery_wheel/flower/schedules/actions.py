"""What the buttons of schedules do."""

from celery_wheel.api import Wheel
from celery_wheel.base.instants import read_local_instant, to_datetime
from celery_wheel.base.page import Page
from celery_wheel.base.wording import show_count
from celery_wheel.flower.schedules.rest import MOST_SEARCHED
from celery_wheel.flower.web.dialogs import Box, Done, Fragment, ask, search_text
from celery_wheel.flower.web.routing import ROWS, Json, Routes
from celery_wheel.flower.web.sets import Listing, Verb, one_by_one
from celery_wheel.schedules.rules.stored import ScheduleState
from celery_wheel.schedules.schedule import Schedule

routes = Routes()


def find_schedules(
    wheel: Wheel,
    q: str | None = None,
    state: ScheduleState | None = None,
    after: str | None = None,
    limit: int = ROWS,
) -> Page[Schedule]:
    """Find a page of the list. A search that ends in * is for the start of a name."""
    text = search_text(q)
    search: Json = {"prefix": text[:-1]} if text and text.endswith("*") else {"contains": text}
    return wheel.schedules.list(state=state, after=after, limit=limit, most_read=MOST_SEARCHED, **search)


_VERBS: list[Verb[Schedule]] = [
    Verb(
        "Run now",
        "Triggered {}.",
        lambda one: one.state != "retired" and not one.stored.corruption(),
        one_by_one(lambda wheel, one: wheel.schedules.trigger(one.name)),
        "A run is sent now, and the next occurrence does not move.",
    ),
    Verb(
        "Pause",
        "Paused {}.",
        lambda one: one.state not in ("paused", "retired"),
        one_by_one(lambda wheel, one, note: wheel.schedules.pause(one.name, note.strip())),
        "Nothing fires until it is resumed, even after an edit or a deploy.",
        boxes=[Box("note", "Note", help="Why, for whoever finds it paused.")],
    ),
    Verb(
        "Resume",
        "Resumed {}.",
        lambda one: one.state == "paused",
        one_by_one(lambda wheel, one: wheel.schedules.resume(one.name)),
        "What fell due during the pause is skipped.",
    ),
    Verb(
        "Delete",
        "Deleted {}.",
        lambda one: not one.in_code,
        one_by_one(lambda wheel, one: wheel.schedules.delete(one.name, if_version=one.version)),
        "Runs that are not yet sent are cancelled. This cannot be undone.",
        "danger",
    ),
]
SCHEDULES = Listing[Schedule](
    "schedule",
    _VERBS,
    id=lambda one: one.name,
    title=lambda one: one.name,
    stamp=lambda one: f"{one.version}:{one.paused}",
    get=lambda wheel, name: wheel.schedules.get(name),
    find=find_schedules,
)
SCHEDULES.add_actions(routes)


@routes.action("/schedules/backfill")
def backfill(
    wheel: Wheel, name: str, start: str = "", end: str = "", confirmed: bool = False
) -> Done | Fragment:
    zone = wheel.app.timezone
    if not confirmed:
        now = to_datetime(wheel.context.store.now_us()).astimezone(zone)
        boxes = [
            Box("start", "From", placeholder=f"{now:%Y-%m-%d} 00:00", help=f"Without an offset, in {zone}."),
            Box("end", "To", now.isoformat(" ", "seconds")),
        ]
        effect = "Sends the occurrences between these times, oldest first. Those still in the history are left out."
        return ask(f"Backfill: {name}", [effect], "Backfill", {"name": name}, boxes)
    times = read_local_instant(start, zone, "start"), read_local_instant(end, zone, "end")
    added = wheel.schedules.backfill(name, *times)
    return Done(f"Added {show_count(added, 'run')} of {name}.", "success" if added else "warning")
