"""What templates use to write links, times and numbers. A method that returns markup escapes what goes in it."""

import json
import re
from datetime import datetime
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from celery.events.state import Task
from flower.utils.tasks import get_task_by_id
from tornado.web import StaticFileHandler

from celery_wheel.base.durations import rough_duration
from celery_wheel.base.instants import to_datetime
from celery_wheel.base.wording import relative_time, show_count, time_taken
from celery_wheel.monitor.overview import MOST_COUNTED

STATIC = Path(__file__).with_name("static")
MISSING = '<span class="value-missing">&mdash;</span>'
_TONES = {
    "good": ("active", "succeeded", "leader", "idle"),
    "busy": ("sending", "sent", "running", "busy", "member"),
    "warn": ("paused", "missed", "draining", "overloaded"),
    "bad": ("flagged", "failed", "lost"),
}


def counted(count: int, noun: str = "") -> str:
    return show_count(count, noun, MOST_COUNTED)


def lateness_text(length_s: float) -> str:
    if length_s < 0.01:
        return f"{round(length_s * 1000, 2):g}ms"
    return f"{length_s:.2g}s" if 1 <= length_s < 10 else rough_duration(length_s)


def readable_json(value: object) -> str:
    """Only half of a surrogate pair, which no page can hold, is escaped."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


class View:
    count, lateness = staticmethod(counted), staticmethod(lateness_text)

    def __init__(self, handler: Any) -> None:
        self._handler, self._flower = handler, handler.application
        self.home = f"{handler.prefix}/wheel"
        self.why_locked: str | None = handler.why_locked()
        self.can_change = self.why_locked is None
        self.refreshes = bool(self._flower.options.auto_refresh)
        self.zone = self._flower.capp.timezone
        self.now = to_datetime(handler.caller.wheel.context.clock.now_us())

    def url(self, *parts: str, **query: object) -> str:
        return f"{self.home}{_path(parts)}{_query(query)}"

    def here(self, **query: object) -> str:
        return f"{self._handler.request.path}{_query(query)}"

    def api(self, *parts: str) -> str:
        return f"{self._handler.prefix}/api/wheel{_path(parts)}"

    def static(self, name: str) -> str:
        settings = {"static_path": str(STATIC), "static_url_prefix": f"{self.home}/static/"}
        return StaticFileHandler.make_static_url(settings, name)

    def task_url(self, task_id: str) -> str | None:
        """Flower has a page only for a task whose events it has seen."""
        is_known = get_task_by_id(self._flower.events, task_id) is not None
        return f"{self._handler.prefix}{_path(('task', task_id))}" if is_known else None

    def clock(self, at: datetime, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
        try:
            return at.astimezone(self.zone).strftime(form)
        except OverflowError:
            return at.isoformat()

    def time(self, at: datetime | None, in_full: bool = False) -> str:
        if at is None:
            return MISSING
        relative = relative_time(at, self.now)
        text = f'{self.clock(at)} <span class="wheel-muted">({relative})</span>' if in_full else relative
        return f'<time datetime="{at.isoformat()}" title="{self.clock(at)}">{text}</time>'

    def took(self, began: datetime | None, ended: datetime | None) -> str:
        return time_taken(began, ended) or MISSING

    def text(self, value: object) -> str:
        return MISSING if value is None or value == "" else escape(str(value))

    def name(self, name: str) -> str:
        """A long one breaks between its words."""
        return re.sub("(?<=[._:/])", "<wbr>", escape(name))

    def shortened(self, text: str, most: int) -> str:
        return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"

    def link(self, text: str, *parts: str) -> str:
        return f'<a href="{escape(self.url(*parts))}">{escape(text)}</a>'

    def json(self, value: object) -> str:
        return f'<code class="wheel-json">{escape(readable_json(value))}</code>'

    def arguments(self, task: str, field: str, value: object, stand_in: str | None = None) -> str:
        """`args` or `kwargs`. What Celery's `argsrepr` or Flower's `format_task` hides elsewhere is hidden here."""
        event = Task(name=task, **{"args": "[]", "kwargs": "{}", field: stand_in or repr(value)})
        shown = getattr(self._handler.format_task(event), field)
        return self.json(value if shown == repr(value) else shown)

    def tone(self, state: str) -> str:
        return "wheel-" + next((tone for tone, states in _TONES.items() if state in states), "plain")

    def badge(self, state: str) -> str:
        return f'<span class="wheel-badge {self.tone(state)}">{escape(state)}</span>'

    def button(
        self, label: str, url: str, done: str, body: object = None, kind: str = "secondary", **data: str
    ) -> str:
        """Sends `body` to REST. `data` may hold `method`, a question to `ask` first and a page to go to `then`."""
        if not self.can_change:
            return ""
        values = {"url": url, "done": done, "body": json.dumps(body or {}), **data}
        attributes = "".join(f' data-{name}="{escape(value)}"' for name, value in values.items())
        return f'<button type="button" class="btn btn-sm btn-outline-{kind}"{attributes}>{escape(label)}</button>'


def _query(values: dict[str, object]) -> str:
    given = urlencode({name: value for name, value in values.items() if value is not None})
    return given and f"?{given}"


def _path(parts: tuple[str, ...]) -> str:
    return "".join(f"/{quote(part, safe='')}" for part in parts)
