"""Waiting on a condition, never on the clock."""

import inspect
import time

# Settings for a test that is not about a sick database, which a stall of two seconds would otherwise look like.
PATIENT_CALLS = {"wheel_database_timeout": 30}


def wait_for(condition, timeout=60, *, what=None, ignore=(), interval=0.05):
    """Call `condition` until it returns something true, and return that.

    Exceptions in `ignore` count as "not yet". Ignore AssertionError to write the condition as assertions,
    and a failure then shows the values that were last compared.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        cause = None
        try:
            if last := condition():
                return last
        except ignore as error:
            last = cause = error
        if time.monotonic() > deadline:
            message = f"Waited {timeout} s for {what or _source(condition)}; it last gave {last!r}"
            raise AssertionError(message) from cause
        time.sleep(interval)


def _source(condition):
    try:
        return f"`{inspect.getsource(condition).strip()}`"
    except (OSError, TypeError):
        return repr(condition)
