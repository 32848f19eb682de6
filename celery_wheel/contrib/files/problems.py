"""What is wrong with a file, and where."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_wheel.core.errors import InvalidError

# The keys and list positions that lead to a value.
Place = tuple[str | int, ...]

MOST_PROBLEMS = 20
_LONGEST_MESSAGE = 600


class Problem(NamedTuple):
    message: str
    place: Place = ()
    line: int | None = None


class UnreadableError(Exception):
    """A parser's complaints. It does not know the file's name."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = problems


class FileError(InvalidError):
    """Its message has a line for each problem."""

    def __init__(self, name: str, problems: Sequence[Problem]) -> None:
        self.problems = problems[:MOST_PROBLEMS]
        self.lines = [
            f"{name}{f':{line}' if line else ''}: {_shortened(message)}" for message, _, line in self.problems
        ]
        if len(problems) > MOST_PROBLEMS:
            self.lines.append(f"{name}: These are only the first {MOST_PROBLEMS} problems.")
        super().__init__("\n".join(self.lines))


def at(place: Place, message: str, line: int | None = None) -> Problem:
    """A problem whose message begins with its place, as in "Schedule 'a': kwargs.size"."""
    parts = [str(key + 1) if isinstance(key, int) else key for key in place]
    subject = ".".join(parts)
    if len(place) > 1 and place[0] in ("schedules", "workflows"):
        which = f"number {parts[1]}" if isinstance(place[1], int) else repr(place[1])
        subject = f"{parts[0][:-1].capitalize()} {which}{': ' if parts[2:] else ''}{'.'.join(parts[2:])}"
    return Problem(f"{subject or 'The file'} {message}", place, line)


def _shortened(message: str) -> str:
    """A message may quote a value of any size. Its end holds the mend."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} … {message[-half:]}"
