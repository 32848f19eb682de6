"""Talking to Flower. Every REST answer is held to the OpenAPI document."""

import html
import json
import re

import httpx
import jsonschema

from celery_wheel.flower.site import ROUTES
from celery_wheel.flower.web.openapi import describe

OPENAPI = describe(ROUTES)
# For an app's module. A loaded machine must not be taken for a silent database.
PATIENT = """
import flower.urls
flower.urls.settings["wheel_patience_s"] = 600
"""


class Visitor(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, trust_env=False, timeout=120, **options)

    def api(self, method, path, body=None, status=None, **query):
        """The JSON of the answer, which must have `status`, or else the status of success."""
        __tracebackhide__ = True
        reply = self.request(method, f"/api/wheel{path}", json=body, params=query)
        operation = _operation(method.lower(), f"/api/wheel{path}")
        expected = status or int(min(operation["responses"]))
        assert reply.status_code == expected, reply.text
        _hold_to(operation["responses"].get(str(expected), operation["responses"]["default"]), reply.json())
        if body and not status:
            _hold_to(operation["requestBody"], body)
        return reply.json()

    def press(self, page, label):
        """Do what the script does for a page's first button with this label, and agree. Returns the message."""
        __tracebackhide__ = True
        markup = self.get(f"/wheel/{page}").raise_for_status().text
        action, values = re.search(
            f'data-action="([^"]*)" data-values="([^"]*)"[^>]*>{label}<', markup
        ).groups()
        url = self.base_url.copy_with(path=action)
        question = self.post(url, json=json.loads(html.unescape(values))).raise_for_status().json()["markup"]
        values = re.search('data-values="([^"]*)"', question)[1]
        return self.post(url, json=json.loads(html.unescape(values))).raise_for_status().json()["message"]


def _operation(method, path):
    templates = [one for one in OPENAPI["paths"] if re.fullmatch(re.sub(r"{\w+}", "[^/]+", one), path)]
    return OPENAPI["paths"][templates[0]][method]


def _hold_to(described, value):
    schema = described["content"]["application/json"]["schema"]
    jsonschema.Draft202012Validator({**schema, "components": OPENAPI["components"]}).validate(value)


def path_of(route):
    """A path that reaches the route, and names nothing that exists."""
    return re.sub(r"{\w+}", "nothing", route.path)
