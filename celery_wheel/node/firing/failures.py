"""Tells a failure to build that will pass from one that will not."""

from traceback import walk_tb

from celery.backends.base import Backend
from celery.beat import SchedulingError
from celery.exceptions import ImproperlyConfigured
from kombu.exceptions import OperationalError, SerializationError

from celery_wheel.base.errors import WheelError
from celery_wheel.base.text import describe_error

# A result backend raises these for something that it will never take, such as a chord on `rpc://`.
_BACKEND_REFUSALS = (NotImplementedError, ImproperlyConfigured, SerializationError, TypeError, ValueError)


class UnavailableError(WheelError):
    """The run needs something that this node does not have for now, such as an object from code."""


def explain(error: BaseException) -> tuple[str, bool]:
    """Return the error's text, and whether its cause lies outside the run, so that it is worth trying again."""
    cause = (error.__context__ or error) if isinstance(error, SchedulingError) else error
    # An override that sends by itself meets the broker's failures while it builds.
    is_transient = isinstance(cause, OperationalError | UnavailableError) or _is_backend_outage(cause)
    return str(cause) if isinstance(cause, WheelError) else describe_error(cause), is_transient


def _is_backend_outage(error: BaseException) -> bool:
    """Whether the result backend failed, to which a chord or a group writes as it is built.

    Each backend raises its own driver's errors, so they are known by where they come from.
    """
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    return not isinstance(error, _BACKEND_REFUSALS) and any(
        isinstance(frame.f_locals.get("self"), Backend) for frame in frames
    )
