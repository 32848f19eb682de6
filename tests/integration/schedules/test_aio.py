"""`wheel.aio`, on a bare loop, in FastAPI, and in Django's async views under pytest-django."""

import ast
import asyncio
import inspect
import sys

import pytest
from fastapi import FastAPI
from httpx import ASGITransport, AsyncClient

from celery_wheel import NotFoundError, Wheel, aio
from tests.support.django_project import write_django


def test_the_loop_goes_on_while_a_call_waits_for_the_database(make_wheel, proxy, mariadb_url):
    link = proxy(mariadb_url)
    wheel = make_wheel(link.url)

    async def main():
        await wheel.aio.schedules.put_many(
            {"name": f"s{n}", "task": "shop.report", "schedule": 60} for n in range(3)
        )
        link.freeze()
        pausing = asyncio.create_task(wheel.aio.schedules.pause("s1"))
        # Only the loop can heal the link, so a call that blocked it would time out.
        await asyncio.sleep(0.05)
        assert not pausing.done()
        link.heal()
        await pausing
        with pytest.raises(NotFoundError):
            await wheel.aio.runs.get("none")
        return [one.state async for one in wheel.aio.schedules.scan()]

    assert asyncio.run(main()) == ["active", "paused", "active"]


def test_a_fastapi_route_delays_a_task(wheel):
    api = FastAPI()

    @api.post("/orders/{number}")
    async def order(number: int):
        run = await wheel.aio.delay(
            wheel.app.signature("shop.digest", [number]), after="20m", key=f"order:{number}"
        )
        return run.id

    async def post():
        async with AsyncClient(transport=ASGITransport(api), base_url="http://localhost") as client:
            return (await client.post("/orders/7")).json()

    assert wheel.runs.get(asyncio.run(post())).key == "order:7"


DJANGO_TESTS = """
import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse
from django.urls import path
from celery_wheel.contrib.django import wheel
from proj import note

async def order(request):
    await wheel.aio.delay(note.s(), after="20m", key="order")
    return HttpResponse()

urlpatterns = [path("order", order)]

@pytest.mark.django_db
@pytest.mark.parametrize("turn", [1, 2])
def test_a_view_writes_in_the_tests_transaction(async_client, turn):
    assert list(wheel.runs.list()) == []
    assert async_to_sync(async_client.get)("/order").status_code == 200
    assert [run.key for run in wheel.runs.list()] == ["order"]
"""


def test_an_async_view_under_pytest_django(project, sqlite_url, tmp_path):
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": "db",
        "TEST": {"NAME": str(tmp_path / "test-db")},
    }
    source = "@app.task\ndef note(): ..."
    write_django(
        project,
        sqlite_url,
        source,
        CELERY_WHEEL_DJANGO_DATABASE="default",
        ROOT_URLCONF="test_views",
        DATABASES={"default": database},
    )
    (project.folder / "test_views.py").write_text(DJANGO_TESTS)
    assert "2 passed" in project.execute(sys.executable, "-m", "pytest", "test_views.py").stdout


def test_type_checkers_know_a_twin_of_every_call(wheel):
    classes = {
        one.name: one for one in ast.walk(ast.parse(inspect.getsource(aio))) if isinstance(one, ast.ClassDef)
    }

    def typed(name):
        return {line.targets[0].id for line in classes[name].body if isinstance(line, ast.Assign)}

    def calls(kind):
        return {name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")}

    # These two only define things in code.
    assert typed("AsyncWheel") == calls(Wheel) - {"periodic", "workflow"}
    for part in (line for line in classes["AsyncWheel"].body if isinstance(line, ast.AnnAssign)):
        assert typed(part.annotation.id) == calls(type(getattr(wheel, part.target.id)))
