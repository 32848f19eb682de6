"""Flower's rules of login, read-only mode and XSRF, applied once to every route."""

import asyncio
import json
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn
from urllib.parse import urlparse

from prometheus_client import generate_latest
from tornado.web import HTTPError, authenticated

from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError, StoreError, WheelError
from celery_wheel.compat import flower
from celery_wheel.flower.web.calling import Caller, call, model_of
from celery_wheel.flower.web.dialogs import Done, Fragment
from celery_wheel.flower.web.redacting import TaskField
from celery_wheel.flower.web.routing import Json, Route, name_in_path
from celery_wheel.flower.web.view import View
from celery_wheel.monitor import metrics

LARGEST_BODY_BYTES = 16_000_000
_STATUSES = {InvalidError: 400, NotFoundError: 404, ConflictError: 409}


class _Routed(flower.Handler):
    def initialize(self, routes: dict[str, Route], caller: Caller, prefix: str) -> None:
        self.routes, self.caller, self.prefix = routes, caller, prefix

    def query(self) -> dict[str, Any]:
        """Read the query. A read ignores blanks, as from an empty box, but a change must not lose a filter so."""
        given = self.request.query_arguments.items()
        values = {name: self.decode_argument(some[-1], name) for name, some in given}
        return {name: value for name, value in values.items() if value or self.request.method != "GET"}

    def formatted(self, one: TaskField) -> Any:
        """Return a value as it is, or else the text that `format_task` has made of it."""
        # In Celery's events only errors are plain text. Arguments that are text here are an `argsrepr` already.
        text = one.value if isinstance(one.value, str) and one.field != "result" else repr(one.value)
        shown = self.redacted(one.task, one.field, text) if one.value else text
        return one.value if shown == text else shown

    def why_locked(self) -> str | None:
        """Say why nothing can be changed through this Flower, if nothing can."""
        if self.is_read_only:
            return "Flower is in read-only mode, so nothing can be changed."
        if not self.allows_api:
            return (
                "Flower has no login, so nothing can be changed. "
                "Set --basic-auth or --auth, or FLOWER_UNAUTHENTICATED_API=true."
            )
        return None


class PageHandler(_Routed):
    """Draws a page. A page only reads, and its buttons post to actions."""

    @authenticated
    async def get(self, **path: str) -> None:
        route, wheel = self.routes["GET"], self.caller.wheel
        function, template = route.function, f"{route.feature}/{route.function.__name__}"
        known = model_of(function).model_fields
        values = {name: value for name, value in self.query().items() if name in known} | _names(path)

        def read() -> Json:
            shown: Json = call(function, wheel, values)
            # Listing holds asks every database, and the page itself may need only one.
            with suppress(StoreError):
                shown["holds_in_force"] = wheel.holds()
            return shown

        try:
            shown = await self.caller.run(read, changes=False)
        except WheelError as error:
            self.set_status(_status_of(error))
            template, shown = "templates/error", {"message": str(error), "status": self.get_status()}
        shown.setdefault("holds_in_force", [])
        self.set_header("Cache-Control", "no-store")
        # Framed by another site, a button could be pressed unawares.
        self.set_header("Content-Security-Policy", "frame-ancestors 'self'")
        self.render(f"wheel/{template}.html", ui=View(self), section=route.feature, **shown)


class JsonHandler(_Routed, flower.ApiHandler):
    """Answers a REST route, or an action of a page."""

    async def answer(self, **path: str) -> None:
        if not self.current_user:
            raise HTTPError(401, "Log in first.")
        if not self.routes:
            raise HTTPError(404, "There is no such route. In a name, write a slash as %2F.")
        if (route := self.routes.get(self.request.method)) is None:
            raise HTTPError(405, f"This path takes {', '.join(self.routes)}.")
        if route.changes and (why := self.why_locked() or self._why_foreign()):
            raise HTTPError(403, why)
        if len(body := self.request.body) > LARGEST_BODY_BYTES:
            raise HTTPError(
                413, f"The body has {len(body):,} bytes, and the limit is {LARGEST_BODY_BYTES:,}."
            )
        query = self.query()

        def work() -> Any:
            answer = call(route.function, self.caller.wheel, _merged(_names(path), query, _parsed(body)))
            return json.dumps(answer, default=self._to_json) if route.kind == "rest" else answer

        try:
            answer = await self.caller.run(work, route.changes)
            self._send(route.status, answer if route.kind == "rest" else json.dumps(self._for_script(answer)))
        except WheelError as error:
            self._refuse(_status_of(error), str(error), getattr(error, "field", None))

    get = post = put = patch = delete = answer

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details.get("exc_info", [None, None])[1]
        if status_code == 401 and self.has_basic_auth:
            self.set_header("WWW-Authenticate", 'Basic realm="flower"')
        if status_code == 405:
            self.set_header("Allow", ", ".join(self.routes))
        message = error.get_message() if isinstance(error, HTTPError) else "Flower's log has the cause."
        self._refuse(status_code, message or "Access denied.")

    def _why_foreign(self) -> str | None:
        """Refuse what a page of another site sent. Flower checks this only if it has a login."""
        site, origin = map(self.request.headers.get, ("Sec-Fetch-Site", "Origin"))
        is_ours = (
            site == "same-origin" if site else not origin or urlparse(origin).netloc == self.request.host
        )
        return None if is_ours else "A change cannot come from a page of another site."

    def _to_json(self, one: datetime | TaskField) -> Any:
        return one.isoformat() if isinstance(one, datetime) else self.formatted(one)

    def _for_script(self, answer: Done | Fragment) -> Json:
        ui = View(self)
        if isinstance(answer, Done):
            return answer._asdict() | {"go_to": ui.url(*answer.go_to) if answer.go_to else None}
        markup = self.render_string(f"wheel/{answer.template}.html", ui=ui, **answer.values)
        return {"markup": markup.decode()}

    def _refuse(self, status: int, message: str, field: str | None = None) -> None:
        self._send(status, json.dumps({"error": message, "field": field}))

    def _send(self, status: int, text: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.set_header("Cache-Control", "no-store")
        self.finish(text)


class MetricsHandler(flower.MetricsHandler):  # type: ignore[misc]
    """Adds our metrics to Flower's. It reads them off the event loop, where Flower collects its own."""

    def initialize(self, metrics: metrics.Metrics) -> None:
        self.metrics = metrics

    async def get(self) -> None:
        reading = self.metrics.read()
        await asyncio.wait([asyncio.wrap_future(reading)], timeout=self.metrics.patience_s)
        self.write(generate_latest(reading))
        await super().get()


def _names(path: dict[str, str]) -> Json:
    return {name: name_in_path(part) for name, part in path.items()}


def _status_of(error: WheelError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)


def _parsed(body: bytes) -> dict[str, Any]:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    try:
        values = json.loads(body or b"{}", parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"The body is not JSON: {error}.", "body") from None
    if not isinstance(values, dict):
        raise InvalidError("The body must be a JSON object.", "body")
    return values


def _merged(*sources: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for source in sources:
        for name, value in source.items():
            if values.setdefault(name, value) != value:
                raise InvalidError(f"{name} is given twice, with different values. Remove one.", name)
    return values
