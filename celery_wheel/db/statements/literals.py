"""Values written straight into a statement. One that needs any escaping is left to the driver."""

from typing import Any


def literal_of(value: object) -> str | None:
    """The value as SQL, or None if it needs escaping."""
    if value is None:
        return "NULL"
    if (kind := type(value)) is int or kind is bool:
        return str(value)
    return f"'{value}'" if type(value) is str and _is_plain(value) else None


def literals_of(column: tuple[Any, ...]) -> list[str] | None:
    """As `literal_of` gives them, but judged all at once. None if any of them needs escaping."""
    if column and column[0] == column[-1] and column.count(column[0]) == len(column):
        return [one] * len(column) if (one := literal_of(column[0])) else None
    kinds = set(map(type, column)) - {type(None)}
    if kinds <= {int, bool}:
        return ["NULL" if value is None else str(value) for value in column]
    if kinds == {str} and _is_plain("".join(filter(None, column))):
        return ["NULL" if value is None else f"'{value}'" for value in column]
    return None


def _is_plain(text: str) -> bool:
    """Between single quotes, only these mean anything to a server in any mode, or to a driver."""
    return not ("'" in text or "\\" in text or "%" in text or "\0" in text)
