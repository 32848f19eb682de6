"""What an action answers: a question for the person, or what it has done.

An action is first posted without `confirmed`, and answers with `ask`. The dialog posts to it again, with the
question's values and boxes. To refuse, it raises an error whose `field` names the box at fault.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.text import check_name
from celery_wheel.flower.web.routing import Json


class Box(NamedTuple):
    """One input of a form. Its value is always text, which is empty for a checkbox that is not ticked."""

    name: str
    label: str
    value: str = ""
    control: Literal["line", "lines", "json", "select", "checkbox"] = "line"
    help: str = ""
    placeholder: str = ""
    # The options of a select, or the suggestions for a line.
    choices: Sequence[str] = ()


class Done(NamedTuple):
    """A message that says what happened, and the parts of the path of a page to go on to."""

    message: str
    tone: Literal["success", "warning"] = "success"
    go_to: tuple[str, ...] = ()


class Fragment(NamedTuple):
    """A template to be drawn into the page: a question in the dialog, or the preview beside a form."""

    template: str
    values: Json


def ask(title: str, lines: Sequence[str], button: str, values: Json, boxes: Sequence[Box] = ()) -> Fragment:
    """Ask a question in a dialog. Its button posts `values` and the boxes to the same action, confirmed."""
    shown = {"title": title, "lines": lines, "button": button, "boxes": boxes}
    return Fragment("templates/question", shown | {"values": values | {"confirmed": True}})


def search_text(typed: str | None) -> str | None:
    """Read a search box. Spaces around the text, as come with pasting, mean nothing."""
    return check_name(text, "The search") if (text := (typed or "").strip()) else None


def read_json(text: str, field: str) -> Any:
    """Read a box that holds JSON, or nothing. The browser does not, since it would round large numbers."""
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"This is not JSON: {error}.", field) from None
