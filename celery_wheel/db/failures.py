"""Tells apart the database errors that we act on, and words every error for the user."""

from enum import Enum, auto

from sqlalchemy.exc import SQLAlchemyError

from celery_wheel.base.errors import StoreError


class Failure(Enum):
    """The kind of a database's error."""

    # The transaction was undone for the sake of another, and may simply be run again.
    DEADLOCK = auto()
    # The server takes no writes. After a fail-over, a new connection reaches one that does.
    READ_ONLY = auto()
    # Another connection has held a SQLite file for as long as ours would wait.
    FILE_LOCKED = auto()
    OTHER = auto()


# By MySQL's number, PostgreSQL's SQLSTATE, or SQLite's text.
_BY_CODE: dict[object, Failure] = {
    **dict.fromkeys((1213, "40001", "40P01"), Failure.DEADLOCK),
    **dict.fromkeys((1290, 1792, 1836, 1874, "25006"), Failure.READ_ONLY),
    "database is locked": Failure.FILE_LOCKED,
}


def failure_of(error: SQLAlchemyError) -> Failure:
    """Classify an error by the code that its driver gave."""
    original = getattr(error, "orig", None)
    code = getattr(original, "sqlstate", None)
    # PyMySQL has a SQLSTATE too, but only its numbers are exact.
    first = next(iter(getattr(original, "args", ())), None)
    return _BY_CODE.get(first if isinstance(first, int) else code or str(first), Failure.OTHER)


def store_error(label: str, error: SQLAlchemyError) -> StoreError:
    """Make the error that users see. It has the server's own words, and not the statement or its values."""
    cause = " ".join(str(getattr(error, "orig", None) or error).split())
    if failure_of(error) is Failure.READ_ONLY:
        return read_only_error(label)
    return StoreError(f"The database {label} failed: {cause}")


def read_only_error(label: str) -> StoreError:
    """Make the error for a server that takes no writes."""
    return StoreError(
        f"The database {label} is read-only. Unless a fail-over is under way, give the address of the primary."
    )
