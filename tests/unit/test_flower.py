import asyncio
import inspect
import json
import random
import re
from datetime import datetime, timezone
from threading import Event

import jsonschema
import pytest

from celery_wheel import StoreError
from celery_wheel.flower.overview import charts
from celery_wheel.flower.site import ROUTES
from celery_wheel.flower.web import calling
from celery_wheel.flower.workflows.graph import lay_out
from celery_wheel.monitor.overview import Period
from celery_wheel.runs.api import Runs
from celery_wheel.schedules.api import Schedules
from celery_wheel.schedules.blackouts.api import Blackouts
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.workflows.api import Workflows
from tests.support.flower import OPENAPI

REST = {(route.path, route.method.lower()): route for route in ROUTES if route.path.startswith("/api/")}


def test_the_openapi_document_is_whole_and_follows_the_models():
    schemas = OPENAPI["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(OPENAPI))) == schemas.keys()
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
    assert all(OPENAPI["paths"][path][method]["summary"] for path, method in REST)
    put = OPENAPI["paths"]["/api/wheel/schedules/{name}"]["put"]
    body = put["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert [(one["name"], one["in"], one["required"]) for one in put["parameters"]] == [
        ("name", "path", True)
    ]
    assert body.keys() >= {*Policy.model_fields, "cron", "dry_run"}
    assert body["overlap"]["anyOf"][0]["enum"] == ["allow", "skip", "queue", "replace"]


@pytest.mark.parametrize("part", [Schedules, Runs, Workflows, Blackouts])
def test_rest_reaches_every_method_of_the_client(part):
    source = "".join(inspect.getsource(route.function) for route in REST.values())
    called = re.findall(rf"wheel\.{part.__name__.lower()}\.(\w+)\(", source)
    # REST has these through put_many and list.
    assert {name for name in vars(part) if name[0] != "_"} - set(called) <= {"put", "apply", "scan"}


def test_a_silent_read_is_given_up_but_a_change_that_has_begun_is_awaited():
    begun, may_end = Event(), Event()

    def work():
        begun.set()
        return may_end.wait(60)

    async def ask(changes):
        begun.clear()
        answer = asyncio.create_task(calling.Caller(wheel=None, patience_s=0.01).run(work, changes))
        await asyncio.sleep(0)
        # This holds up the loop, so its patience cannot run out before the work has begun.
        assert begun.wait(60)
        if changes:
            asyncio.get_running_loop().call_later(0.1, may_end.set)
        return await answer

    with pytest.raises(StoreError, match="has not answered"):
        asyncio.run(ask(changes=False))
    assert asyncio.run(ask(changes=True)) is True


def test_flower_still_loads_the_apps_modules_before_it_listens():
    from flower import app, command

    assert "import_default_modules()" in inspect.getsource(app.Flower.__init__)
    assert ".start_http_server()" in inspect.getsource(command)


def test_a_chart_has_a_round_scale_and_keeps_small_bars_visible():
    now = datetime.now(timezone.utc)
    chart = charts.firings([Period(now, 30, 1500, 250), Period(now, 30, 1), Period(now, 30)])
    assert chart.ticks == {"4,000": 100, "2,000": 50}
    assert [column.heights for column in chart.columns] == [(87.5, 75), (1, 1), (0, 0)]


def test_one_spike_does_not_flatten_the_lateness_chart():
    now = datetime.now(timezone.utc)
    chart = charts.lateness([Period(now, 30, 99, 0, 0.002, 0.01), Period(now, 30, 1, 0, 0.002, 100)])
    assert list(chart.ticks) == ["1ms", "10ms", "100ms", "1s", "10s", "1m", "10m"]
    assert chart.columns[0].heights[0] == chart.ticks["10ms"] > 25
    assert chart.summary == "Typically 2ms late, and 1m40s at the worst p99."


@pytest.mark.parametrize("seed", range(20))
def test_a_graph_shows_whole_names_and_no_edge_crosses_a_box(seed):
    choose, needs = random.Random(seed), {}
    for number in range(15):
        name = f"{'a' * choose.randrange(30)}{number}{'z' * 9}"
        needs[name] = choose.sample(list(needs), min(len(needs), choose.randrange(1, 4)))
    graph = lay_out(needs)
    assert ["".join(graph.boxes[name].lines) for name in needs] == list(needs)
    # The curves lie between columns, so only the straight stretches could meet a box.
    stretches = re.findall(r"(\d+) (\d+)H(\d+)", " ".join(graph.edges))
    assert stretches
    for left, y, right in (map(int, one) for one in stretches):
        passed = [box for box in graph.boxes.values() if left <= box.x < right]
        assert passed
        assert not any(box.y <= y <= box.y + graph.box_height for box in passed)
