"""Flower's rules of login, read-only mode and XSRF, applied once to every route."""

import asyncio
import json
from datetime import datetime
from typing import Any, NoReturn

from flower.api import BaseApiHandler
from flower.views import BaseHandler, monitor
from prometheus_client import generate_latest
from tornado.web import HTTPError, authenticated

from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError, WheelError
from celery_wheel.flower.calling import Caller, call, model_of
from celery_wheel.flower.routes import Route
from celery_wheel.flower.view import View
from celery_wheel.monitor import metrics

LARGEST_BODY_BYTES = 16_000_000
_STATUSES = {InvalidError: 400, NotFoundError: 404, ConflictError: 409}


class _Routed(BaseHandler):  # type: ignore[misc]
    def initialize(self, routes: dict[str, Route], caller: Caller, prefix: str) -> None:
        self.routes, self.caller, self.prefix = routes, caller, prefix

    def query(self) -> dict[str, Any]:
        """To a read, a blank is no value, as in an empty box. A change must not take it for no filter."""
        given = self.request.query_arguments.items()
        values = {name: self.decode_argument(some[-1], name) for name, some in given}
        return {name: value for name, value in values.items() if value or self.request.method != "GET"}

    def why_locked(self) -> str | None:
        options = self.application.options
        if options.read_only:
            return "Flower is in read-only mode, so nothing can be changed."
        if not (options.basic_auth or options.auth or self.unauthenticated_api):
            return (
                "Flower has no login, so nothing can be changed. "
                "Set --basic-auth or --auth, or FLOWER_UNAUTHENTICATED_API=true."
            )
        return None


class PageHandler(_Routed):
    """A page only reads. Its buttons call REST."""

    @authenticated
    async def get(self, **path: str) -> None:
        function = self.routes["GET"].function
        known = model_of(function)[0].model_fields
        values = {name: value for name, value in self.query().items() if name in known} | path
        wheel, template = self.caller.wheel, function.__name__
        try:
            shown = await self.caller.run(lambda: call(function, wheel, values), changes=False)
        except WheelError as error:
            self.set_status(_status_of(error))
            template, shown = "error", {"message": str(error), "status": self.get_status()}
        self.set_header("Cache-Control", "no-store")
        # Framed by another site, a button could be pressed unawares.
        self.set_header("Content-Security-Policy", "frame-ancestors 'self'")
        self.render(f"wheel/{template}.html", ui=View(self), **shown)


class RestHandler(_Routed, BaseApiHandler):  # type: ignore[misc]
    async def answer(self, **path: str) -> None:
        if not self.current_user:
            raise HTTPError(401, "Log in first.")
        if not self.routes:
            raise HTTPError(404, "There is no such route. In a name, write a slash as %2F.")
        if (route := self.routes.get(self.request.method)) is None:
            raise HTTPError(405, f"This path takes {', '.join(self.routes)}.")
        if route.changes and (why := self.why_locked()):
            raise HTTPError(403, why)
        if len(body := self.request.body) > LARGEST_BODY_BYTES:
            raise HTTPError(
                413, f"The body has {len(body):,} bytes, and the limit is {LARGEST_BODY_BYTES:,}."
            )
        query = self.query()

        def work() -> str:
            answer = call(route.function, self.caller.wheel, _merged(path, query, _parsed(body)))
            return json.dumps(answer, default=datetime.isoformat)

        try:
            self._send(route.status, await self.caller.run(work, route.changes))
        except WheelError as error:
            self._refuse(_status_of(error), str(error), getattr(error, "field", None))

    get = post = put = patch = delete = answer

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details.get("exc_info", [None, None])[1]
        if status_code == 401 and self.application.options.basic_auth:
            self.set_header("WWW-Authenticate", 'Basic realm="flower"')
        if status_code == 405:
            self.set_header("Allow", ", ".join(self.routes))
        message = error.get_message() if isinstance(error, HTTPError) else "Flower's log has the cause."
        self._refuse(status_code, message or "Access denied.")

    def _refuse(self, status: int, message: str, field: str | None = None) -> None:
        self._send(status, json.dumps({"error": message, "field": field}))

    def _send(self, status: int, text: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.set_header("Cache-Control", "no-store")
        self.finish(text)


class MetricsHandler(monitor.Metrics):  # type: ignore[misc]
    """Flower collects its registry on the event loop, where the database must not be waited for."""

    def initialize(self, metrics: metrics.Metrics) -> None:
        self.metrics = metrics

    async def get(self) -> None:
        reading = self.metrics.read()
        await asyncio.wait([asyncio.wrap_future(reading)], timeout=metrics.PATIENCE_S)
        self.write(generate_latest(reading))
        await super().get()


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
