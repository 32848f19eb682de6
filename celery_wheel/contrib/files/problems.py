"""What is wrong with a file, and where."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_wheel.base.errors import InvalidError

# The keys and list positions that lead to a value.
Place = tuple[str | int, ...]

MOST_PROBLEMS = 20
_LONGEST_MESSAGE = 600


class Problem(NamedTuple):
    """One thing that is wrong with a file, and where it stands."""

    message: str
    place: Place = ()
    line: int | None = None


class UnreadableError(Exception):
    """A parser's complaints. It does not know the file's name."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = problems


class FileError(InvalidError):
    """A file was refused. The message has a line for each problem."""

    def __init__(self, name: str, problems: Sequence[Problem]) -> None:
        self.problems = problems[:MOST_PROBLEMS]
        self.lines = [
            f"{name}{f':{line}' if line else ''}: {_shortened(message)}" for message, _, line in self.problems
        ]
        if len(problems) > MOST_PROBLEMS:
            self.lines.append(f"{name}: These are only the first {MOST_PROBLEMS} problems.")
        super().__init__("\n".join(self.lines))


def at(place: Place, message: str, line: int | None = None) -> Problem:
    """Make a problem whose message begins with its place, as in "Schedule 'a': kwargs.size"."""
    parts = [str(key + 1) if isinstance(key, int) else key for key in place]
    subject = ".".join(parts)
    if len(place) > 1 and place[0] in ("schedules", "workflows"):
        which = f"number {parts[1]}" if isinstance(place[1], int) else repr(place[1])
        subject = f"{parts[0][:-1].capitalize()} {which}{': ' if parts[2:] else ''}{'.'.join(parts[2:])}"
    return Problem(f"{subject or 'The file'} {message}", place, line)


def syntax_problem(format: str, text: str, line: int, column: int, cause: str) -> Problem:
    """Word a parser's error, and add the likely mistake. `line` and `column` count from 1."""
    lines = text.split("\n")
    before, here = "".join(lines[max(line - 3, 0) : line - 1]), "".join(lines[line - 1 : line])
    before, rest = before + here[: column - 1], here[column - 1 :]
    hints = (
        ("\xa0" in before + rest, "There is a no-break space here or just above. Type a plain space."),
        (rest.startswith(("\u201c", "\u2018")), "Use straight quotes."),
        (rest.startswith("```"), "Remove the Markdown fence."),
        (format == "yaml" and "\t" in here, "Indent with spaces, not tabs."),
        (format == "yaml" and "*" in before[-1:] + rest[:1], "Put a value that begins with * in quotes."),
        (format == "yaml" and rest.startswith("@"), "Put a value that begins with @ in quotes."),
        (format == "json" and rest.startswith(("/", "#")), "JSON has no comments."),
        (format == "json" and before.rstrip().endswith(",") and rest[:1] in "]}", "Remove the last comma."),
        (cause.startswith("Cannot overwrite"), f"{here.partition('=')[0].strip()} is given twice."),
    )
    hint = next((f" {hint}" for applies, hint in hints if applies), "")
    return Problem(f"This is not valid {format.upper()}, at column {column}: {cause}.{hint}", (), line)


def _shortened(message: str) -> str:
    """Cut the middle out of a message that quotes a long value, since its end says what to do."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} … {message[-half:]}"
