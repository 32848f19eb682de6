"""The real pages, in headless Chromium."""

import re
from datetime import datetime, timezone
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from celery_wheel.flower.site import ROUTES
from tests.acceptance.flower.conftest import LIMIT, NOTE, agree, press
from tests.support import wait_for

MARKUP = "<img src=x onerror=alert(1)>\"'{{1}}"


def test_flowers_own_page_leads_to_the_overview_and_its_charts(page, api, site):
    api("POST", "/runs", {"task": "proj.note"})
    page.goto("tasks")
    press(page, "Scheduler", "link")
    expect(page.locator(".wheel-chart")).to_have_count(2)
    expect(page.locator(".wheel-summary").first).to_contain_text("Typically")
    page.get_by_text("No worker serves pool 'reports'.").click()
    expect(page.locator("#nodes tbody")).to_contain_text("leader")
    expect(page.locator(".wheel-map rect:not(.unowned)")).to_have_count(256)
    expect(page.locator("#workers tbody")).to_contain_text("@test")
    site.visitor.get("/api/workers?refresh=1").raise_for_status()
    page.locator("#workers tbody a").click()
    expect(page.locator("main")).to_contain_text("Pool")


def test_a_schedule_is_created_with_a_preview(page, api, name):
    page.goto("wheel/new-schedule")
    page.select_option("[name=kind]", "cron")
    for box, text in {"when": "30 9 * * *", "tz": "Asia/Tokyo", "name": name, "task": "proj.note"}.items():
        page.fill(f"[name={box}]", text)
    expect(page.locator("#preview li")).to_contain_text(["09:30:00 JST"] * 5)
    press(page, "Save")
    expect(page.locator(".toast")).to_have_text(f"Saved {name}.")
    assert api("GET", f"/schedules/{name}")["definition"]["schedule"] == {
        "cron": "30 9 * * *",
        "tz": "Asia/Tokyo",
    }


@pytest.mark.parametrize(
    "calendar",
    [
        {"every": "1h", "relative": True, "tz": "Asia/Tokyo"},
        {"once": "2090-01-01T09:00:00Z"},
        {"rrule": "FREQ=DAILY", "start": "2030-01-01 09:00", "exclude": ["weekends"], "if_excluded": "next"},
    ],
    ids=["interval", "once", "rule"],
)
def test_an_edit_changes_only_what_was_edited(page, api, name, calendar):
    entry = {"task": "proj.note", "args": [2**60 + 1, 1.0], "priority": 7, "timeout": 1.5, "jitter": 5}
    more = {"group": name, "paused": True, "description": "\n two\r\nlines ", "options": {"expires": 9}}
    before = api("PUT", f"/schedules/{name}", entry | more | calendar)["definition"]
    page.goto(f"wheel/schedules/{name}/edit")
    page.fill("[name=retries]", "2")
    press(page, "Save")
    expect(page.locator("dl")).to_contain_text("retries")
    after = api("GET", f"/schedules/{name}")["definition"]
    assert (after, str(after["args"])) == (before | {"retries": 2}, str(entry["args"]))


def test_a_schedule_is_paused_resumed_run_backfilled_and_deleted(page, api, name):
    api(
        "PUT",
        f"/schedules/{name}",
        {"task": "proj.note", "cron": "0 12 1 1 *", "start_at": "2019-01-01T00:00Z"},
    )
    page.goto(f"wheel/schedules/{name}")
    for button, state in (("Pause", "paused"), ("Resume", "active")):
        agree(page, button)
        expect(page.locator("h1")).to_contain_text(state)
    agree(page, "Run now")
    expect(page.locator("#runs tbody tr")).to_have_count(1)
    before = datetime.now(timezone.utc).replace(microsecond=0)
    press(page, "Backfill")
    assert datetime.fromisoformat(page.get_by_label("To", exact=True).input_value()) >= before
    page.get_by_label("From").fill("2020-01-01 12:00")
    page.get_by_label("To", exact=True).fill("2020-12-31 12:00")
    press(page.locator("dialog"), "Backfill")
    expect(page.locator(".toast").last).to_have_text(f"Added 1 run of {name}.")
    expect(page.locator("#runs tbody tr")).to_have_count(2)
    agree(page, "Delete")
    page.wait_for_url("**/wheel/schedules")
    assert api("GET", "/schedules", prefix=name)["items"] == []


def test_a_blackout_is_created_excluded_edited_and_deleted(page, api, name):
    page.goto("wheel/blackouts")
    press(page, "New blackout")
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Periods").fill("2090-01-01\n2090-01-02 to 2090-01-03")
    press(page, "Save")
    expect(page.locator(".toast")).to_have_text(f"Saved {name}.")

    api(
        "PUT", f"/schedules/{name}", {"task": "proj.note", "rrule": "FREQ=DAILY", "start": "2090-01-01 09:00"}
    )
    page.goto(f"wheel/schedules/{name}/edit")
    page.fill("[name=exclude]", f"holidays:DE, {name}")
    expect(page.locator("#preview li").first).to_contain_text("2090-01-04 09:00")
    press(page, "Save")
    expect(page.locator("dl")).to_contain_text("2090-01-04 09:00")

    page.goto(f"wheel/blackouts?q={name}")
    press(page, "Edit")
    page.get_by_label("Periods").fill("2090-01-02")
    api("PUT", f"/blackouts/{name}", {"periods": [["2090-01-01", "2090-01-09"]]})
    press(page, "Save")
    expect(page.locator("dialog [role=alert]")).to_contain_text("has changed")
    press(page, "Close")
    assert api("GET", f"/schedules/{name}")["next_run_at"].startswith("2090-01-10")
    assert api("GET", f"/blackouts/{name}") in api("GET", "/blackouts")["items"]
    api("DELETE", f"/blackouts/{name}", status=409)
    api("DELETE", f"/schedules/{name}")
    page.reload()
    agree(page, "Delete")
    api("GET", f"/blackouts/{name}", status=404)


def test_an_entry_in_code_says_so_and_can_only_be_paused(page):
    page.goto("wheel/schedules/nightly")
    expect(page.locator("dl")).to_contain_text("In code.")
    expect(page.locator("header .btn")).to_have_text(["Run now", "Pause", "Backfill"])
    assert page.goto("wheel/schedules/nightly/edit").status == 409


@pytest.mark.parametrize("dots", [".", "..", "~."])
def test_a_schedule_named_with_dots_can_be_opened(page, api, dots):
    api("POST", "/schedules", {"name": dots, **NOTE})
    page.goto(f"wheel/schedules?q={dots}*")
    press(page, dots, "link")
    expect(page.locator("h1")).to_have_text(f"{dots} active")
    api("DELETE", f"/schedules/~{dots}")


def test_a_run_is_found_by_key_or_id_and_cancelled(page, api, name):
    run = api("POST", "/runs", {"task": "proj.note", "after": "1h", "key": name})
    page.goto(f"wheel/runs?q={run['id']}")
    expect(page.locator("#runs")).to_contain_text(name)
    page.goto(f"wheel/runs?q={name}")
    agree(page, "Cancel")
    expect(page.locator("#runs .wheel-badge")).to_have_text("cancelled")


def test_failed_runs_are_replayed_together_and_lead_to_flowers_task_page(page, api, name, await_run, site):
    api("PUT", f"/schedules/{name}", {**NOTE, "task": "proj.fail_once", "args": ["no luck"]})
    ids = [api("POST", f"/schedules/{name}/trigger")["id"] for _ in range(2)]
    assert all(await_run(id, "failed") for id in ids)
    assert re.search(r"\d runs failed in the last day", site.visitor.get("/wheel").text)
    page.goto(f"wheel/runs?state=failed&schedule={name}")
    agree(page, "Replay all", "Replay")
    expect(page.locator(".toast")).to_have_text("Replayed 2 runs.")
    assert all(await_run(id, "succeeded") for id in ids)
    page.goto(f"wheel/runs/{ids[0]}")
    press(page, "Task page", "link")
    expect(page.locator("#task-page")).to_contain_text(ids[0])


def test_a_workflow_is_started_drawn_cancelled_and_resumed(page, api, name):
    steps = {"a": "proj.note", "b": {"task": "proj.note", "needs": "a", "wait": "1h"}}
    api("PUT", f"/workflows/{name}", {"steps": steps | {"c": {"task": "proj.note", "needs": ["a", "b"]}}})
    page.goto("wheel/workflows")
    press(page, name, "link")
    press(page, "Start")
    page.fill("[name=kwargs]", '{"video": 7}')
    press(page.locator("dialog"), "Start")
    boxes = page.locator(".wheel-graph text + text")
    expect(boxes).to_have_text(["succeeded", "waiting", "pending"])
    expect(page.locator(".wheel-graph path")).to_have_count(3)
    expect(page.locator("dl")).to_contain_text('{"video": 7}')
    agree(page, "Cancel")
    expect(boxes).to_have_text(["succeeded", "cancelled", "skipped"])
    agree(page, "Resume")
    expect(page.locator("h1")).not_to_contain_text("cancelled")


def test_names_arguments_and_errors_stay_text_and_every_page_fits_a_phone(page, api, name, await_run):
    name = f"{MARKUP}{name * 12}"
    path = f"/schedules/{quote(name, safe='')}"
    api("PUT", path, {"task": "proj.fail_once", "every": "30m", "args": [MARKUP], "description": MARKUP})
    run = await_run(api("POST", f"{path}/trigger")["id"], "failed")
    api("PUT", f"/workflows/{quote(name, safe='')}", {"steps": {MARKUP: "proj.note"}})
    started = api("POST", f"/workflows/{quote(name, safe='')}/start", {"key": MARKUP})
    for _ in range(2):
        api("POST", "/runs", {"task": "proj.limited", "args": [name, name]})
    wait_for(lambda: api("GET", f"/limits/{LIMIT}/waiting")["items"], 60)
    page.set_viewport_size({"width": 360, "height": 640})
    for route in ROUTES:
        if route.kind == "page":
            id = (started if "workflow" in route.path else run)["id"]
            shown = quote(
                MARKUP if "steps" in route.path else LIMIT if "limits" in route.path else name, safe=""
            )
            assert page.goto(route.path.format(name=shown, id=id)[1:]).status == 200
            assert page.locator("main img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") == 360, route.path
            if "{" in route.path:
                assert MARKUP in page.inner_text("main")
    api("POST", "/runs/cancel-all", {"task": "proj.limited"})
