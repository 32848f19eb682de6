"""The list of holds, and what the buttons to hold and release do."""

from celery_wheel.api import Wheel
from celery_wheel.base.errors import InvalidError
from celery_wheel.flower.web.dialogs import Box, Done, Fragment, ask
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.holds.api import Holds
from celery_wheel.holds.rules import HoldKind
from celery_wheel.monitor.rules.concerns import MOST_COUNTED

routes = Routes()

_KINDS: tuple[HoldKind, ...] = ("group", "task", "queue", "everything")
_WHAT_IT_DOES = "What it covers waits until it ends, and is not dropped. What was sent already still runs."
_GONE = Done("Nothing was done: that hold has ended already.", "warning")


@routes.page("/holds")
def holds(wheel: Wheel) -> Json:
    return {"held": Holds(wheel.context).count_held(MOST_COUNTED)}


@routes.action("/holds/add")
def add(
    wheel: Wheel,
    kind: HoldKind = "group",
    name: str = "",
    until: str = "",
    note: str = "",
    confirmed: bool = False,
) -> Done | Fragment:
    if not confirmed:
        boxes = [
            Box("kind", "Hold", kind, "select", choices=_KINDS),
            Box("name", "Name", name, help="Of the group, task or queue."),
            Box(
                "until",
                "Until",
                placeholder="it is released",
                help="Such as 2h, or a time with an offset.",
            ),
            Box("note", "Note", help="Why, for whoever finds it."),
        ]
        return ask("Hold work", [_WHAT_IT_DOES], "Hold", {}, boxes)
    if (kind == "everything") == bool(name := name.strip()):
        raise InvalidError("A hold on everything takes no name." if name else f"Name the {kind}.", "name")
    target: Json = {kind: name or True}
    try:
        hold = wheel.hold(**target, until=until.strip() or None, note=note.strip())
    except InvalidError as error:
        raise InvalidError(str(error), "name" if error.field == kind else error.field) from None
    return Done(f"Holding {hold}.")


@routes.action("/holds/release")
def release(wheel: Wheel, id: str, confirmed: bool = False) -> Done | Fragment:
    if confirmed:
        return Done(f"Released {released[0]}.") if (released := wheel.release(id)) else _GONE
    for hold in wheel.holds():
        if hold.id == id:
            lines = [hold.note, "What it has kept back is sent now, unless another hold covers that too."]
            return ask(f"Release {hold}", [line for line in lines if line], "Release", {"id": id})
    return _GONE
