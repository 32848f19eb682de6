from datetime import datetime, timedelta, timezone
from urllib.parse import quote

import pytest

from tests.acceptance.flower.conftest import NOTE


def test_a_schedule_is_created_edited_paused_run_and_deleted(site, api, name, await_run):
    name = f"{name}/é ?#%2F"
    path = f"/schedules/{quote(name, safe='')}"
    entry = {"name": name, "task": "proj.note", "cron": "0 9 * * *", "tz": "Asia/Tokyo", "args": [2**60]}
    created = api("POST", "/schedules", entry)
    assert created["next_run_at"].endswith("T00:00:00+00:00")
    assert api("POST", "/schedules", entry, status=409)
    assert api("PUT", path, created["definition"]) == api("GET", path) == created

    assert api("PUT", path, NOTE, dry_run=True)["when"] != api("GET", path)["when"]
    assert api("PUT", path, NOTE)["when"] == api("GET", path)["when"] != created["when"]
    assert api("POST", f"{path}/pause", {"note": "why"})["note"] == "why"
    assert await_run(api("POST", f"{path}/trigger")["id"], "succeeded")["schedule"] == name
    history = api("GET", f"{path}/history")
    assert [run["finished_at"] for run in history["runs"]] == [history["last_succeeded_at"]]
    assert "and at most" in site.visitor.get(f"/wheel{path}").text
    assert api("POST", f"{path}/resume")["state"] == "active"
    api("DELETE", path)
    assert name in api("GET", path, status=404)["error"]


def test_a_patch_changes_only_its_keys_and_can_depend_on_the_version(api, name):
    path, entry = f"/schedules/{name}", {"task": "proj.note", "args": [1], "retries": 2}
    first = api("PUT", path, {**entry, "cron": "0 9 * * *", "tz": "Asia/Tokyo", "jitter": 5})["version"]
    api("POST", f"{path}/pause")
    after = api("PATCH", path, {"crontab": "0 8 * * *", "if_version": first})
    assert after["definition"]["schedule"] == {"crontab": "0 8 * * *", "tz": "Asia/Tokyo"}
    api("PATCH", path, {"retries": 9, "if_version": first}, status=409)
    api("DELETE", path, status=409, if_version=first)
    last = api("PATCH", path, {"every": 60, "jitter": None})["definition"]
    assert last == {"name": name, **entry, "schedule": {"every": "1m"}, "paused": True}


def test_a_backfill_adds_past_occurrences(api, name):
    api(
        "PUT",
        f"/schedules/{name}",
        {"task": "proj.note", "cron": "0 0 * * *", "start_at": "2019-01-01T00:00Z"},
    )
    span = {"start": "2020-01-01T12:00:00Z", "end": "2020-01-04T12:00:00Z"}
    assert api("POST", f"/schedules/{name}/backfill", span) == {"added": 3}
    assert len(api("GET", "/runs", schedule=name, until=span["end"])["items"]) == 3


def test_many_schedules_are_put_paged_and_synced(api, name):
    entries = [{"name": f"{name}-{n}", "group": name, **NOTE} for n in range(3)]
    api("PATCH", "/schedules", {"schedules": [*entries, {**NOTE, "name": name, "every": "x"}]}, status=400)
    assert len(api("PATCH", "/schedules", {"schedules": entries})["created"]) == 3
    first = api("GET", "/schedules", prefix=name, limit=2)
    last = api("GET", "/schedules", contains=name[3:].upper(), after=first["next"])
    assert [one["name"] for one in first["items"] + last["items"]] == [one["name"] for one in entries]
    assert last["next"] is None
    synced = api("PUT", f"/groups/{name}", {"schedules": [{**entries[0], "every": "2h"}]})
    assert (synced["updated"], synced["deleted"]) == ([f"{name}-0"], [f"{name}-1", f"{name}-2"])


def test_an_entry_in_code_cannot_be_replaced_or_deleted(api):
    assert "code" in api("PUT", "/schedules/nightly", NOTE, status=409)["error"]
    assert "code" in api("DELETE", "/schedules/nightly", status=409)["error"]


def test_delays_are_added_moved_and_cancelled(api, name):
    at = datetime.now(timezone.utc) + timedelta(days=1)
    run = api("POST", "/runs", {"task": "proj.note", "after": "1h", "key": name})
    moved = api("POST", "/runs", {"task": "proj.note", "at": at.isoformat(), "key": name, "replace": True})
    assert (moved["id"], moved["send_at"]) == (run["id"], at.isoformat())
    assert [api("POST", "/runs/cancel", {"key": key})["cancelled"] for key in (name, "none")] == [True, False]

    items = [{"task": "proj.note", "after": 600, "key": f"{name}-{n}"} for n in range(2)]
    assert "Item 2" in api("POST", "/runs/batch", {"items": [*items, {"task": "x"}]}, status=400)["error"]
    assert api("POST", "/runs/batch", {"items": items}) == {"added": 2}
    assert len(api("GET", "/runs", key=f"{name}-1", state="waiting,sent")["items"]) == 1


def test_failed_runs_are_replayed_singly_by_id_and_by_filter(api, name, await_run):
    api("PUT", f"/schedules/{name}", {**NOTE, "task": "proj.fail_once", "args": ["no luck"]})
    ids = [api("POST", f"/schedules/{name}/trigger")["id"] for _ in range(3)]
    assert all("no luck" in await_run(id, "failed")["error"] for id in ids)
    assert api("POST", f"/runs/{ids[0]}/replay")["attempt"] == 1
    assert api("POST", "/runs/replay", {"ids": ids[1:2]}) == {"replayed": 1}
    assert api("POST", "/runs/replay-all", {"state": "failed", "schedule": name}) == {"replayed": 1}
    assert all(await_run(id, "succeeded") for id in ids)


def test_the_cluster_is_described(api):
    cluster = api("GET", "/cluster")
    assert {one["owner"] for one in cluster["partitions"]} == {api("GET", "/status")["leader"]}
    assert {pool["name"]: pool["workers"] for pool in cluster["pools"]} == {"reports": 0, "default": 1}
    assert len(api("GET", "/trend", span="6h")["items"]) == 60
    assert api("GET", "/openapi.json")["openapi"] == "3.1.0"


def test_a_calendar_is_previewed_in_the_apps_zone(api):
    seen = api("POST", "/preview", {"cron": "0 9 * * *", "after": "2030-03-29T12:00:00Z", "count": 2})
    assert seen["upcoming"] == ["2030-03-30T08:00:00+00:00", "2030-03-31T07:00:00+00:00"]
    assert "names no minute" in api("POST", "/preview", {"cron": "* 9 * * *"})["notes"][0]


@pytest.mark.parametrize(
    ("method", "path", "body", "query", "field"),
    [
        ("GET", "/schedules", None, {"limit": 1001}, "limit"),
        ("GET", "/schedules", None, {"stat": "paused"}, "stat"),
        ("GET", "/schedules", None, {"prefix": "\0"}, "prefix"),
        ("GET", "/runs", None, {"state": "broken"}, "state"),
        ("GET", "/runs", None, {"since": "2030-01-01T00:00"}, "since"),
        ("GET", "/runs", None, {"after": "1"}, "after"),
        ("GET", "/trend", None, {"span": "2d"}, "span"),
        ("POST", "/preview", {"cron": "61 * * * *"}, {}, "cron"),
        ("POST", "/schedules", NOTE, {}, "name"),
        ("PUT", "/schedules/a", {**NOTE, "name": "b"}, {}, "name"),
        ("PUT", "/schedules/a", {**NOTE, "task": "proj.nope"}, {}, "task"),
        ("PUT", "/schedules/a", {**NOTE, "task": "proj.fail_once"}, {}, "args"),
        ("PUT", "/schedules/a", {**NOTE, "overlap": 3}, {}, "overlap"),
        ("PUT", "/schedules/a", {**NOTE, "wheel": 3}, {}, "wheel"),
        ("PUT", "/schedules/a", [NOTE], {}, "body"),
        ("POST", "/schedules/nightly/backfill", {"start": "2020-01-01T00:00Z"}, {}, "end"),
        ("POST", "/runs", {"task": "proj.note", "connection": 1}, {}, "connection"),
        ("POST", "/runs", {"task": "proj.note", "at": 5}, {}, "at"),
        ("POST", "/runs/cancel", {}, {}, "id"),
        ("POST", "/runs/replay", {"ids": ["x"]}, {}, "ids"),
        ("POST", "/runs/replay-all", {}, {}, "state"),
        ("POST", "/runs/replay-all", {"state": "failed"}, {"schedule": ""}, "schedule"),
        ("GET", "/workflow-runs", None, {"state": "failed,broken"}, "state"),
    ],
)
def test_a_bad_request_is_refused_with_its_field(api, method, path, body, query, field):
    assert api(method, path, body, status=400, **query)["field"] == field


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 400), (b"\xff", 400), (b'{"args": [NaN]}', 400), (b"[" * 100_000, 400), (b" " * 16_000_001, 413)],
    ids=["cut off", "not text", "NaN", "too deep", "too large"],
)
def test_a_body_that_cannot_be_read_is_refused(site, body, status):
    reply = site.visitor.put("/api/wheel/schedules/a", content=body)
    assert (reply.status_code, "body" in reply.json()["error"]) == (status, True)


def test_an_unknown_route_is_refused_in_json(site):
    reply = site.visitor.get("/api/wheel/schedules/a/b")
    assert (reply.status_code, "%2F" in reply.json()["error"]) == (404, True)


def test_a_workflow_is_put_started_resumed_and_deleted(api, name, await_run):
    steps = {
        "first": {"task": "proj.note", "args": [7], "shards": 2},
        "second": {"task": "proj.fail_once", "args": ["no luck"], "needs": ["first"]},
    }
    stored = api("PUT", f"/workflows/{name}", {"steps": steps})
    assert stored == api("GET", f"/workflows/{name}")
    assert stored in api("GET", "/workflows")["items"]
    id = api("POST", f"/workflows/{name}/start", {"key": "once"})["id"]
    assert await_run(id, "failed", "/workflow-runs")["steps"]["second"]["state"] == "failed"
    assert len(api("GET", f"/workflow-runs/{id}/steps/first/runs")["items"]) == 2
    assert api("GET", f"/workflow-runs/{id}/steps/first/result") == {"result": [[7], [7]]}
    api("POST", f"/workflow-runs/{id}/resume")
    assert [await_run(id, "succeeded", "/workflow-runs")] == api("GET", "/workflow-runs", workflow=name)[
        "items"
    ]
    api("POST", f"/workflow-runs/{id}/cancel", status=409)
    assert api("DELETE", f"/workflows/{name}") == {"deleted": name}


def test_an_argument_that_is_not_valid_unicode_can_still_be_shown_and_edited(site, name):
    body = rb'{"task": "proj.note", "every": "1h", "args": ["\ud800"]}'
    site.visitor.put(f"/api/wheel/schedules/{name}", content=body).raise_for_status()
    assert all(r"\ud800" in site.visitor.get(f"/wheel/schedules/{name}{end}").text for end in ("", "/edit"))
