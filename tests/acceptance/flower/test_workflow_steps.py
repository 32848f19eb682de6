"""Steps that wait, map, nest and clean up, through REST and in a browser."""

from playwright.sync_api import expect


def put_review(api, name):
    api("PUT", f"/workflows/{name}-inner", {"steps": {"note": "proj.note"}})
    steps = {
        "approval": {"wait_for": "approved", "at_most": "3d"},
        "each": {"task": "proj.note", "map": "approval", "args": [7]},
        "inner": {"workflow": f"{name}-inner", "needs": "each"},
        "undo": {"task": "proj.note", "needs": "inner", "when": "failed"},
    }
    api("PUT", f"/workflows/{name}", {"steps": steps})


def test_a_run_is_found_signalled_and_cancelled_through_rest(api, name, await_run):
    put_review(api, name)
    api("GET", f"/workflows/{name}/find", key="a", status=404)
    id, other = (api("POST", f"/workflows/{name}/start", {"key": key})["id"] for key in "ab")
    assert api("GET", f"/workflows/{name}/find", key="a")["id"] == id
    api("POST", f"/workflow-runs/{id}/signal", {"event": "other"}, status=400)
    assert api("POST", f"/workflow-runs/{id}/signal", {"event": "approved", "data": [1, 2]}) == {
        "signalled": True
    }
    assert await_run(id, "succeeded", "/workflow-runs")["steps"]["each"]["shards"] == 2
    assert api("GET", f"/workflow-runs/{id}/steps/inner/result") == {"result": {"note": []}}
    assert api("POST", f"/workflows/{name}/cancel", {"key": "b"})["state"] == "cancelled"
    api("POST", f"/workflow-runs/{other}/signal", {"event": "approved"}, status=409)


def test_a_button_signals_a_run_and_a_link_leads_to_its_inner_run(page, api, name):
    put_review(api, name)
    page.goto(f"wheel/workflows/{name}")
    expect(page.locator(".wheel-graph")).to_contain_text("waits for approved")
    expect(page.locator(".wheel-graph path[stroke-dasharray]")).to_have_count(1)
    id = api("POST", f"/workflows/{name}/start")["id"]
    page.goto(f"wheel/workflow-runs/{id}")
    boxes = page.locator(".wheel-graph text + text")
    expect(boxes).to_have_text(["waiting for approved", "pending", "pending", "pending"])
    page.get_by_role("button", name="Signal approved").click()
    page.fill("[name=data]", "[1, 2, 3]")
    page.locator("dialog").get_by_role("button", name="Signal").click()
    expect(boxes).to_have_text(["succeeded", "succeeded, 3/3", "succeeded", "skipped"])
    for step, shown in (("approval", "[1, 2, 3]"), ("each", "Elements"), ("undo", "failed")):
        page.goto(f"wheel/workflow-runs/{id}/steps/{step}")
        expect(page.locator("dl")).to_contain_text(shown)
    page.goto(f"wheel/workflow-runs/{id}/steps/inner")
    page.get_by_role("link", name=f"A run of {name}-inner").click()
    expect(page.locator("dl")).to_contain_text(id)
