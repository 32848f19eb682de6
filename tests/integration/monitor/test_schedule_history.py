"""`wheel.schedules.history`, before and after the runs are pruned."""

import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from celery_wheel import NotFoundError
from celery_wheel.base.instants import to_datetime
from celery_wheel.cli import wheel as command
from celery_wheel.workflows.sql import lifecycle
from tests.support.flower import PATIENT, Visitor


def test_the_last_success_the_durations_and_a_few_runs_outlive_the_history(wheel):
    wheel.schedules.put("weekly", "echo", "1w")
    assert vars(wheel.schedules.history("weekly")) == {
        "last_succeeded_at": None,
        "typical_s": None,
        "longest_s": None,
        "runs": [],
    }
    for takes in (500, 10, 20, 30, 40, 90):
        wheel.work(wheel.schedules.trigger("weekly"), takes=takes)
    succeeded_at = to_datetime(wheel.clock.at_us)
    failures = [wheel.work(wheel.schedules.trigger("weekly"), "failed", takes=1).id for _ in range(6)][::-1]
    before = wheel.schedules.history("weekly")
    assert (before.last_succeeded_at, before.typical_s, before.longest_s) == (succeeded_at, 35, 500)

    wheel.wait("2d")
    wheel.prune()
    assert [run.is_pruned for run in wheel.schedules.history("weekly").runs] == [False] * 6 + [True] * 4
    wheel.wait("30d")
    wheel.prune()
    after = wheel.schedules.history("weekly")
    assert not wheel.runs.list()
    assert (after.last_succeeded_at, after.typical_s, after.longest_s) == (succeeded_at, 30, 90)
    assert [run.id for run in after.runs if run.state == "failed"] == failures[:5]

    wheel.schedules.delete("weekly")
    with pytest.raises(NotFoundError):
        wheel.schedules.history("weekly")
    wheel.schedules.put("weekly", "echo", "1w")
    assert wheel.schedules.history("weekly").runs == []


def test_a_success_is_found_behind_many_failures(wheel):
    wheel.schedules.put("often", "echo", "1h")
    wheel.work(wheel.schedules.trigger("often"), takes=7)
    wheel.schedules.update("often", shards=150)
    wheel.schedules.trigger("often")
    ids = [run.id for run in wheel.runs.list(state="waiting", limit=150)]
    wheel.in_store(lifecycle.end_runs, ids, "failed", wheel.clock.at_us)
    assert wheel.schedules.history("often").typical_s == 7


def test_the_command_shows_it(local):
    def show(*options):
        arguments = ["schedules", "show", "weekly", *options]
        return CliRunner().invoke(command, arguments, obj=SimpleNamespace(app=local.app)).stdout

    local.schedules.put("weekly", "echo", "1w")
    run = local.work(local.schedules.trigger("weekly"), takes=95)
    assert "about 1m35s, and at most 1m35s" in show()
    assert run.id in show()
    assert json.loads(show("--json"))["history"] == local.schedules.history("weekly").to_json()


def test_the_page_shows_a_run_that_was_pruned(local, sqlite_url, project, closing):
    local.schedules.put("weekly", "echo", "1w")
    run = local.work(local.schedules.trigger("weekly"), takes=95)
    local.wait("2d")
    local.prune()
    project.write(PATIENT, broker_url="memory://", wheel_url=sqlite_url)
    page = closing(Visitor(project.flower().url)).get("/wheel/schedules/weekly").text
    assert "about 1m35s" in page
    assert "<td>1m35s</td>" in page.partition("Earlier runs")[2]
    # It has no page of its own to link to.
    assert run.id not in page
