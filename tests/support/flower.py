"""Talking to Flower. Every REST answer is held to the OpenAPI file."""

import json
import re
from importlib.resources import files

import httpx
import jsonschema

OPENAPI = json.loads(files("celery_wheel.flower").joinpath("openapi.json").read_bytes())
# For an app's module. A loaded machine must not be taken for a silent database.
PATIENT = """
import celery_wheel.monitor.metrics, celery_wheel.flower.calling
celery_wheel.monitor.metrics.PATIENCE_S = celery_wheel.flower.calling.PATIENCE_S = 600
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
        described = operation["responses"].get(str(expected), OPENAPI["components"]["responses"]["Refusal"])
        _hold_to(described, reply.json())
        if body and not status:
            _hold_to(operation["requestBody"], body)
        return reply.json()


def _operation(method, path):
    templates = [one for one in OPENAPI["paths"] if re.fullmatch(re.sub(r"{\w+}", "[^/]+", one), path)]
    return OPENAPI["paths"][templates[0]][method]


def _hold_to(described, value):
    schema = described["content"]["application/json"]["schema"]
    jsonschema.Draft202012Validator({**schema, "components": OPENAPI["components"]}).validate(value)


def path_of(route):
    """A path that reaches the route, and names nothing that exists."""
    return re.sub(r"{\w+}", "nothing", route.path)
