"""What templates use to write links, times and numbers. A method that returns markup escapes what goes in it."""

import json
import re
from datetime import datetime, tzinfo
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from zlib import crc32

from tornado.web import StaticFileHandler

from celery_wheel.base.durations import rough_duration
from celery_wheel.base.instants import to_datetime
from celery_wheel.base.secrets import hide_in_json
from celery_wheel.base.wording import relative_time, show_count, time_taken
from celery_wheel.flower.web.redacting import TaskField, error_of, note_of
from celery_wheel.flower.web.routing import HOME, ROWS, path_of
from celery_wheel.flower.web.sets import Listing
from celery_wheel.monitor.rules.concerns import MOST_COUNTED
from celery_wheel.runs.run import Run
from celery_wheel.schedules.schedule import Schedule
from celery_wheel.workflows.workflow import WorkflowRun

STATIC = Path(__file__).with_name("static")
MISSING = '<span class="value-missing">&mdash;</span>'
_LONGEST_SHOWN = 20_000
# How many earlier pages of a list "Previous" can go back through. They are all named in the address.
_MOST_REMEMBERED = 20
_TONES = {
    "good": ("active", "succeeded", "leader", "idle"),
    "busy": ("sending", "sent", "running", "busy", "member"),
    "warn": ("paused", "held", "missed", "draining", "overloaded"),
    "bad": ("flagged", "failed", "lost"),
}


def counted(count: int, noun: str = "") -> str:
    return show_count(count, noun, MOST_COUNTED)


def lateness_text(length_s: float) -> str:
    if length_s < 0.01:
        return f"{round(length_s * 1000, 2):g}ms"
    return f"{length_s:.2g}s" if 1 <= length_s < 10 else rough_duration(length_s)


def readable_json(value: object) -> str:
    """Write JSON that escapes only half of a surrogate pair, which no page can hold."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


class View:
    """The helpers that a template has as `ui`, for one request."""

    count, lateness = staticmethod(counted), staticmethod(lateness_text)
    rows = ROWS

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        wheel = handler.caller.wheel
        self.home = handler.prefix + HOME
        self.why_locked: str | None = handler.why_locked()
        self.can_change = self.why_locked is None
        self.refreshes: bool = handler.refreshes
        self.zone = wheel.app.timezone
        self.now = to_datetime(wheel.context.clock.now_us())

    def url(self, *parts: str, **query: object) -> str:
        return f"{self.home}{path_of(parts)}{_query(query)}"

    def here(self, **query: object) -> str:
        return f"{self._handler.request.path}{_query(query)}"

    def pager(self, next: str | None, filters: dict[str, object]) -> dict[str, str]:
        """Make the links to the other pages of a list. The query's `back` holds where the earlier ones began."""
        query, links = self._handler.query(), {}
        after, back = query.get("after"), query["back"].split("\n") if "back" in query else []

        def link(*starts: str) -> str:
            earlier = "\n".join(starts[-_MOST_REMEMBERED:-1])
            return self.here(**filters, after=starts[-1] if starts else None, back=earlier or None)

        if back:
            links["First page"] = link()
        if after:
            links["Previous page"] = link(*back)
        if next:
            links["Next page"] = link(*back, *([after] if after else []), next)
        return links

    def static(self, name: str) -> str:
        settings = {"static_path": str(STATIC), "static_url_prefix": f"{self.home}/static/"}
        return StaticFileHandler.make_static_url(settings, name)

    def task_url(self, task_id: str) -> str | None:
        """Link to Flower's own page of a task, if it has one."""
        return (
            self._handler.prefix + path_of(("task", task_id)) if self._handler.knows_task(task_id) else None
        )

    def worker(self, hostname: str) -> str:
        """Write a worker's name, as a link if Flower has a page for it."""
        url = self._handler.prefix + path_of(("worker", hostname))
        name = escape(hostname)
        return f'<a href="{escape(url)}">{name}</a>' if self._handler.knows_worker(hostname) else name

    def colour(self, name: str) -> str:
        """Pick a colour that stays with a name, whichever others come and go."""
        digest = crc32(name.encode())
        return f"hsl({digest % 360} 55% {35 + digest // 360 % 3 * 10}%)"

    def clock(self, at: datetime, form: str = "%Y-%m-%d %H:%M:%S %Z", zone: tzinfo | None = None) -> str:
        try:
            return at.astimezone(zone or self.zone).strftime(form)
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
        """Write a name so that a long one breaks between its words."""
        return re.sub("(?<=[._:/])", "<wbr>", escape(name))

    def link(self, text: str, *parts: str) -> str:
        return f'<a href="{escape(self.url(*parts))}">{escape(text)}</a>'

    def json(self, value: object) -> str:
        text = readable_json(value)
        if (more := len(text) - _LONGEST_SHOWN) > 0:
            text = f"{text[:_LONGEST_SHOWN]}… and {show_count(more, 'more character')}"
        return f'<code class="wheel-json">{escape(text)}</code>'

    def redacted(self, task: str, field: str, value: object, stand_in: str | None = None) -> str:
        """Write `args`, `kwargs` or a `result`, without secrets or what `argsrepr` or `format_task` hides."""
        return self.json(hide_in_json(self.formatted(task, field, stand_in or value)))

    def formatted(self, task: str, field: Any, value: object) -> Any:
        """Return a field of a task, such as its `exception`, as Flower's `format_task` leaves it."""
        return self._handler.formatted(TaskField(task, field, value))

    def error(self, run: Run | WorkflowRun) -> Any:
        return self._handler.formatted(error_of(run))

    def note(self, schedule: Schedule) -> Any:
        note = note_of(schedule)
        return self._handler.formatted(note) if isinstance(note, TaskField) else note

    def tone(self, state: str) -> str:
        return "wheel-" + next((tone for tone, states in _TONES.items() if state in states), "plain")

    def badge(self, state: str) -> str:
        return f'<span class="wheel-badge {self.tone(state)}">{escape(state)}</span>'

    def button(self, label: str, action: str, values: object, kind: str = "secondary", **data: str) -> str:
        """Write a button that posts `values` to an action. `data` may hold a page to go to `then`."""
        if not self.can_change:
            return ""
        data |= {"action": f"{self.home}/actions{action}", "values": json.dumps(values)}
        attributes = "".join(f' data-{name}="{escape(value)}"' for name, value in data.items())
        return f'<button type="button" class="btn btn-sm btn-outline-{kind}"{attributes}>{escape(label)}</button>'

    def buttons(self, listing: Listing[Any], item: object, *labels: str, **data: str) -> str:
        """Write a button for each verb that applies to an item, of those with these labels or of all."""
        values = {"seen": [listing.token(item)]}
        return " ".join(
            self.button(verb.label, listing.path(verb), values, verb.tone, **data)
            for verb in listing.verbs
            if verb.applies(item) and (verb.label in labels or not labels)
        )

    def tick(self, listing: Listing[Any], item: object) -> str:
        """Write the cell by which a row is selected."""
        label, token = escape(f"Select {listing.title(item)}"), escape(listing.token(item))
        box = f'<input class="form-check-input" type="checkbox" name="seen" value="{token}" aria-label="{label}">'
        return f'<td class="wheel-check">{box}</td>' if self.can_change else ""

    def row_id(self, name: str) -> str:
        """Make the id by which the script knows a row again when it refreshes the page."""
        return f"row{path_of([name])}"


def _query(values: dict[str, object]) -> str:
    given = urlencode({name: value for name, value in values.items() if value is not None})
    return given and f"?{given}"
