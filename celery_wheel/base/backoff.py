"""The one rule for waiting longer after each failure."""

# More doublings than this pass any limit, and many more would overflow a float.
_MOST_DOUBLINGS = 64


def backoff_s(failures: int, first_s: float, longest_s: float) -> float:
    """Return the wait that follows so many earlier failures. It doubles from `first_s` up to `longest_s`."""
    return min(first_s * 2.0 ** min(failures, _MOST_DOUBLINGS), longest_s)
