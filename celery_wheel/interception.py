"""Routes an app's own calls to the store: countdowns and revocations.

Until the first such call comes, nothing that needs SQLAlchemy is imported, so defining an app stays quick.
"""

import logging
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import TYPE_CHECKING, Any

from celery.app.control import Control

from celery_wheel.base.errors import WheelError
from celery_wheel.context import Context
from celery_wheel.limits.rules import needs

if TYPE_CHECKING:
    from celery_wheel.db.database import Database
    from celery_wheel.runs.cancelling import Canceller

logger = logging.getLogger(__name__)

_POSITIONAL = ("name", "args", "kwargs", "countdown", "eta", "task_id")


def switch_on(context: Context) -> None:
    """Change how the app sends and revokes tasks, if `wheel_url` is set."""
    if context.settings.url:
        context.route_tasks()
        switch_on_at_first_send(context)


def switch_on_at_first_send(context: Context) -> None:
    """Like `switch_on`, but read no setting yet. They are seldom complete where `Wheel(app)` is written."""
    _intercept_revoking()
    context.shared(_intercept_sending)


def canceller(context: Context) -> "Canceller":
    """Return what cancels runs, along with all that follows for their schedules and workflows."""
    from celery_wheel.runs.cancelling import Canceller
    from celery_wheel.workflows.sql import lifecycle

    return Canceller(context, lifecycle.end)


def revoke(context: Context, task_ids: object) -> None:
    """Cancel the unstarted runs of revoked tasks."""
    canceller(context).revoke(task_ids)


def try_to_revoke(context: Context, task_ids: object) -> None:
    """Call `revoke` for a caller who goes on to broadcast the revocation, whatever the store says."""
    from celery_wheel.db.breaker import fail_fast

    try:
        with fail_fast(has_fallback=True):
            revoke(context, task_ids)
    except WheelError as error:
        logger.warning("This revocation will last only if a worker receives it. %s", error)


def settle_revocations(context: Context, database: "Database") -> bool:
    """Finish one batch of the cancellations that their callers could not. Returns whether there may be more."""
    return canceller(context).settle(database)


def _intercept_sending(context: Context) -> None:
    app = context.app
    own = vars(app).get("send_task")

    @lru_cache(maxsize=1024)
    def is_limited(task: str) -> bool:
        return needs.is_limited(task, context.settings.limits)

    def send(*args: Any, **options: Any) -> Any:
        # Looked up each time, since a tracer may patch the class later.
        return own(*args, **options) if own else type(app).send_task(app, *args, **options)

    def send_task(*args: Any, **options: Any) -> Any:
        context.route_tasks()
        if context.settings.limits and is_limited(str(args[0] if args else options.get("name"))):
            options["headers"] = {**(options.get("headers") or {}), needs.SENT_HEADER: context.clock.now_us()}
        may_wait = options.get("countdown") or options.get("eta") or 3 < len(args) <= len(_POSITIONAL)
        if not may_wait or len(args) > len(_POSITIONAL) or not context.settings.url:
            return send(*args, **options)
        from celery_wheel.runs.delays.countdowns import Diversion

        return context.shared(Diversion).send_task(
            send, dict(zip(_POSITIONAL, args, strict=False), **options)
        )

    vars(send_task).update({"wheel_transparent": True} | ({"__wrapped__": own} if own else {}))
    app.send_task = send_task


@cache
def _intercept_revoking() -> None:
    """Wrap the broadcast in which `AsyncResult.revoke`, `app.control.revoke` and `celery control` all end."""
    broadcast: Callable[..., Any] = Control.broadcast

    @wraps(broadcast)
    def revoking(control: Any, command: str, arguments: Any = None, *args: Any, **options: Any) -> Any:
        context = getattr(control.app, "wheel_context", None)
        if command in ("revoke", "terminate") and context and context.settings.url:
            try_to_revoke(context, (arguments or {}).get("task_id"))
        return broadcast(control, command, arguments, *args, **options)

    Control.broadcast = revoking
