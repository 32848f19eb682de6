"""Adds our routes, templates, tab and metrics to a Flower application."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from tornado.template import DictLoader
from tornado.web import StaticFileHandler, url

from celery_wheel.api import Wheel
from celery_wheel.flower.calling import Caller
from celery_wheel.flower.handlers import MetricsHandler, PageHandler, RestHandler
from celery_wheel.flower.routes import ROUTES, Route
from celery_wheel.flower.view import STATIC
from celery_wheel.monitor.metrics import Metrics

_TEMPLATES = Path(__file__).with_name("templates")


def mount(flower: Any) -> None:
    wheel = Wheel(flower.capp)
    caller, metrics = Caller(wheel), Metrics(wheel.context)
    prefix = f"/{(flower.options.url_prefix or '').strip('/')}".rstrip("/")
    by_path: dict[str, dict[str, Route]] = defaultdict(dict)
    for route in ROUTES:
        by_path[route.path][route.method] = route
    rules = [
        url(re.escape(prefix) + "/metrics", MetricsHandler, {"metrics": metrics}),
        url(re.escape(prefix) + "/wheel/static/(.*)", StaticFileHandler, {"path": str(STATIC)}),
    ]
    for path, routes in by_path.items():
        pattern = re.escape(prefix) + re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path) + "/?"
        handler = RestHandler if path.startswith("/api/") else PageHandler
        rules.append(url(pattern, handler, {"routes": routes, "caller": caller, "prefix": prefix}))
    no_route = {"routes": {}, "caller": caller, "prefix": prefix}
    rules.append(url(re.escape(prefix) + "/api/wheel/.*", RestHandler, no_route))
    # These are tried before Flower's own, whose last takes every path.
    flower.add_handlers(".*", rules)
    flower.settings["template_loader"] = _loader(Path(flower.settings["template_path"]), prefix)


def _loader(flowers_templates: Path, prefix: str) -> DictLoader:
    sources = {path.name: path.read_text("utf-8") for path in flowers_templates.glob("*.html")}
    sources |= {f"wheel/{path.name}": path.read_text("utf-8") for path in _TEMPLATES.glob("*.html")}
    # The navigation bar has no block to extend. Its first list holds the tabs.
    sources["navbar.html"] = sources["navbar.html"].replace("</ul>", '{% include "wheel/tab.html" %}</ul>', 1)
    return DictLoader(sources, namespace={"wheel_home": f"{prefix}/wheel"})
