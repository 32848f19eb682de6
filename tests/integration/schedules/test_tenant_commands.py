"""`celery wheel holds`, `celery wheel groups`, and the runs of a group or a task."""

import json
from datetime import date


def test_a_hold_is_added_listed_and_released(wheel, command, make_wheel, sqlite_url):
    said = command("holds", "add", "--group", "tenant:7", "--note", "unpaid").stdout
    assert said == "Holding the group 'tenant:7' until it is released.\n"
    timed = json.loads(command("holds", "add", "--everything", "--until", "2h", "--json").stdout)
    assert "unpaid" in command("holds", "list").stdout
    assert [hold.to_json() for hold in make_wheel(sqlite_url).holds()][1:] == [timed]
    assert "Holding the group 'tenant:7', and 1 more hold." in command("status").stdout
    assert "one thing" in command("holds", "add", "--group", "a", "--group", "b", code=2).stderr
    assert "exactly one" in command("holds", "add", code=1).stderr

    assert "Still in force: 1 hold." in command("holds", "release", "--group", "tenant:7").stdout
    assert "no such hold" in command("holds", "release", "--group", "tenant:7", code=1).stdout
    assert json.loads(command("holds", "release", timed["id"], "--json").stdout) == {"released": [timed]}
    assert json.loads(command("holds", "list", "--json").stdout) == []


def test_a_workflow_run_is_shown_with_its_group_and_without_its_secrets(wheel, command):
    wheel.workflows.put("wait", {"a": {"wait_for": "go"}})
    given = '{"password": "hunter2", "on": {"__type__": "date", "__value__": "2031-01-02"}}'
    start = ("workflows", "start", "wait", "--key", "k", "--group", "tenant:7", "--kwargs")
    said = command(*start, given).stdout + command(*start, given, "--json").stdout
    assert (said.count("tenant:7"), said.count("[redacted]"), "hunter2" in said) == (2, 2, False)
    assert wheel.workflows.find("wait", "k").kwargs == {"password": "hunter2", "on": date(2031, 1, 2)}
    assert "cannot be stored" in command(*start, given.replace('"date"', '"decimal"'), code=1).stderr


def test_a_group_is_counted_cancelled_replayed_and_deleted(wheel, command):
    def answer(*arguments):
        return json.loads(command(*arguments, "--json").stdout)

    for group in ("a", "a", "b"):
        wheel.delay(wheel.app.signature("shop.report"), after="1h", group=group)
    wheel.schedules.put("daily", "shop.report", "1d", group="a")

    assert len(answer("runs", "list", "--group", "a", "--task", "shop.report")["runs"]) == 2
    assert answer("runs", "cancel", "--group", "a") == {"cancelled": 2}
    assert command("runs", "count", "--task", "shop.report").stdout == "1 waiting, 2 cancelled\n"
    assert answer("runs", "replay", "--all", "--group", "b", "--state", "cancelled") == {"replayed": 0}

    assert "2 cancelled" in command("groups", "delete", "a", input="n\n", code=1).stdout
    assert answer("groups", "show", "a")["schedules"] == 1
    said = command("groups", "delete", "a", "--yes").stdout
    assert said == "Erased 1 schedule, 0 workflows, 2 runs, 0 workflow runs.\n"
    assert answer("runs", "count") == {"counts": {"waiting": 1}}
