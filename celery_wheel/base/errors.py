"""The errors that users see. Each message names the thing, the cause and the mend."""

from collections.abc import Iterable
from difflib import get_close_matches

# What reading a stored row can raise if it was corrupted by hand.
CORRUPT_ROW_ERRORS = (ValueError, TypeError, ArithmeticError)


class WheelError(Exception):
    """The base of every error that this package raises on purpose."""


class ConfigError(WheelError):
    """A setting is wrong or missing, or does not fit what is already stored."""


class InvalidError(WheelError, ValueError):
    """A definition or an argument was refused, and nothing was changed."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        """The name of the argument or keyword that was refused, if one was to blame."""


class NotFoundError(WheelError, LookupError):
    """No schedule, run or workflow has that name."""


class ConflictError(WheelError):
    """The thing exists, but its source or state does not allow this change."""


class StoreError(WheelError):
    """The database failed. A write that was under way may or may not have been committed."""


class BrokerError(WheelError):
    """The broker failed. Messages that were under way may or may not have arrived."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known word, or nothing if none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
