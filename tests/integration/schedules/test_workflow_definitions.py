"""Defining workflows by API, in code and in files, and the commands."""

import json
from pathlib import Path

import pytest

from celery_wheel import ConflictError, InvalidError, NotFoundError
from celery_wheel.runs.rules.call import Call
from celery_wheel.settings.connections import HTTP_TASK
from celery_wheel.workflows.steps import offer

TASK = {"task": "shop.report"}
FILE = """
group: shop
schedules:
  nightly: {workflow: mail, every: 1d, kwargs: {user_id: 1}}
workflows:
  mail:
    steps:
      "send it": {task: shop.digest, needs: [gather], wait: 5m, priority: high}
      gather: {task: shop.report, shards: "4", kwargs: {since: null}}
"""


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({}, "steps must be a mapping"),
        ({"a": {**TASK, "needs": ["b"]}, "b": {**TASK, "needs": "a"}}, "cycle: 'a' needs 'b' needs 'a'"),
        ({"a": {**TASK, "needs": ["a"]}}, "cycle: 'a' needs 'a'"),
        ({"encode": TASK, "b": {**TASK, "needs": ["encod"]}}, "no such step. Did you mean 'encode'"),
        ({"a": {**TASK, "need": []}}, "step 'a': there is no keyword 'need'. Did you mean 'needs'"),
        ({"a": {"task": "shop.reprot"}}, "no task 'shop.reprot'"),
        ({"a": {"task": "shop.digest", "kwargs": {"user": 1}}}, "do not fit the task"),
        ({"a": {"task": HTTP_TASK, "args": ["partner"]}}, "no connection 'partner'"),
        ({"a": {**TASK, "options": {"countdown": 9}}}, "Use wait"),
        ({"a": {**TASK, "wait": -1}}, "wait"),
        ({"a": {**TASK, "shards": 0}}, "shards"),
        ({"a": {**TASK, "args": ["x" * 256_000]}}, "the limit is 256,000"),
        ({name: {**TASK, "shards": 70_000} for name in "abc"}, "210,000 shards in all"),
        ({"a": {**TASK, "shards": 1000, "args": ["x" * 100_000]}}, "copies for its shards"),
        ({str(number): TASK for number in range(501)}, "501 steps, and the limit is 500"),
    ],
)
def test_a_bad_graph_is_refused_by_name(wheel, steps, message):
    with pytest.raises(InvalidError, match=f"^Workflow 'release': .*{message}"):
        wheel.workflows.put("release", steps)
    assert wheel.workflows.list() == []


def test_only_a_changed_graph_is_a_new_version_in_every_database(make_wheel, tmp_path):
    wheel = make_wheel([f"sqlite:///{tmp_path}/{number}.db" for number in range(2)])
    flows, digest = wheel.workflows, wheel.app.tasks["shop.digest"]
    assert [flows.put("mail", {"send": one}).version for one in (digest, digest.s(), digest.s(7))] == [
        1,
        1,
        2,
    ]
    assert {flows.start("mail", key=str(number)).version for number in range(8)} == {2}
    assert len(flows.list_runs()) == 8
    flows.delete("mail")
    with pytest.raises(NotFoundError):
        flows.start("mail")


def test_a_process_that_outlives_a_deploy_does_not_bring_its_workflow_back(make_wheel, sqlite_url):
    def started(minutes_ago, step):
        wheel = make_wheel(sqlite_url)
        wheel.context.made_local_us -= minutes_ago * 60_000_000
        wheel.workflow("mail", {step: TASK})
        return list(wheel.workflows.start("mail").steps)

    assert started(30, "first") == ["first"]
    assert started(20, "deployed") == started(30, "first") == ["deployed"]
    assert started(10, "first") == ["first"]


def test_a_missing_argument_is_found_at_the_start_and_a_missing_workflow_in_the_schedule(wheel):
    wheel.workflow("mail", {"gather": TASK, "send": {"task": "shop.digest", "needs": ["gather"]}})
    with pytest.raises(InvalidError, match=r"step 'send'.*user_id"):
        wheel.workflows.start("mail", {"user": 7})
    assert wheel.workflows.list_runs() == []
    with pytest.raises(ConflictError, match="defined in code"):
        wheel.workflows.put("mail", {"other": TASK})
    with pytest.raises(InvalidError, match="no workflow 'male'"):
        wheel.schedules.put("nightly", workflow="male", schedule=60)
    with pytest.raises(InvalidError, match="shards does not go with workflow"):
        wheel.schedules.put("nightly", workflow="mail", schedule=60, shards=2)


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (lambda: 0, [], {}),
        (lambda video, encode: 0, [], {"video": 7, "encode": "result"}),
        (lambda video, *, results: 0, [1], {"results": {"encode": "result"}}),
        (lambda video, **rest: 0, [1], {"text": "input", "encode": "input"}),
    ],
)
def test_a_task_is_offered_what_its_signature_takes(wheel, function, args, expected):
    function.__name__ = "step"
    wheel.app.task(shared=False, name="step")(function)
    given = (
        {"video": 7, "text": "input", "encode": "input"},
        {"encode": None},
        lambda steps: {"encode": "result"},
    )
    assert offer(wheel.app, "step", Call(args, {}, {}), *given) == expected
    assert offer(wheel.app, HTTP_TASK, Call(["partner"], {}, {}), *given) == {}


@pytest.mark.parametrize("format", ["yaml", "toml", "json"])
def test_a_file_defines_workflows_and_an_export_reads_back_unchanged(wheel, command, format):
    Path("shop.yaml").write_text(FILE)
    assert "+ workflow mail: version 1" in command("apply", "shop.yaml", "--dry-run").output
    assert wheel.workflows.list() == []
    command("apply", "shop.yaml")
    assert wheel.workflows.get("mail").steps["send it"]["wait"] == 300
    command("export", f"out.{format}")
    changes = json.loads(command("apply", f"out.{format}", "--prune", "--json").stdout)
    assert (changes["unchanged"], changes["workflows"]["unchanged"]) == (["nightly"], ["mail"])
    command("apply", "-", "--prune", input="group: shop\nschedules: {}")
    assert wheel.workflows.list() == []


def test_a_file_with_a_bad_workflow_changes_nothing(wheel, command):
    refusal = command("apply", "-", input=FILE.replace("[gather]", "[gathr]"), code=1).output
    assert ":8: Workflow 'mail': step 'send it' needs 'gathr'" in refusal
    wheel.workflows.put("mail", {"old": TASK}, group="other")
    assert "belongs to the group 'other'" in command("apply", "-", input=FILE, code=1).output
    assert wheel.schedules.list() == []


def test_the_commands_start_show_cancel_and_resume(command):
    command("apply", "-", input=FILE)
    assert "shards=4" in command("workflows", "show", "mail").output
    assert "shop" in command("workflows", "list").output
    assert "--kwargs" in command("workflows", "start", "mail", "--kwargs", "{", code=2).output
    run = json.loads(command("workflows", "start", "mail", "--kwargs", '{"user_id": 7}', "--json").stdout)
    assert (run["kwargs"], run["steps"]["send it"]["needs"]) == ({"user_id": 7}, ["gather"])
    assert "0 of 4" in command("workflows", "status", run["id"]).output
    assert "skipped" in command("workflows", "cancel", run["id"]).output
    assert run["id"] in command("workflows", "runs", "mail", "--state", "cancelled").output
    assert "pending" in command("workflows", "resume", run["id"]).output
    command("schedules", "delete", "nightly")
    command("workflows", "delete", "mail")
    assert "There is no workflow 'mail'" in command("workflows", "show", "mail", code=1).output
