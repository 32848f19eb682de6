"""Reading a file into drafts, with all of its problems at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.text import check_name
from celery_wheel.context import Context
from celery_wheel.contrib.files.document import TWICE, Format, parse
from celery_wheel.contrib.files.entries import keywords_of, steps_of
from celery_wheel.contrib.files.models import ScheduleFile
from celery_wheel.contrib.files.problems import MOST_PROBLEMS, FileError, Place, Problem, UnreadableError, at
from celery_wheel.runs.rules.keywords import check_workflow_name
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.keywords import check_group
from celery_wheel.schedules.rules.stored import Draft
from celery_wheel.workflows.drafting import graph_of
from celery_wheel.workflows.rules.graphs import WorkflowDraft

T = TypeVar("T")

LARGEST_FILE_BYTES = 256 * 2**20
SECTIONS = ("schedules", "workflows")
_TOP_KEYS = tuple(ScheduleFile.model_fields)


@dataclass(frozen=True)
class Contents:
    """The checked schedules and workflows of a file."""

    group: str | None
    schedules: list[Draft]
    workflows: list[WorkflowDraft]


def read_file(
    context: Context,
    data: bytes,
    name: str,
    format: Format,
    group: str | None = None,
    default_group: str | None = None,
) -> Contents:
    """Check a file, or raise `FileError`. It must agree with `group`, but may override `default_group`."""
    if len(data) > LARGEST_FILE_BYTES:
        raise FileError(
            name, [Problem(f"The file is over the limit of {LARGEST_FILE_BYTES >> 20} MiB. Split it.")]
        )
    try:
        reader = _Reader(context, parse(data, format))
    except UnreadableError as error:
        raise FileError(name, error.problems) from None
    contents = reader.read(group, default_group)
    if reader.problems:
        # Lines cost time to note, so they are found only now.
        lines: dict[Place, int] = {}
        parse(data, format, lines)
        raise FileError(
            name, [problem._replace(line=_line_of(problem.place, lines)) for problem in reader.problems]
        )
    return contents


class _Reader:
    """Turns a parsed file into drafts, and collects its problems."""

    def __init__(self, context: Context, document: Any) -> None:
        if not isinstance(document, dict) or not document:
            raise UnreadableError(Problem("The file must be a mapping with the key schedules."))
        self.problems: list[Problem] = []
        self._document = document
        self._drafter = Drafter(context)
        self._group: str | None = None
        self._is_group_named = False

    def read(self, group: str | None, default_group: str | None) -> Contents:
        for key in self._document:
            # Those are for anchors, and for editors.
            if key not in _TOP_KEYS and not key.startswith(("x-", "$")):
                mend = suggest(key.lower(), _TOP_KEYS) or " Schedules go under the key schedules."
                self.problems.append(Problem(f"There is no top-level key {key!r}.{mend}", (key,)))
        if not self.problems and self._document.keys().isdisjoint(SECTIONS):
            self.problems.append(Problem("The file lacks the key schedules."))
        try:
            self._choose_group(group, default_group)
        except InvalidError as error:
            self.problems.append(Problem(str(error), ("group",)))
        workflows = self._section("workflows", self._workflow)
        return Contents(self._group, self._section("schedules", self._schedule), workflows)

    def _choose_group(self, given: str | None, default: str | None) -> None:
        written = self._document.get("group")
        named = {check_group(one) for one in (given, written) if one is not None and one is not False}
        if len(named) > 1:
            raise InvalidError(f"group is {written!r} in the file, but {given!r} was asked for. Remove one.")
        if named:
            self._group, self._is_group_named = named.pop(), True
        elif written is None and default is not None:
            self._group = check_group(default)

    def _schedule(self, name: str, entry: dict[str, Any]) -> Draft:
        return self._drafter.draft_named(name, keywords_of(entry) | {"group": self._group_of(entry)})

    def _workflow(self, name: str, entry: dict[str, Any]) -> WorkflowDraft:
        self._drafter.workflows.add(check_workflow_name(name))
        return WorkflowDraft(name, graph_of(self._drafter, steps_of(entry)), self._group_of(entry))

    def _group_of(self, entry: dict[str, Any]) -> str | None:
        if (group := entry.get("group")) is None:
            return self._group
        if group != self._group and self._is_group_named:
            raise InvalidError(f"group is {group!r}, but the file's is {self._group!r}. Remove it.", "group")
        return check_group(group)

    def _section(self, section: str, read: Callable[[str, dict[str, Any]], T]) -> list[T]:
        found = []
        for key, name, entry in self._entries(section):
            try:
                found.append(read(check_name(name), entry))
            except InvalidError as error:
                place = (section, key, *(error.field.split(".") if error.field else ()))
                subject = f"{section[:-1].capitalize()} {name!r}"
                self.problems.append(Problem(f"{subject}: {error}", place))
        return found

    def _entries(self, section: str) -> Iterator[tuple[str | int, Any, dict[str, Any]]]:
        """Yield each entry's key in the section, its name and its keywords."""
        entries = self._document.get(section, {})
        if not isinstance(entries, dict | list):
            self.problems.append(at((section,), "must be a mapping or a list. For none at all, write {}."))
            return
        names = set()
        keyed: Any = entries.items() if isinstance(entries, dict) else enumerate(entries)
        for key, entry in keyed:
            if len(self.problems) > MOST_PROBLEMS:
                return
            if not isinstance(entry, dict):
                self.problems.append(at((section, key), f"must be a mapping of keywords, not {entry!r}."))
            elif not isinstance(name := entry.get("name", key), str):
                self.problems.append(at((section, key), "needs a name, which must be text."))
            elif isinstance(key, str) and name != key:
                self.problems.append(at((section, key, "name"), f"is {name!r}, unlike its key. Remove it."))
            elif name in names:
                self.problems.append(at((section, name), TWICE)._replace(place=(section, key)))
            else:
                names.add(name)
                yield key, name, entry


def _line_of(place: Place, lines: dict[Place, int]) -> int | None:
    return next(
        (lines[place[:length]] for length in range(len(place), 0, -1) if place[:length] in lines), None
    )
