"""Everything that we use of Flower's insides. It has no plug-in interface."""

from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from celery.events.state import Task
from flower.api import BaseApiHandler
from flower.app import Flower
from flower.views import BaseHandler
from flower.views.monitor import Metrics as MetricsHandler

__all__ = ["ApiHandler", "Handler", "MetricsHandler", "before_listening", "templates_with_tab"]


@cache
def before_listening(extend: Callable[[Any], None]) -> None:
    """Have each Flower application passed to `extend` just before it opens its port."""
    listen = Flower.start_http_server

    @wraps(listen)
    def start_http_server(flower: Any) -> Any:
        extend(flower)
        return listen(flower)

    Flower.start_http_server = start_http_server


def templates_with_tab(flower: Any, tab: str) -> dict[str, str]:
    """Read Flower's own templates, with this markup added to the tabs of the navigation bar."""
    folder = Path(flower.settings["template_path"])
    sources = {path.name: path.read_text("utf-8") for path in folder.glob("*.html")}
    # The bar has no block to extend. Its first list holds the tabs.
    sources["navbar.html"] = sources["navbar.html"].replace("</ul>", f"{tab}</ul>", 1)
    return sources


class Handler(BaseHandler):  # type: ignore[misc]
    """A request handler with Flower's login, and with what Flower knows of its options and events."""

    @property
    def is_read_only(self) -> bool:
        return bool(self.application.options.read_only)

    @property
    def has_basic_auth(self) -> bool:
        return bool(self.application.options.basic_auth)

    @property
    def allows_api(self) -> bool:
        """Whether Flower has a login, or has been opened to anyone on purpose."""
        return bool(self.has_basic_auth or self.application.options.auth or self.unauthenticated_api)

    @property
    def refreshes(self) -> bool:
        return bool(self.application.options.auto_refresh)

    def knows_task(self, task_id: str) -> bool:
        """Tell whether Flower has a page for a task, as it has once it has seen the task's events."""
        return task_id in self.application.events.state.tasks

    def knows_worker(self, hostname: str) -> bool:
        """Tell whether Flower has a page for a worker, as it has once it has inspected it."""
        return hostname in self.application.workers

    def redacted(self, task: str, field: str, text: str) -> Any:
        """Pass a task's `args`, `kwargs` or `result` through the user's `format_task`, as Flower's pages do."""
        event = Task(name=task, **{"args": "[]", "kwargs": "{}", field: text})
        return getattr(self.format_task(event), field)


class ApiHandler(Handler, BaseApiHandler):  # type: ignore[misc]
    """A handler that answers 401 unless `allows_api`."""
