"""`celery wheel schedules`."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from celery_wheel.cli import output
from celery_wheel.cli.commands.schedules import put
from celery_wheel.schedules.rules.policy import Policy

TASK = "shop.report"


def answer(command, *arguments):
    return json.loads(command("schedules", *arguments, "--json").stdout)


def test_a_schedule_is_managed_from_first_to_last(wheel, command):
    options = ["--cron", "0 9 * * mon-fri", "--args", "[7]", "--priority", "high", "--start-at", "2040-01-01"]
    said = command("schedules", "put", "morning", "shop.digest", *options).stdout
    assert (
        "At 09:00 on Monday through Friday (Europe/Paris). It next fires at 2040-01-02 09:00:00 CET (in "
        in said
    )
    assert answer(command, "show", "morning", "-n", "1")["upcoming"] == ["2040-01-02T08:00:00+00:00"]

    assert answer(command, "pause", "morning", "--note", "holidays")["state"] == "paused"
    shown = [line.split(maxsplit=1) for line in command("schedules", "show", "morning").stdout.splitlines()]
    for field in (["args", "[7]"], ["priority", "high"], ["note", "holidays"]):
        assert field in shown
    assert answer(command, "list", "--state", "active") == []
    assert answer(command, "resume", "morning")["state"] == "active"

    assert wheel.runs.get(answer(command, "trigger", "morning")["id"]).schedule == "morning"
    wheel.schedules.update("morning", start_at=None)
    assert (
        answer(command, "backfill", "morning", "--start", "2020-01-06", "--end", "2020-01-13")["added"] == 5
    )
    assert answer(command, "delete", "morning") == {"deleted": "morning"}
    assert (
        command("schedules", "show", "morning", code=1).stderr == "Error: There is no schedule 'morning'.\n"
    )


def test_put_has_an_option_for_every_policy():
    assert {parameter.name for parameter in put.params} >= set(Policy.model_fields)


def test_a_duration_given_to_put_lies_ahead(wheel, command):
    command("schedules", "put", "a", TASK, "--once", "2h")
    ahead = wheel.schedules.get("a").next_run_at - datetime.now(timezone.utc)
    assert timedelta(minutes=115) < ahead <= timedelta(hours=2)


def test_a_list_in_a_pipe_has_whole_names_and_says_when_there_are_more(wheel, command):
    for name in ("a" * 255, "b"):
        wheel.schedules.put(name, TASK, 300)
    result = command("schedules", "list", "--limit", "1")
    heading, row = result.stdout.splitlines()
    assert heading.split() == ["NAME", "TASK", "WHEN", "STATE", "NEXT", "FIRED"]
    assert row.startswith(f"{'a' * 255}  shop.report  Every 5 minutes  active")
    assert "--after" in result.stderr


def test_users_text_is_neither_markup_nor_escapes(wheel, command, capsys):
    wheel.schedules.put("a", TASK, 5)
    wheel.schedules.pause("a", "\x1b[2Jone\ntwo\u202e")
    assert r"\x1b[2Jone\ntwo\u202e" in command("schedules", "show", "a").stdout
    output._print_folded(["[b]"], [["[/red]:smile:"]])
    assert capsys.readouterr().out.split() == ["[b]", "[/red]:smile:"]


def test_a_preview_needs_no_database_and_points_out_surprises(command, make_wheel):
    options = ["--cron", "0 0 31 * *", "--tz", "UTC", "--after", "2030-02-01", "-n", "2", "--json"]
    preview = json.loads(command("schedules", "preview", *options, app=make_wheel(None).app).stdout)
    assert preview["upcoming"] == ["2030-03-31T00:00:00+00:00", "2030-05-31T00:00:00+00:00"]
    assert preview["when"] == "At 00:00 on the 31st day of every month"
    assert len(preview["notes"]) == 1


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ([], 1, "exactly one of cron"),
        (["--every", "5m", "--cron", "@daily"], 1, "exactly one of cron"),
        (["--cron", "@daily", "--tz", "Europe/Pari"], 1, "Europe/Paris"),
        (["--every", "5m", "--args", "[oops"], 2, "not JSON"),
        (["--once", "2030-10-27T02:30"], 2, "skip or repeat"),
        (["--once", "2030-03-31T02:30"], 2, "skip or repeat"),
        (["--once", "0001-01-01"], 2, "year"),
        (["--once", "90"], 2, "has no unit"),
        (["--once", "01/02/2030"], 2, "not a time"),
    ],
)
def test_bad_options_end_in_one_clear_line(wheel, command, options, code, message):
    assert message in command("schedules", "put", "a", TASK, *options, code=code).stderr.splitlines()[-1]
    assert wheel.schedules.list() == []
