"""`celery wheel runs`."""

import json

from celery_wheel.runs.sql import firing


def test_a_run_is_listed_shown_cancelled_and_replayed(wheel, command):
    def answer(*arguments, code=0):
        return json.loads(command("runs", *arguments, "--json", code=code).stdout)

    report = wheel.app.signature("shop.report")
    waiting, taken = wheel.delay(report, after="1h", key="order:1"), wheel.delay(report)
    (database,) = wheel.context.store.databases
    database.execute(lambda sql: firing.commit(sql, database, [taken.id], 1))

    page = answer("list", "--limit", "1")
    assert page["runs"] == [waiting.to_json()]
    assert answer("show", waiting.id) == waiting.to_json() | {"args": [], "kwargs": {}, "attempts": []}
    assert [run["id"] for run in answer("list", "--after", page["next"])["runs"]] == [taken.id]
    assert "order:1" in command("runs", "list", "--state", "waiting").stdout
    assert "shop.report" in command("runs", "show", taken.id).stdout

    assert "never run" in command("runs", "cancel", "--key", "order:1").stdout
    assert "--force" in command("runs", "cancel", taken.id, code=1).stdout
    assert answer("cancel", taken.id, "--force") == {"cancelled": True}
    assert "either an id or --key" in command("runs", "cancel", code=2).stderr

    assert (
        answer("replay", waiting.id) == answer("replay", "--all", "--state", "cancelled") == {"replayed": 1}
    )
    assert "is waiting" in command("runs", "replay", waiting.id, code=1).stderr
    assert [(run.state, run.attempt) for run in wheel.runs.list()] == [("waiting", 1)] * 2
