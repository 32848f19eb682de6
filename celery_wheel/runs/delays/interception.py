"""Where an app's own calls reach the store: countdowns and revocations. Until one comes, nothing is imported."""

from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from celery.app.control import Control

if TYPE_CHECKING:
    from celery_wheel.context import Context

_POSITIONAL = ("name", "args", "kwargs", "countdown", "eta", "task_id")


def intercept_sending(context: "Context") -> None:
    app = context.app
    own = vars(app).get("send_task")

    def send(*args: Any, **options: Any) -> Any:
        # Looked up each time, since a tracer may patch the class later.
        return own(*args, **options) if own else type(app).send_task(app, *args, **options)

    def send_task(*args: Any, **options: Any) -> Any:
        context.switch_on()
        may_wait = options.get("countdown") or options.get("eta") or 3 < len(args) <= len(_POSITIONAL)
        if not may_wait or len(args) > len(_POSITIONAL) or not context.settings.url:
            return send(*args, **options)
        return context.diversion.send_task(send, dict(zip(_POSITIONAL, args, strict=False), **options))

    vars(send_task).update({"wheel_transparent": True} | ({"__wrapped__": own} if own else {}))
    app.send_task = send_task


@cache
def make_revoking_last() -> None:
    """`AsyncResult.revoke`, `app.control.revoke` and `celery control revoke` all end in a broadcast."""
    broadcast: Callable[..., Any] = Control.broadcast

    @wraps(broadcast)
    def revoking(control: Any, command: str, arguments: Any = None, *args: Any, **options: Any) -> Any:
        context = getattr(control.app, "wheel_context", None)
        if command in ("revoke", "terminate") and context and context.settings.url:
            from celery_wheel.runs.cancelling import try_to_revoke

            try_to_revoke(context, (arguments or {}).get("task_id"))
        return broadcast(control, command, arguments, *args, **options)

    Control.broadcast = revoking
