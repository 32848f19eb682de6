"""The manual's examples run, and its references are whole. The build of the site checks its links."""

import ast
import asyncio
import inspect
import re
import runpy
import shlex
import sys
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
import tomli
import yaml
from celery import Celery
from celery.schedules import crontab
from httpx import ASGITransport, AsyncClient

import celery_wheel
from celery_wheel.cli import wheel
from celery_wheel.settings import Settings
from tests.support.manual import example

ROOT = Path(__file__).parents[3]
PAGES = {
    path: path.read_text()
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")))
}


def page(name):
    return PAGES[ROOT / "docs" / name]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.oldest
def test_the_quickstart_runs_as_written(project, redis_url, mariadb_url):
    app, use, _ = blocks(page("quickstart.md"), "python")
    (project.folder / "shop.py").write_text(app)
    project.env |= {"BROKER_URL": redis_url, "WHEEL_URL": mariadb_url}
    project.beat(scheduler=None, module="shop")
    worker = project.worker(module="shop")

    project.python(use, module="shop")

    for line in ("Due at", "Digest for user", "Cancelled order"):
        worker.wait_for_log(line)
    assert "cancelled" in project.run("wheel", "runs", "list", "--key=order:1", module="shop").stdout
    assert "order:2" in project.run("wheel", "runs", "list", "--key=order:2", module="shop").stdout


@pytest.fixture
def shop(wheel_timeline):
    """An app on a timeline, as the names that the examples use."""
    app = Celery("shop", set_as_current=False)

    @app.task(name="reports.hourly", shared=False)
    def report(): ...

    @app.task(shared=False)
    def cancel_order(order): ...

    return SimpleNamespace(
        app=app,
        wheel=celery_wheel.Wheel(app),
        cancel_order=cancel_order,
        timeline=wheel_timeline(app, start="2031-01-10 08:30"),
    )


def test_the_glossarys_late_report_does_what_its_comments_say(shop):
    exec(example("glossary.md", "deadline="), {"wheel": shop.wheel, "cron": celery_wheel.cron})

    (sent,) = shop.timeline.outage("2h35m")
    assert (sent.headers["wheel_due_at"][11:16], sent.headers["timelimit"][1]) == ("11:00", 300)
    assert shop.wheel.schedules.get("report").missed == 2
    assert shop.timeline.outage("1h6m") == []


def test_the_glossarys_cron_and_crontab_disagree_as_it_says(shop):
    lines = example("glossary.md", "crontab(").splitlines()
    calendars = [eval(line, {"cron": celery_wheel.cron, "crontab": crontab}) for line in lines]
    either, both = (
        [f"{at:%a %d %b}" for at in shop.wheel.upcoming(one, shop.timeline.now, 4)] for one in calendars
    )
    assert either == ["Mon 13 Jan", "Mon 20 Jan", "Mon 27 Jan", "Sat 01 Feb"]
    assert both[:2] == ["Mon 01 Sep", "Mon 01 Dec"]


def test_the_fastapi_example_cancels_only_the_unpaid_order(shop, monkeypatch):
    monkeypatch.setitem(sys.modules, "shop", shop)
    exec(example("async.md", "FastAPI()"), names := {})

    async def post(path):
        async with AsyncClient(transport=ASGITransport(names["api"]), base_url="http://localhost") as client:
            return (await client.post(path)).json()

    for number in (1, 2):
        assert asyncio.run(post(f"/orders/{number}"))["pay_by"].startswith("2031-01-10T08:50")
    assert asyncio.run(post("/orders/1/pay")) == {"in_time": True}
    assert [sent.args for sent in shop.timeline.advance("20m")] == [[2]]


def test_every_example_parses_and_imports_only_what_exists():
    for text in PAGES.values():
        for source in blocks(text, "yaml"):
            yaml.compose(source)
        for source in blocks(text, "python"):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.ImportFrom) and node.module == "celery_wheel":
                    assert {alias.name for alias in node.names} <= set(celery_wheel.__all__)


def test_every_call_that_is_shown_exists_and_takes_those_arguments(shop):
    sources = [source for text in PAGES.values() for source in blocks(text, "python")]
    calls = [node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    ours = [call for call in calls if re.fullmatch(r"wheel(\.\w+)+", ast.unparse(call.func))]
    assert ours
    for call in ours:
        path = [name for name in ast.unparse(call.func).split(".")[1:] if name != "aio"]
        if path != ["init_app"]:
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            inspect.signature(reduce(getattr, path, shop.wheel)).bind(*call.args, **keywords)


def commands_shown():
    lines = {
        line
        for text in PAGES.values()
        for line in re.findall(r"celery (?:-A \S+ )?wheel ([a-z][^`\n]*)", text)
    }
    return sorted(line.partition("  #")[0].rstrip("\\ ") for line in lines)


def test_every_command_and_option_that_is_shown_exists():
    for line in commands_shown():
        command, words = wheel, shlex.split(line)
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command is not None, line
        known = {
            option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)
        }
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


def leaves_of(command):
    if not isinstance(command, click.Group):
        return [command]
    context = click.Context(command)
    children = [command.get_command(context, name) for name in command.list_commands(context)]
    return [leaf for child in children for leaf in leaves_of(child)]


def test_every_command_explains_its_options_and_can_answer_in_json():
    for command in leaves_of(wheel):
        options = {one.opts[0]: one.help for one in command.params if isinstance(one, click.Option)}
        assert command.help, command.name
        assert [option for option, text in options.items() if not text] == [], command.name
        assert "--json" in options or command.name == "schema", command.name


def test_the_architecture_page_names_what_exists_and_maps_every_folder():
    text, package = page("architecture.md"), ROOT / "celery_wheel"
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    classes = set(re.findall(r"`([A-Z][a-z]\w+)`", text))
    assert "Committer" in classes
    assert classes - set(re.findall(r"^class (\w+)", source, re.MULTILINE)) == set()
    folders = [f"`{path.parent.name}/`" for path in package.glob("*/__init__.py")]
    assert [folder for folder in folders if folder not in text] == []


def test_the_readme_lists_every_page():
    names = [f"docs/{path.name}" for path in PAGES if path.parent.name == "docs"]
    assert [name for name in names if name not in PAGES[ROOT / "README.md"]] == []


def test_every_setting_that_is_shown_exists():
    shown = {
        name for text in PAGES.values() for name in re.findall(r"^(?:app\.conf\.)?wheel_(\w+) = ", text, re.M)
    }
    assert "url" in shown
    assert shown <= set(Settings.model_fields)


def test_every_extra_is_explained():
    extras = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [extra for extra in extras if f"| `{extra}` |" not in page("settings.md")] == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("settings.md", [f"| `wheel_{name}` |" for name in Settings.model_fields]),
        ("api.md", [f".{name}\n" for name in celery_wheel.__all__]),
    ],
    ids=["settings", "api"],
)
def test_a_generated_reference_leaves_nothing_out(name, expected):
    hook = runpy.run_path(ROOT / "docs" / "site_hooks" / "reference.py")
    text = hook["on_page_markdown"](page(name))
    assert [one for one in expected if one not in text] == []
