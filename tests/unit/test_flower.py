import asyncio
import inspect
import re
from datetime import datetime, timezone
from threading import Event

import pytest

from celery_wheel import StoreError
from celery_wheel.calendars import SPEC_KEYS
from celery_wheel.flower import calling, charts
from celery_wheel.flower.calling import model_of
from celery_wheel.flower.concerns import concerns
from celery_wheel.flower.routes import ROUTES
from celery_wheel.monitor.overview import Period
from celery_wheel.runs.api import Runs
from celery_wheel.schedules.api import Schedules
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.workflows.api import Workflows
from tests.support.flower import OPENAPI

REST = {(route.path, route.method.lower()): route for route in ROUTES if route.path.startswith("/api/")}
WELL = {
    "nodes": [{"id": "a", "problem": None}],
    "partitions": {"total": 256, "owned": 256},
    "backlog": {"schedules": 0, "runs": 0, "oldest_s": 0},
    "schedules": {"flagged": 0},
    "workers": 1,
    "pools": [{"name": "bulk", "workers": 1}],
}


def test_the_openapi_file_has_every_route_and_no_other():
    assert {(path, method) for path, methods in OPENAPI["paths"].items() for method in methods} == set(REST)


@pytest.mark.parametrize(("path", "method"), REST)
def test_the_openapi_file_has_each_parameter_of_a_route(path, method):
    route, operation = REST[path, method], OPENAPI["paths"][path][method]
    body = (
        operation["requestBody"]["content"]["application/json"]["schema"]
        if "requestBody" in operation
        else {}
    )
    described = {one["name"]: one.get("required", False) for one in operation.get("parameters", ())}
    described |= {name: name in body.get("required", ()) for name in body.get("properties", ())}
    model, is_open = model_of(route.function)
    assert described == {name: field.is_required() for name, field in model.model_fields.items()}
    assert ("allOf" in body, str(route.status) in operation["responses"]) == (is_open, True)


def test_the_openapi_file_has_each_keyword_of_a_schedule():
    schemas = OPENAPI["components"]["schemas"]
    assert schemas["Definition"]["properties"].keys() >= Policy.model_fields.keys()
    assert schemas["Calendar"]["properties"].keys() >= SPEC_KEYS - {"custom"}


@pytest.mark.parametrize("part", [Schedules, Runs, Workflows])
def test_rest_reaches_every_method_of_the_client(part):
    source = "".join(inspect.getsource(route.function) for route in REST.values())
    called = re.findall(rf"wheel\.{part.__name__.lower()}\.(\w+)\(", source)
    # REST has these through put_many and list.
    assert {name for name in vars(part) if name[0] != "_"} - set(called) <= {"put", "apply", "scan"}


def test_a_silent_read_is_given_up_but_a_change_that_has_begun_is_awaited(monkeypatch):
    begun, may_end = Event(), Event()

    def work():
        begun.set()
        return may_end.wait(60)

    async def run_out_once_begun(*_, timeout):
        assert begun.wait(60)
        begun.clear()

    async def ask():
        caller = calling.Caller(wheel=None)
        with pytest.raises(StoreError, match="has not answered"):
            await caller.run(work, changes=False)
        asyncio.get_running_loop().call_soon(may_end.set)
        return await caller.run(work, changes=True)

    monkeypatch.setattr(asyncio, "wait", run_out_once_begun)
    assert asyncio.run(ask()) is True


def test_flower_still_loads_the_apps_modules_before_it_listens():
    from flower import app, command

    assert "import_default_modules()" in inspect.getsource(app.Flower.__init__)
    assert ".start_http_server()" in inspect.getsource(command)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"partitions": {"total": 256, "owned": 200}}, ["56 partitions of 256 without a live owner."]),
        ({"nodes": [{"id": "a", "problem": "It is stopping."}]}, ["Node a is not ready. It is stopping."]),
        (
            {"backlog": {"schedules": 0, "runs": 10_000, "oldest_s": 90}},
            ["10,000+ runs overdue, by up to 1m30s."],
        ),
        ({"schedules": {"flagged": 1}}, ["1 schedule flagged with an error."]),
        ({"pools": [{"name": "bulk", "workers": 0}]}, ["Pool bulk has no worker."]),
    ],
)
def test_what_needs_a_person_is_named(change, expected):
    assert [concern.text for concern in concerns(WELL | change, failed=0, lost=0)] == expected


def test_a_chart_has_a_round_scale_and_keeps_small_bars_visible():
    now = datetime.now(timezone.utc)
    chart = charts.firings([Period(now, 30, 1500, 250), Period(now, 30, 1), Period(now, 30)])
    assert chart.ticks == ["4,000", "2,000"]
    assert [column.heights for column in chart.columns] == [(87.5, 75), (1, 1), (0, 0)]


def test_a_long_lateness_is_drawn_in_whole_hours():
    period = Period(datetime.now(timezone.utc), 30, 1, 0, 1, 11 * 3600)
    assert charts.lateness([period]).ticks == ["20h", "10h"]
