"""How a call fails."""

from celery_wheel.base.errors import WheelError


class HttpError(WheelError):
    """A call to an outside service failed. `status` is None unless the service refused it with one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        # Result backends rebuild an exception from its args.
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


class TransientError(HttpError):
    """A failure that a later attempt may not meet. `asked_s` is the wait that the service asked for."""

    def __init__(self, message: str, status: int | None = None, asked_s: float = 0) -> None:
        super().__init__(message, status)
        self.asked_s = asked_s
