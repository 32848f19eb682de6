"""Adds our routes, templates, tab and metrics to a Flower application."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from tornado.template import DictLoader
from tornado.web import StaticFileHandler, url

from celery_wheel.api import Wheel
from celery_wheel.compat.flower import templates_with_tab
from celery_wheel.flower.site import ROUTES, TABS
from celery_wheel.flower.web.calling import PATIENCE_S, Caller
from celery_wheel.flower.web.handlers import JsonHandler, MetricsHandler, PageHandler
from celery_wheel.flower.web.routing import API, HOME, Route
from celery_wheel.flower.web.view import STATIC
from celery_wheel.monitor.metrics import SCRAPE_PATIENCE_S, Metrics

_FOLDER = Path(__file__).parent


def mount(flower: Any) -> None:
    """Extend a Flower application that is not listening yet."""
    wheel = Wheel(flower.capp)
    caller = Caller(wheel, flower.settings.get("wheel_patience_s", PATIENCE_S))
    metrics = Metrics(wheel.context, patience_s=flower.settings.get("wheel_patience_s", SCRAPE_PATIENCE_S))
    prefix = f"/{(flower.options.url_prefix or '').strip('/')}".rstrip("/")
    start, shared = re.escape(prefix), {"caller": caller, "prefix": prefix}
    by_path: dict[str, dict[str, Route]] = defaultdict(dict)
    for route in ROUTES:
        by_path[route.path][route.method] = route
    rules = [
        url(f"{start}/metrics", MetricsHandler, {"metrics": metrics}),
        url(f"{start}{HOME}/static/(.*)", StaticFileHandler, {"path": str(STATIC)}),
    ]
    for path, routes in by_path.items():
        pattern = start + re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path) + "/?"
        is_page = any(route.kind == "page" for route in routes.values())
        rules.append(url(pattern, PageHandler if is_page else JsonHandler, {"routes": routes, **shared}))
    rules.append(url(f"{start}{API}/.*", JsonHandler, {"routes": {}, **shared}))
    # These are tried before Flower's own, whose last takes every path.
    flower.add_handlers(".*", rules)
    flower.settings["template_loader"] = _loader(flower, prefix)


def _loader(flower: Any, prefix: str) -> DictLoader:
    """Load Flower's templates and ours, each of which is named `wheel/FOLDER/FILE`."""
    sources = templates_with_tab(flower, '{% include "wheel/templates/tab.html" %}')
    for path in _FOLDER.rglob("*.html"):
        sources[f"wheel/{path.parent.name}/{path.name}"] = path.read_text("utf-8")
    return DictLoader(sources, namespace={"wheel_home": prefix + HOME, "wheel_tabs": TABS})
