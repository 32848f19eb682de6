"""The real pages, in headless Chromium."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from celery_wheel.flower.routes import ROUTES
from tests.support.servers.base import program

NOTE = {"task": "proj.note", "every": "1h"}
MARKUP = "<img src=x onerror=alert(1)>\"'{{1}}"


@pytest.fixture(scope="module")
def browser(site):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser.new_context(
            base_url=f"{site.url}/", http_credentials={"username": "ann", "password": "secret"}
        )
        browser.close()


@pytest.fixture
def page(browser, site):
    """It agrees to every question, and must end with no script error and no request beyond the prefix."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(60_000)
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda sent: sent.url.startswith((site.url, "data:")) or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


def press(page, label, role="button"):
    page.get_by_role(role, name=label, exact=True).click()


def test_flowers_own_page_leads_to_the_overview_and_its_charts(page, api):
    api("POST", "/runs", {"task": "proj.note"})
    page.goto("tasks")
    press(page, "Scheduler", "link")
    expect(page.locator(".wheel-chart")).to_have_count(2)
    page.get_by_text("Pool reports has no worker.").click()
    expect(page.locator("#nodes tbody")).to_contain_text("leader")
    expect(page.locator(".wheel-map rect:not(.unowned)")).to_have_count(256)
    expect(page.locator("#workers tbody")).to_contain_text("@test")


def test_a_schedule_is_created_with_a_preview_and_a_mistake_is_pointed_at(page, api, name):
    page.goto("wheel/new-schedule")
    page.select_option("[name=kind]", "cron")
    for box, text in {"when": "30 9 * * *", "tz": "Asia/Tokyo", "name": name, "task": "proj.not"}.items():
        page.fill(f"[name={box}]", text)
    expect(page.locator("#preview li")).to_contain_text(["09:30:00 JST"] * 5)
    press(page, "Save")
    expect(page.locator("#editor [role=alert]")).to_contain_text("Did you mean 'proj.note'?")
    expect(page.locator(".is-invalid")).to_have_attribute("name", "task")
    page.fill("[name=task]", "proj.note")
    press(page, "Save")
    expect(page.locator("h1")).to_contain_text(name)
    assert api("GET", f"/schedules/{name}")["definition"]["schedule"] == {
        "cron": "30 9 * * *",
        "tz": "Asia/Tokyo",
    }


@pytest.mark.parametrize(
    "calendar",
    [{"every": "1h", "relative": True, "tz": "Asia/Tokyo"}, {"once": "2090-01-01T09:00:00Z"}],
    ids=["interval", "once"],
)
def test_an_edit_changes_only_what_was_edited(page, api, name, calendar):
    entry = {"task": "proj.note", "args": [2**60 + 1, 1.0], "priority": 7, "timeout": 1.5, "jitter": 5}
    more = {"group": name, "paused": True, "description": "two\nlines", "options": {"expires": 9}}
    before = api("PUT", f"/schedules/{name}", entry | more | calendar)["definition"]
    page.goto(f"wheel/schedules/{name}/edit")
    page.fill("[name=retries]", "2")
    press(page, "Save")
    expect(page.locator("dl")).to_contain_text("retries")
    after = api("GET", f"/schedules/{name}")["definition"]
    assert (after, str(after["args"])) == (before | {"retries": 2}, str(entry["args"]))


def test_a_schedule_is_paused_resumed_run_backfilled_and_deleted(page, api, name):
    api("PUT", f"/schedules/{name}", {"task": "proj.note", "cron": "0 12 1 1 *"})
    page.goto(f"wheel/schedules/{name}")
    for button, state in (("Pause", "paused"), ("Resume", "active")):
        press(page, button)
        expect(page.locator("h1")).to_contain_text(state)
    press(page, "Run now")
    expect(page.locator("#runs tbody tr")).to_have_count(1)
    press(page, "Backfill")
    page.get_by_label("From").fill("2020-01-01T12:00")
    page.get_by_label("To", exact=True).fill("2021-01-01T12:00")
    press(page, "Send")
    expect(page.locator("#runs tbody tr")).to_have_count(3)
    press(page, "Delete")
    page.wait_for_url("**/wheel/schedules")
    assert api("GET", "/schedules", prefix=name)["items"] == []


def test_an_entry_in_code_says_so_and_can_only_be_paused(page):
    page.goto("wheel/schedules/nightly")
    expect(page.locator("dl")).to_contain_text("In code.")
    expect(page.locator("header .btn")).to_have_text(["Run now", "Pause", "Backfill"])
    assert page.goto("wheel/schedules/nightly/edit").status == 409


def test_schedules_are_searched_and_paged(page, api, name):
    api("PATCH", "/schedules", {"schedules": [{"name": f"{name}-{n:02}", **NOTE} for n in range(27)]})
    page.goto("wheel/schedules")
    page.get_by_role("searchbox").fill(name[2:].upper())
    press(page, "Search")
    expect(page.locator("#schedules tbody tr")).to_have_count(25)
    press(page, "Next page", "link")
    expect(page.locator("#schedules tbody tr")).to_contain_text([f"{name}-25", f"{name}-26"])


def test_a_run_is_found_by_key_or_id_and_cancelled(page, api, name):
    run = api("POST", "/runs", {"task": "proj.note", "after": "1h", "key": name})
    page.goto(f"wheel/runs?q={run['id']}")
    expect(page.locator("#runs")).to_contain_text(name)
    page.goto(f"wheel/runs?q={name}")
    press(page, "Cancel")
    expect(page.locator("#runs .wheel-badge")).to_have_text("cancelled")


def test_failed_runs_are_replayed_together_and_lead_to_flowers_task_page(page, api, name, await_run, site):
    api("PUT", f"/schedules/{name}", {**NOTE, "task": "proj.fail_once", "args": ["no luck"]})
    ids = [api("POST", f"/schedules/{name}/trigger")["id"] for _ in range(2)]
    assert all(await_run(id, "failed") for id in ids)
    assert re.search(r"\d runs failed in the last day", site.visitor.get("/wheel").text)
    page.goto(f"wheel/runs?state=failed&schedule={name}")
    page.get_by_label("Select all").check()
    press(page, "Replay selected")
    expect(page.locator(".toast")).to_have_text("2 replayed.")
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
    press(page, "Send")
    boxes = page.locator(".wheel-graph text + text")
    expect(boxes).to_have_text(["succeeded", "waiting", "pending"])
    expect(page.locator(".wheel-graph path")).to_have_count(3)
    expect(page.locator("dl")).to_contain_text('{"video": 7}')
    press(page, "Cancel")
    expect(boxes).to_have_text(["succeeded", "cancelled", "skipped"])
    press(page, "Resume")
    expect(page.locator("h1")).not_to_contain_text("cancelled")


def test_names_arguments_and_errors_stay_text_and_every_page_fits_a_phone(page, api, name, await_run):
    name = f"{MARKUP}{name * 12}"
    path = f"/schedules/{quote(name, safe='')}"
    api("PUT", path, {"task": "proj.fail_once", "every": "30m", "args": [MARKUP], "description": MARKUP})
    run = await_run(api("POST", f"{path}/trigger")["id"], "failed")
    api("PUT", f"/workflows/{quote(name, safe='')}", {"steps": {MARKUP: "proj.note"}})
    started = api("POST", f"/workflows/{quote(name, safe='')}/start", {"key": MARKUP})
    page.set_viewport_size({"width": 360, "height": 640})
    for route in ROUTES:
        if route.path.startswith("/wheel"):
            id = (started if "workflow" in route.path else run)["id"]
            assert page.goto(route.path.format(name=quote(name, safe=""), id=id)[1:]).status == 200
            assert page.locator("main img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") == 360, route.path
            if "{" in route.path:
                assert MARKUP in page.inner_text("main")
