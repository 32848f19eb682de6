"""YAML, built straight from libyaml's events.

PyYAML's own loader is several times slower, lets a repeated key win silently, and has no limits. ruamel.yaml has
YAML 1.2 and lines, but is slower still, and would give tasks other arguments: it reads 2030-01-31 as a date and 0755
as 755.
"""

from dataclasses import dataclass
from typing import Any

import yaml
from yaml import CBaseLoader

from celery_wheel.contrib.files.document import TWICE
from celery_wheel.contrib.files.problems import (
    MOST_PROBLEMS,
    Place,
    Problem,
    UnreadableError,
    at,
    syntax_problem,
)
from celery_wheel.contrib.files.yaml_scalars import UnclearError, read_plain
from celery_wheel.runs.rules.call import DEEPEST_NESTING

# Aliases may stand for this many characters, and so many more for each character of the file.
_ALIASED_CHARACTERS = 2_000_000
_ALIASED_PER_CHARACTER = 50
_TEXT_TAG = "tag:yaml.org,2002:str"


@dataclass(frozen=True)
class _Anchored:
    value: Any
    characters: int


def parse_yaml(text: str, lines: dict[Place, int] | None) -> Any:
    try:
        return _Builder(text, lines).document()
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        problem = syntax_problem("yaml", text, mark.line + 1, mark.column + 1, str(error.problem))
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        problem = Problem("This is not valid YAML: it holds a control character.", (), line)
    raise UnreadableError(problem)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    """Builds one document's values from the parser's events."""

    def __init__(self, text: str, lines: dict[Place, int] | None) -> None:
        self._next: Any = CBaseLoader(text).get_event
        self._lines = lines
        self._place: list[Any] = []
        self._problems: list[Problem] = []
        self._anchors: dict[str, _Anchored] = {}
        self._aliased = 0
        self._most_aliased = _ALIASED_CHARACTERS + _ALIASED_PER_CHARACTER * len(text)

    def document(self) -> Any:
        documents = []
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if (
                isinstance(event, yaml.DocumentStartEvent)
                and (value := self._value(self._next())) is not None
            ):
                documents.append(value)
                if len(documents) > 1:
                    raise self._stop(event, "holds a second document. Join them, or split the file.")
        if self._problems:
            raise UnreadableError(*self._problems)
        return documents[0] if documents else None

    def _value(self, event: Any) -> Any:
        kind, aliased = type(event), self._aliased
        if kind is yaml.AliasEvent:
            return self._alias(event)
        if event.tag and not (event.tag == _TEXT_TAG and kind is yaml.ScalarEvent):
            self._note(
                event, f"has the tag {event.tag}, and tags are not read. If it is text, put it in quotes."
            )
        if kind is yaml.ScalarEvent:
            value, last = event.value, event
            if event.implicit[0] and self._place:
                try:
                    value = read_plain(value, self._place[-1], self._place)
                except UnclearError as error:
                    self._note(event, str(error))
            elif not value and not self._place:
                value = None
        elif len(self._place) > DEEPEST_NESTING + 5:
            del self._place[3:]
            raise self._stop(event, f"is nested more than {DEEPEST_NESTING} deep.")
        else:
            value, last = self._mapping() if kind is yaml.MappingStartEvent else self._sequence()
        if event.anchor:
            written = last.end_mark.index - event.start_mark.index
            self._anchors[event.anchor] = _Anchored(value, written + self._aliased - aliased)
        return value

    def _sequence(self) -> tuple[list[Any], Any]:
        items: list[Any] = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            self._place.append(len(items))
            if self._lines is not None:
                self._lines[tuple(self._place)] = _line(event)
            items.append(self._value(event))
            self._place.pop()
        return items, event

    def _mapping(self) -> tuple[dict[str, Any], Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        place = self._place
        while type(event := self._next()) is not yaml.MappingEndEvent:
            if type(event) is not yaml.ScalarEvent:
                raise self._stop(
                    event, "has a key that is not text. Put a value that begins with { in quotes."
                )
            place.append(key := event.value)
            if self._lines is not None:
                self._lines[tuple(place)] = _line(event)
            if key == "<<" and event.implicit[0]:
                merged = self._merged(event) | merged
            else:
                if key in mapping:
                    self._note(event, TWICE)
                mapping[key] = self._value(self._next())
            place.pop()
        return merged | mapping if merged else mapping, event

    def _merged(self, event: Any) -> dict[str, Any]:
        value = self._value(self._next())
        merged: dict[str, Any] = {}
        for source in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise self._stop(event, "must be a mapping, or a list of mappings.")
            merged |= source
        return merged

    def _alias(self, event: Any) -> Any:
        if (anchored := self._anchors.get(event.anchor)) is None:
            raise self._stop(
                event,
                f"is *{event.anchor}, but no &{event.anchor} ends before it. If it is text, put it in quotes.",
            )
        self._aliased += anchored.characters
        if self._aliased > self._most_aliased:
            raise self._stop(
                event, f"makes the file's aliases stand for over {self._most_aliased:,} characters."
            )
        return anchored.value

    def _note(self, event: Any, message: str) -> None:
        if len(self._problems) >= MOST_PROBLEMS:
            raise self._stop(event, message)
        self._problems.append(at(tuple(self._place), message, _line(event)))

    def _stop(self, event: Any, message: str) -> UnreadableError:
        return UnreadableError(*self._problems, at(tuple(self._place), message, _line(event)))
