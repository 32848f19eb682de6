"""How a feature declares its routes.

A route is a function that takes the `Wheel` and then the request's values, which are checked against its signature.
It runs off the event loop. The handlers, the OpenAPI document and the tests of the guards all read these records.
"""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote

from pydantic import Field

from celery_wheel.base.validation import Model

F = TypeVar("F", bound=Callable[..., Any])
Json = dict[str, Any]
Limit = Annotated[int, Field(ge=1, le=1000)]

HOME = "/wheel"
API = "/api/wheel"
# How many rows a page of a list shows.
ROWS = 25
# Clients resolve `.` and `..` in a path, however they are encoded. So such a name is written after a tilde.
_DOTS = re.compile(r"~*\.\.?")


class Route(NamedTuple):
    """One method of one path."""

    kind: Literal["page", "action", "rest"]
    method: str
    path: str
    function: Callable[..., Any]
    # Whether it may change something, which needs a login and a request from Flower's own site.
    changes: bool = False
    status: int = 200
    # For the OpenAPI document: the type of the answer or of each of its fields, and the model of `**keywords`.
    answer: Any = None
    takes: type[Model] = Model

    @property
    def feature(self) -> str:
        """The name of the folder in which it is defined."""
        return self.function.__module__.split(".")[-2]


class Routes(list[Route]):
    """The routes of one module. Its methods are decorators."""

    def page(self, *paths: str) -> Callable[[F], F]:
        """Add a page, which only reads. The function returns the values for the template of its name."""
        return self._adding(lambda function: [Route("page", "GET", HOME + path, function) for path in paths])

    def action(self, path: str, changes: bool = True) -> Callable[[F], F]:
        """Add what a button or a form posts to. The function returns one of the answers in `dialogs`."""
        full_path = f"{HOME}/actions{path}"
        return self._adding(lambda function: [Route("action", "POST", full_path, function, changes)])

    def rest(self, method: str, path: str, **details: Any) -> Callable[[F], F]:
        """Add a REST route. `details` are fields of `Route`, and the function's docstring describes it."""
        details.setdefault("changes", method != "GET")
        return self._adding(lambda function: [Route("rest", method, API + path, function, **details)])

    def _adding(self, make: Callable[[F], list[Route]]) -> Callable[[F], F]:
        def add(function: F) -> F:
            self.extend(make(function))
            return function

        return add


def path_of(parts: Iterable[str]) -> str:
    """Join names into a path from which `name_in_path` reads each back."""
    return "".join(f"/{'~' if _DOTS.fullmatch(part) else ''}{quote(part, safe='')}" for part in parts)


def name_in_path(part: str) -> str:
    """Read a part of a path that has been percent-decoded."""
    return part.removeprefix("~") if _DOTS.fullmatch(part) else part
