"""Runs `celery wheel check` in the test's own process."""

import json
from types import SimpleNamespace

from celery import Celery
from click.testing import CliRunner

from celery_wheel.cli import wheel as command
from tests.support import PASSWORD


def app_with(name="faults", **settings):
    app = Celery(name, set_as_current=False)
    app.conf.update({"broker_url": "memory://", "result_expires": None, **settings})

    @app.task(name="tick", shared=False)
    def tick(number):
        pass

    return app


def run(app, *arguments):
    result = CliRunner().invoke(
        command, ["check", *arguments], obj=SimpleNamespace(app=app), catch_exceptions=False
    )
    assert PASSWORD not in result.output
    return result


def problems(app):
    """By level and subject. The exit code and `ok` must agree with them."""
    result, found = run(app, "--json"), {}
    report = json.loads(result.stdout)
    for finding in report["findings"]:
        if finding["level"] != "ok":
            key = f"{finding['level']} {finding['subject']}"
            found[key] = found.get(key, "") + finding["text"] + "\n"
    assert result.exit_code == int(not report["ok"]) == any(key.startswith("error") for key in found)
    return found
