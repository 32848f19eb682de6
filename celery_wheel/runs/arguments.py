"""Reads what a run's task is called with, and decides how much of that people are shown."""

import inspect
import json
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

from celery.utils.imports import symbol_by_name
from celery.utils.saferepr import saferepr
from kombu.exceptions import KombuError

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS, InvalidError, NotFoundError
from celery_wheel.base.ids import partition_in
from celery_wheel.base.secrets import REDACTED, hide_in_json, hide_in_text, names_a_secret
from celery_wheel.base.text import clip
from celery_wheel.broker.message import Message
from celery_wheel.context import Context
from celery_wheel.runs.rules.call import Call, plain_json
from celery_wheel.runs.sql import history

LONGEST_SHOWN = 10_000


class Arguments(NamedTuple):
    """A task's arguments, which are None if they cannot be read, and the texts that stand for them in Celery."""

    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None
    argsrepr: str | None = None
    kwargsrepr: str | None = None

    def shown(self, task: Any) -> dict[str, Any]:
        """Return `args` and `kwargs` without secrets: each as JSON values, or as text if it is hidden or long.

        `task` names the positional arguments, if this process has it.
        """
        args = _shown(self.args, self.argsrepr)
        if task is not None and isinstance(args, list):
            parameters = inspect.signature(task.run).parameters.values()
            names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD][: len(args)]
            args = [REDACTED if names_a_secret(name) else value for name, value in zip_longest(names, args)]
        return {"args": _bounded(args), "kwargs": _bounded(_shown(self.kwargs, self.kwargsrepr))}


def read_arguments(context: Context, id: str) -> Arguments:
    """Read the arguments of a run. Raises `NotFoundError` if it is gone."""
    database = context.store.of_partition(partition_in(id))
    if not (found := database.call(history.with_call, id)):
        raise NotFoundError(f"There is no run with the id {id!r}. It may have been pruned.")
    run = found[0]
    with suppress(InvalidError, NotFoundError, *CORRUPT_ROW_ERRORS):
        if run.message is not None:
            return _of_message(Message.from_bytes(run.message), context.app)
        if run.call is not None:
            # Workflows build on runs, so this package does not import them.
            of_step = run.is_step and symbol_by_name("celery_wheel.workflows.steps:call_of")
            args, kwargs, options = of_step(context, run) if of_step else Call.from_text(run.call)
            return Arguments(args, kwargs, options.get("argsrepr"), options.get("kwargsrepr"))
    return Arguments()


def _of_message(message: Message, app: Any) -> Arguments:
    """Decode a message as a worker would, so only if the app accepts its serializer."""
    args, kwargs, headers = None, None, message.headers
    with suppress(KombuError):
        args, kwargs = message.arguments(app.conf.accept_content)
    return Arguments(args, kwargs, headers.get("argsrepr"), headers.get("kwargsrepr"))


def _shown(value: object, stand_in: object) -> Any:
    """Return arguments as people may see them. A stand-in that says less than the value may be there to hide it."""
    if stand_in is not None and (value is None or _as_lists(str(stand_in)) != _as_lists(saferepr(value))):
        return hide_in_text(str(stand_in))
    try:
        return hide_in_json(plain_json(value))
    except (TypeError, ValueError, RecursionError):
        return hide_in_text(saferepr(value))


def _as_lists(text: str) -> str:
    """Write a `repr` without the difference between tuples and lists, which JSON loses."""
    return text.replace(",)", ")").replace("(", "[").replace(")", "]")


def _bounded(shown: Any) -> Any:
    if isinstance(shown, str):
        return clip(shown)
    return shown if len(json.dumps(shown)) <= LONGEST_SHOWN else clip(repr(shown))
