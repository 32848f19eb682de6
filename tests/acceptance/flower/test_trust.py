"""Whether the pages can be trusted, in headless Chromium. Another window is a second page, or REST."""

import pytest
from playwright.sync_api import expect

from tests.acceptance.flower.conftest import NOTE, agree, press, refresh

FAILING = {**NOTE, "task": "proj.fail_once", "args": ["no luck"]}


# A page is live, or says that it is not.


def test_a_refresh_keeps_focus_ticks_selected_text_and_typing(page, api, name):
    api("PATCH", "/schedules", {"schedules": [{"name": f"{name}-{end}", **NOTE} for end in "abc"]})
    page.goto(f"wheel/schedules?q={name}")
    page.get_by_role("searchbox").fill("half a wo")
    tick = page.get_by_label(f"Select {name}-b")
    tick.focus()
    page.keyboard.press("Space")
    page.evaluate(
        "getSelection().selectAllChildren(document.querySelector('#schedules tbody tr:last-child a'))"
    )
    api("DELETE", f"/schedules/{name}-a")
    api("POST", f"/schedules/{name}-c/pause")
    # By its own timer, this once.
    expect(page.locator("#schedules .wheel-badge")).to_have_text(["active", "paused"])
    expect(tick).to_be_checked()
    expect(tick).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("half a wo")
    assert page.evaluate("String(getSelection())") == f"{name}-c"


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda route: None, "Flower is not answering."),
        (lambda route: route.fulfill(status=302, headers={"Location": "login"}), "The login has expired."),
        (
            lambda route: route.fulfill(status=503, body='<p id="wheel-error">No database.</p>'),
            "No database.",
        ),
    ],
    ids=["hang", "login", "database"],
)
def test_a_page_says_when_it_is_out_of_date_and_a_dialog_keeps_its_typing(page, answer, said):
    page.goto("wheel/schedules/nightly")
    press(page, "Pause")
    page.get_by_label("Note").fill("half a wo")
    page.route("**/nightly", answer)
    refresh(page)
    expect(page.locator("#wheel-stale")).to_contain_text(f"This page is out of date. {said}")
    page.unroute_all(behavior="ignoreErrors")
    refresh(page)
    expect(page.locator("#wheel-stale")).to_be_hidden()
    expect(page.get_by_label("Note")).to_have_value("half a wo")


# An action applies to what the person saw, or reports the conflict.


def test_replay_asks_with_the_count_and_passes_over_what_another_window_replayed(
    windows, api, name, await_run
):
    api("PUT", f"/schedules/{name}", FAILING)
    ids = [api("POST", f"/schedules/{name}/trigger")["id"] for _ in range(3)]
    assert all(await_run(id, "failed") for id in ids)
    page, other = windows(), windows()
    page.goto(f"wheel/runs?schedule={name}")
    page.get_by_label("Select all").check()
    other.goto(f"wheel/runs/{ids[0]}")
    agree(other, "Replay")
    await_run(ids[0], "succeeded")
    refresh(page)
    expect(page.locator("#runs")).to_contain_text("succeeded")

    press(page, "Replay selected")
    expect(page.locator("dialog")).to_contain_text("They are: 2 failed.")
    expect(page.locator("dialog")).to_contain_text("1 run passed over")
    other.goto(f"wheel/runs/{ids[1]}")
    agree(other, "Replay")
    await_run(ids[1], "succeeded")
    press(page.locator("dialog"), "Replay")
    expect(page.locator(".toast")).to_have_text(
        f"Replayed a run of {name}. 1 run passed over: changed since it was shown."
    )
    assert len({await_run(id, "succeeded")["attempt"] for id in ids}) == 1


def test_two_editors_conflict_and_lose_no_typing(windows, api, name):
    api("PUT", f"/schedules/{name}", NOTE)
    first, second, third = windows(), windows(), windows()
    for page, box in ((first, "retries"), (second, "max_runs"), (third, "shards")):
        page.goto(f"wheel/schedules/{name}/edit")
        page.fill(f"[name={box}]", "3")
    press(first, "Save")
    expect(first.locator(".toast")).to_have_text(f"Saved {name}.")
    press(second, "Save")
    expect(second.locator("dialog")).to_contain_text("someone else has changed retries")
    assert "max_runs" not in api("GET", f"/schedules/{name}")["definition"]
    press(second, "Save my changes")
    expect(second.locator("dl")).to_contain_text('{"retries": 3, "max_runs": 3}')

    api("DELETE", f"/schedules/{name}")
    press(third, "Save")
    expect(third.locator("#editor [role=alert]")).to_contain_text("has been deleted")
    expect(third.locator("[name=shards]")).to_have_value("3")
    api("GET", f"/schedules/{name}", status=404)


def test_a_double_click_pauses_once_and_the_keyboard_keeps_its_place(page, api, name):
    api("PATCH", "/schedules", {"schedules": [{"name": f"{name}-{end}", **NOTE} for end in "ab"]})
    page.goto(f"wheel/schedules?q={name}")
    page.get_by_role("button", name="Pause", exact=True).first.dblclick()
    expect(page.get_by_label("Note")).to_be_focused()
    page.keyboard.type("bounces\n")
    expect(page.locator(".toast")).to_have_text(f"Paused {name}-a.")
    expect(page.locator("#schedules .wheel-badge")).to_have_text(["paused", "active"])
    assert api("GET", f"/schedules/{name}-a")["note"] == "bounces"

    expect(page.get_by_role("button", name="Resume", exact=True)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Close")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#schedules .wheel-badge")).to_have_text(["active", "active"])


# A message claims only what happened, and stands beside its cause.


def test_each_mistake_is_shown_beside_its_box_which_takes_the_focus(page, name):
    page.goto("wheel/new-schedule")
    page.select_option("[name=kind]", "cron")
    good = {"name": f" {name} ", "task": "proj.fail_once", "when": "0 9 * * *", "args": "[1]"}
    for box, text in good.items():
        page.fill(f"[name={box}]", text)
    for box, text, said in [
        ("when", "61 * * * *", "minute"),
        ("task", "proj.not", "Did you mean 'proj.note'?"),
        ("args", "[1", "not JSON"),
        ("kwargs", '{"colour": 1}', "do not fit"),
        ("tz", "Paris", "Europe/Paris"),
        ("jitter", "soon", "not a duration"),
        ("name", "nightly", "already"),
    ]:
        page.fill(f"[name={box}]", text)
        press(page, "Save")
        expect(page.locator(f".wheel-box:has([name={box}]) [role=alert]")).to_contain_text(said)
        expect(page.locator(f"[name={box}]")).to_be_focused()
        page.fill(f"[name={box}]", good.get(box, ""))
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/schedules/{name}")


def test_a_used_key_starts_nothing_and_says_so(page, api, name):
    api("PUT", f"/workflows/{name}", {"steps": {"a": "proj.note"}})
    assert [api("POST", f"/workflows/{name}/start", {"key": f"k{name}"})["began"] for _ in range(2)] == [
        True,
        False,
    ]
    page.goto(f"wheel/workflows/{name}")
    press(page, "Start")
    page.get_by_label("Key", exact=True).fill(f"k{name}")
    page.keyboard.press("Enter")
    expect(page.locator("dialog [role=alert]")).to_contain_text("Nothing was started")
    page.goto(f"wheel/runs?q=k{name}")
    expect(page.locator("#runs tbody tr")).to_contain_text(["proj.note"])
    press(page, f"A run of the workflow {name}", "link")
    expect(page.locator("dl")).to_contain_text(f"k{name}")


def test_a_task_that_cannot_be_stopped_is_shown_running_until_it_ends(page, api, name, await_run, site):
    worker = site.project.worker("--pool=threads", "--queues=threads")
    try:
        id = api("POST", "/runs", {"task": "proj.hold", "args": [name], "options": {"queue": "threads"}})[
            "id"
        ]
        await_run(id, "running")
        page.goto(f"wheel/runs/{id}")
        press(page, "Stop")
        expect(page.locator(".toast")).to_contain_text("the task cannot be stopped")
        assert api("GET", f"/runs/{id}")["state"] == "running"
    finally:
        (site.project.folder / name).touch()
    await_run(id, "succeeded")
    worker.stop()


def test_a_scheduled_workflow_fails_once_and_leads_to_its_failed_shard(page, api, name, await_run):
    def failures():
        page.goto("wheel/runs?state=failed")
        return int(page.locator(".task-state-filter.active").inner_text().removeprefix("Failed").strip() or 0)

    before = failures()
    steps = {
        "a": {"task": "proj.note", "args": [7]},
        "b": {"task": "proj.fail_shard", "shards": 3, "needs": "a"},
    }
    api("PUT", f"/workflows/{name}", {"steps": steps})
    api("PUT", f"/schedules/{name}", {"workflow": name, "every": "1h"})
    id = await_run(api("POST", f"/schedules/{name}/trigger")["id"], "failed")["id"]
    assert failures() == before + 1
    failure = page.locator(f"#runs tr:has(a[href$='workflow-runs/{id}'])")
    expect(failure).to_have_count(1)
    press(failure, "graph", "link")
    page.locator(".wheel-graph a[data-state=failed]").click()
    expect(page.locator("#runs tbody tr")).to_contain_text(["shard 2"])
    press(page, "a", "link")
    expect(page.locator("dl")).to_contain_text("Result[7]")
    expect(page.locator("dl")).to_contain_text("Waited")
    expect(page.get_by_role("button", name="Replay")).to_have_count(0)

    api("DELETE", f"/schedules/{name}")
    api("DELETE", f"/workflows/{name}")
    for kind in ("schedules", "workflows"):
        assert page.goto(f"wheel/{kind}/{name}").status == 200
        expect(page.locator("#deleted")).to_be_visible()


# A preview is what will fire.


@pytest.mark.parametrize(
    ("boxes", "said"),
    [
        ({"kind": "cron", "when": "0 9 * * *", "tz": "UTC+05:30"}, "09:00:00 UTC+05:30"),
        ({"kind": "cron", "when": "0 9 * * *", "tz": "Asia/Almaty"}, "09:00:00 +05"),
        (
            {"kind": "every", "when": "1d", "tz": "Asia/Tokyo", "start_at": "2090-01-01 09:00"},
            "2090-01-02 09:00:00 JST",
        ),
        (
            {"kind": "cron", "when": "0 9 * * sun,mon", "exclude": "weekends", "if_excluded": "previous"},
            "Fri ",
        ),
        ({"kind": "rrule", "when": "FREQ=DAILY", "start": "2090-01-01 09:30"}, "2090-01-02 09:30:00 CET"),
        ({"kind": "every", "when": "1h", "tz": "Asia/Tokyo"}, " JST"),
        ({"kind": "every", "when": "1h", "end_at": "2020-01-01 09:00"}, "It will never fire again."),
    ],
)
def test_a_preview_follows_the_zone_and_the_policy(site, boxes, said):
    assert said in site.visitor.post("/wheel/actions/schedules/preview", json=boxes).json()["markup"]


def test_a_paused_schedule_previews_no_firing_and_a_past_one_off_asks_first(page, api, name):
    api("PUT", f"/schedules/{name}", {**NOTE, "paused": True})
    page.goto(f"wheel/schedules/{name}/edit")
    expect(page.locator("#preview")).to_contain_text("It is paused")
    expect(page.locator("#preview li")).to_have_count(0)
    api("POST", f"/schedules/{name}/resume")
    page.select_option("[name=kind]", "once")
    page.fill("[name=when]", "2020-01-01 09:00")
    press(page, "Save")
    expect(page.locator("dialog")).to_contain_text("it would run at once")
    assert "every" in api("GET", f"/schedules/{name}")["definition"]["schedule"]
    press(page.locator("dialog"), "Save")
    expect(page.locator("#runs tbody tr")).to_have_count(1)


# Whatever is listed can be searched, and acted on as a set.


def test_runs_are_found_from_any_tab_by_part_of_a_key_and_cancelled_as_a_set(page, api, name):
    items = [{"task": "proj.note", "after": "1h", "key": f"order:{name}:{n}"} for n in range(30)]
    api("POST", "/runs/batch", {"items": items})
    page.goto("wheel/runs?state=failed")
    page.get_by_role("searchbox").fill(f" {name.upper()} ")
    page.keyboard.press("Enter")
    expect(page.locator("#runs tbody tr")).to_have_count(25)
    press(page, "Cancel all")
    expect(page.locator("dialog")).to_contain_text("They are: 30 waiting.")
    press(page.locator("dialog"), "Cancel")
    expect(page.locator(".toast")).to_have_text("Cancelled 30 runs.")
    expect(page.locator("#runs .wheel-badge")).to_have_text(["cancelled"] * 25)


def test_schedules_are_searched_paged_both_ways_and_deleted_as_a_set(page, api, name):
    api("PATCH", "/schedules", {"schedules": [{"name": f"{name}-{n:02}", **NOTE} for n in range(52)]})
    page.goto("wheel/schedules")
    page.get_by_role("searchbox").fill(f" {name[2:].upper()} ")
    press(page, "Search")
    for way, first in (("Next", 25), ("Next", 50), ("Previous", 25), ("Previous", 0)):
        press(page, f"{way} page", "link")
        expect(page.locator("#schedules tbody tr").first).to_contain_text(f"{name}-{first:02}")
    agree(page, "Delete all", "Delete")
    expect(page.locator(".toast")).to_have_text("Deleted 52 schedules.")
