"""Holds and groups through the pages and REST, with a real node and worker on two databases."""

from playwright.sync_api import expect

from tests.acceptance.flower.conftest import NOTE, press
from tests.support import wait_for


def test_a_group_is_held_from_a_page_and_released_from_its_banner(page, api, site, name, await_run, tmp_path):
    steps = {
        "first": {"task": "proj.hold", "args": [str(tmp_path / "go")]},
        "second": {"task": "proj.note", "needs": ["first"]},
    }
    api("PUT", f"/workflows/{name}", {"steps": steps, "group": name})
    flow = api("POST", f"/workflows/{name}/start")
    await_run(flow["steps"]["first"]["run_id"], "running")

    page.goto("wheel/holds")
    press(page, "Hold")
    press(dialog := page.locator("dialog"), "Hold")
    expect(dialog).to_contain_text("Name the group.")
    page.fill("dialog [name=name]", name)
    page.fill("dialog [name=note]", "<b>unpaid</b>")
    press(dialog, "Hold")
    expect(page.locator(".wheel-hold")).to_contain_text("<b>unpaid</b>")

    (tmp_path / "go").touch()
    api("POST", "/runs/batch", {"items": [{"task": "proj.note", "group": name}] * 8})
    await_run(api("POST", "/runs", {"task": "proj.note"})["id"], "succeeded")
    wait_for(lambda: sum(run["is_held"] for run in api("GET", "/runs", group=name)["items"]) == 9, 60)
    metrics = site.visitor.get("/metrics").text
    assert 'celery_wheel_holds{kind="group"} 1.0' in metrics
    assert 'celery_wheel_held{kind="runs"} 9.0' in metrics

    page.goto("wheel/schedules")
    press(page.locator(".wheel-hold"), "Release")
    press(dialog, "Release")
    expect(page.locator(".wheel-hold")).to_have_count(0)
    wait_for(lambda: api("GET", "/runs/count", group=name) == {"counts": {"succeeded": 10}}, 60)


def test_deleting_a_group_stops_its_running_task(api, site, name, await_run, tmp_path):
    def is_executing():
        """None if the worker does not answer in time."""
        done = site.project.run("inspect", "active", "--timeout=2", check=False)
        return None if done.returncode else run["task_id"] in done.stdout

    run = api("POST", "/runs", {"task": "proj.hold", "args": [str(tmp_path / "never")], "group": name})
    await_run(run["id"], "running")
    wait_for(is_executing)
    hold = api("POST", "/holds", {"group": name, "until": "1h"})
    api("PUT", f"/schedules/{name}", NOTE | {"group": name})
    api("POST", "/runs/batch", {"items": [{"task": "proj.note", "group": name}] * 8})
    assert api("POST", "/runs/cancel-all", {"group": name}) == {"cancelled": 8}

    assert api("DELETE", f"/groups/{name}") == {"schedules": 1, "workflows": 0, "runs": 9, "workflow_runs": 0}
    assert api("GET", f"/groups/{name}")["runs"] == {}
    wait_for(lambda: is_executing() is False)
    assert api("GET", "/holds") == {"items": [hold]}
    assert api("POST", "/holds/release", {"group": name}) == {"released": [hold]}
