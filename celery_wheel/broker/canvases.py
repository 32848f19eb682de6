"""Rebuilds the chains, groups and chords that periodic entries name.

Beat sends one as a task named `celery.chain` or the like, which no worker can run. We send the canvas itself.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from celery import canvas, uuid

from celery_wheel.compat.publishing.recording import Chain

CANVASES = frozenset(("celery.chain", "celery.group", "celery.chord", "celery.chunks"))
_IDS = ("task_id", "group_id", "root_id", "parent_id", "reply_to")


def canvas_of(app: Any, entry: Any, new_id: Callable[[], str] | None) -> Any:
    """Copy the entry's canvas under new ids, so that nothing of one firing is left over for the next."""
    plain = {"task": entry.task, "args": entry.args, "kwargs": deepcopy(entry.kwargs), "options": {}}
    whole = canvas.signature({**plain, "subtask_type": entry.task.removeprefix("celery.")}, app=app)
    _give_ids(whole, app, new_id or uuid)
    return whole


def _give_ids(signature: Any, app: Any, new_id: Callable[[], str]) -> None:
    for option in _IDS:
        signature.options.pop(option, None)
    if signature.task not in CANVASES:
        signature.options["task_id"] = new_id()
    elif isinstance(signature, canvas.chord):
        signature.tasks = _with_ids(signature.tasks, app, new_id)
        signature.body = signature.body and _with_ids([signature.body], app, new_id)[0]
        # For a chord, Celery reads this as the id of its header's group.
        signature.options["task_id"] = new_id()
    elif isinstance(signature, canvas.group | Chain):
        signature.tasks = _with_ids(signature.tasks, app, new_id)
        if isinstance(signature, canvas.group):
            signature.options["task_id"] = new_id()


def _with_ids(members: Any, app: Any, new_id: Callable[[], str]) -> list[Any]:
    if isinstance(members, dict):
        members = canvas.maybe_signature(members, app=app).tasks
    signatures = [canvas.maybe_signature(member, app=app) for member in members]
    for signature in signatures:
        _give_ids(signature, app, new_id)
    return signatures
