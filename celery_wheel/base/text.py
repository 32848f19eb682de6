"""Users' text, made fit for every database."""

import re

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.secrets import hide_in_text

LONGEST_NAME = 255
LONGEST_NOTE = 2000
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def check_name(name: object, field: str = "name", longest: int = LONGEST_NAME) -> str:
    """Return a key, or the name of a schedule, group, task or workflow. A bad one raises `InvalidError`."""
    if not isinstance(name, str) or not name or name.isspace():
        raise InvalidError(f"{field} must be text that is not blank, not {name!r}.", field)
    if len(name) > longest:
        raise InvalidError(f"{field} has {len(name)} characters, and the limit is {longest}.", field)
    if found := UNPRINTABLE.search(name):
        raise InvalidError(f"{field} {name!r} holds the unprintable character {found[0]!r}.", field)
    return name


def check_note(note: object) -> str:
    """Return the note of a pause or a hold, fit to be stored."""
    if not isinstance(note, str):
        raise InvalidError(f"note must be text, not {note!r}.", "note")
    return clip(note)


def fit_name(name: object) -> str | None:
    """Make a name from a message fit to be stored. It is only shown, and cannot be refused."""
    return None if name is None else _UNSTORABLE.sub("\ufffd", str(name)[:LONGEST_NAME])


def clip(text: str) -> str:
    """Cut an error's message to length, and replace the characters that a database would refuse."""
    text = text if len(text) <= LONGEST_NOTE else text[: LONGEST_NOTE - 1] + "…"
    return storable(text)


def storable(text: str) -> str:
    """Replace the characters that a database or a page cannot hold."""
    return _UNSTORABLE.sub("\ufffd", text)


def describe_error(error: BaseException) -> str:
    """Write an error's type and message, fit to be stored."""
    return clip(hide_in_text(f"{type(error).__name__}: {error}"))
