"""Waits, maps, handlers and workflows as steps, run whole on a timeline."""

import sqlite3
from contextlib import closing as closed
from contextlib import nullcontext
from datetime import datetime, timezone
from pathlib import Path

import pytest
from celery import Celery

from celery_wheel import ConflictError, InvalidError, NotFoundError, SkipRest, Wheel, current_run, signals
from celery_wheel.testing import Timeline
from celery_wheel.workflows.sql import workflow_runs


class Shop:
    """Its tasks note each start. One fails for as long as `broken` holds its step's name, or its item."""

    def __init__(self, closing, at="2031-01-10 12:00", **settings):
        self.started, self.broken, self.got = [], set(), {}
        app = Celery("shop", set_as_current=False)
        app.conf.update(result_expires=None, **settings)

        def begin(name=None):
            self.started.append(name := name or current_run().step)
            if name in self.broken:
                raise ValueError(f"{name} is broken")

        @app.task(name="work", shared=False)
        def work(results, value=None):
            self.got[current_run().step] = results
            begin()
            return value

        @app.task(name="shout", shared=False)
        def shout(item, end=""):
            begin(item)
            return f"{item}".upper() + end

        @app.task(name="tidy", shared=False)
        def tidy(failures, results):
            assert (current_run().failures, current_run().results) == (failures, results)
            self.got[current_run().step] = failures, results
            begin()

        @app.task(name="stop", shared=False)
        def stop():
            return SkipRest("converted")

        self.wheel = Wheel(app)
        self.timeline = closing(Timeline(app, at))
        self.flows = self.wheel.workflows

    def start(self, steps, after="1m", **kwargs):
        self.flows.put("flow", steps)
        self.id = self.flows.start("flow", kwargs).id
        return self.advance(after)

    def advance(self, by="1m"):
        self.timeline.advance(by, run=True)
        return self.states()

    def states(self, id=None):
        run = self.flows.get_run(id or self.id)
        return " ".join([f"{run.state}:", *(step.state for step in run.steps.values())])

    @property
    def run(self):
        return self.flows.get_run(self.id)


@pytest.fixture
def shop(closing):
    return Shop(closing)


def work(*needs, value=None, **keywords):
    return {"task": "work", "needs": needs, "kwargs": {"value": value}, **keywords}


APPROVAL = {
    "draft": work(),
    "approval": {"wait_for": "approved", "at_most": "3d", "needs": ["draft"]},
    "publish": work("approval"),
}


def test_a_step_waits_for_its_signal_whose_data_is_its_result(shop):
    assert shop.start(APPROVAL, after="2d") == "running: succeeded waiting pending"
    assert shop.run.waits_for == ["approved"]
    with pytest.raises(InvalidError, match=r"waits for 'aproved'\. Did you mean 'approved'"):
        shop.flows.signal(shop.id, "aproved")
    with pytest.raises(InvalidError, match="data cannot be stored"):
        shop.flows.signal(shop.id, "approved", object())
    data = {"at": datetime(2031, 1, 1, tzinfo=timezone.utc), **SkipRest()}
    assert shop.flows.signal(shop.id, "approved", data) is True
    assert shop.flows.signal(shop.id, "approved", "again") is False
    assert shop.advance("5d") == "succeeded: succeeded succeeded succeeded"
    assert shop.got["publish"] == {"approval": data}
    with pytest.raises(ConflictError, match="has ended as succeeded"):
        shop.flows.signal(shop.id, "approved")
    with pytest.raises(NotFoundError):
        shop.flows.signal(shop.run.steps["draft"].run_id, "approved")


def test_an_early_signal_is_kept_for_every_step_that_waits_for_it_and_has_no_say_in_what_runs(shop):
    steps = APPROVAL | {"draft": work(wait="1h"), "again": {"wait_for": "approved", "needs": "publish"}}
    assert shop.start(steps) == "running: waiting pending pending pending"
    assert [shop.flows.signal(shop.id, "approved", data) for data in (SkipRest(), 2)] == [True, False]
    assert shop.advance("1h") == "succeeded: succeeded succeeded succeeded succeeded"
    assert shop.flows.result(shop.id, "again") == SkipRest()


def test_a_wait_fails_after_at_most_and_a_resume_waits_as_long_again(shop, request):
    failed = []
    signals.run_failed.connect(receiver := lambda run, **_: failed.append(run.step))
    request.addfinalizer(lambda: signals.run_failed.disconnect(receiver))
    steps = APPROVAL | {"tidy": {"task": "tidy", "needs": "publish", "when": "failed", "wait": "1h"}}
    assert shop.start(steps, after=3 * 86400 - 1) == "running: succeeded waiting pending pending"
    assert shop.advance("2s") == "running: succeeded failed skipped waiting"
    with pytest.raises(ConflictError, match="no longer waits for 'approved'"):
        shop.flows.signal(shop.id, "approved")
    with pytest.raises(ConflictError, match=r"'tidy' of workflow run .* is still cleaning up"):
        shop.flows.resume(shop.id)
    assert shop.advance("1h") == "failed: succeeded failed skipped succeeded"
    assert shop.run.error == "Step 'approval' failed: No signal 'approved' came within its at_most."
    assert failed == ["approval"]
    shop.flows.resume(shop.id)
    assert shop.advance("71h") == "running: succeeded waiting pending succeeded"
    shop.flows.signal(shop.id, "approved")
    assert shop.advance() == "succeeded: succeeded succeeded succeeded succeeded"
    assert shop.started == ["draft", "tidy", "publish"]


def test_each_element_is_retried_by_itself_and_the_results_keep_their_order(shop):
    steps = {
        "find": work(value=["a", "b", "c"]),
        "loud": {"task": "shout", "map": "find", "retries": 1, "backoff": "1s"},
        "louder": {"task": "shout", "map": "loud"},
        "join": work("loud", "louder"),
    }
    shop.broken = {"b"}
    assert shop.start(steps, end="!", item="of the input") == "failed: succeeded failed skipped skipped"
    loud = shop.run.steps["loud"]
    assert (loud.shards, loud.succeeded, loud.failed) == (3, 2, 1)
    shop.broken = set()
    shop.flows.resume(shop.id)
    assert shop.advance().startswith("succeeded")
    assert shop.got["join"] == {"loud": ["A!", "B!", "C!"], "louder": ["A!!", "B!!", "C!!"]}
    assert [run.attempt for run in shop.flows.step_runs(shop.id, "loud")] == [0, 2, 0]
    assert shop.flows.result(shop.id, "loud") == ["A!", "B!", "C!"]


def test_an_empty_list_succeeds_and_anything_but_a_list_fails_the_mapped_step(shop):
    rest = {"loud": {"task": "shout", "map": "find"}, "join": work("loud")}
    assert shop.start({"find": work(value=[])} | rest) == "succeeded: succeeded succeeded succeeded"
    assert (shop.got["join"], shop.flows.result(shop.id, "loud")) == ({"loud": []}, [])
    assert shop.flows.step_runs(shop.id, "loud") == []
    assert shop.start({"find": work(value="abc")} | rest) == "failed: succeeded failed skipped"
    assert shop.flows.resume(shop.id).error == (
        "Step 'loud' failed: It maps the result of 'find', which must be a list, not str."
    )


HANDLED = {
    "first": work(value=1, retries=2, backoff="1s"),
    "second": work("first", value=2),
    "undo": {"task": "tidy", "needs": ["second"], "when": "failed"},
    "tidy": {"task": "tidy", "needs": ["first", "second"], "when": "always"},
}


def test_handlers_run_once_after_the_last_retry_and_the_run_still_fails(shop):
    assert shop.start(HANDLED) == "succeeded: succeeded succeeded skipped succeeded"
    assert shop.got["tidy"] == ({}, {"first": 1, "second": 2})
    shop.broken, shop.started = {"first"}, []
    assert shop.start(HANDLED) == "failed: failed skipped succeeded succeeded"
    assert sorted(shop.started) == ["first", "first", "first", "tidy", "undo"]
    assert shop.got["undo"] == ({"first": "ValueError: first is broken"}, {"second": None})
    assert shop.run.error == "Step 'first' failed: ValueError: first is broken"


def test_a_handler_that_failed_waits_for_how_its_needs_end_after_a_resume(shop):
    shop.broken = {"second", "undo", "tidy"}
    assert shop.start(HANDLED) == "failed: succeeded failed failed failed"
    shop.broken, shop.started = set(), []
    assert shop.wheel.runs.replay_all() == 1
    assert shop.advance() == "succeeded: succeeded succeeded skipped succeeded"
    assert shop.wheel.runs.replay_all() == 0
    with pytest.raises(ConflictError, match="nothing to resume"):
        shop.flows.resume(shop.id)
    assert (shop.started, shop.got["tidy"]) == (["second", "tidy"], ({}, {"first": 1, "second": 2}))


def test_a_cancel_by_key_runs_only_what_always_runs_and_after_the_task_has_had_time_to_stop(shop):
    shop.timeline.takes("work", "70s")
    shop.flows.put("flow", HANDLED)
    assert shop.flows.find("flow", "order 7") is None
    with pytest.raises(NotFoundError, match="has the key 'order 7'"):
        shop.flows.cancel("flow", key="order 7")
    first, second = (shop.flows.start("flow", key="order 7") for _ in range(2))
    assert (first.began, second.began, shop.flows.find("flow", "order 7")) == (True, False, first)
    shop.id = first.id
    shop.advance()
    for _ in range(2):
        assert not shop.flows.cancel("flow", key="order 7").is_finished
    assert shop.advance("5s") == "cancelled: cancelled skipped skipped waiting"
    assert shop.advance() == "cancelled: cancelled skipped skipped succeeded"
    assert (shop.run.is_finished, shop.started) == (True, ["first", "tidy"])
    assert shop.got["tidy"][0] == {"first": "Its workflow run was cancelled."}


def test_a_step_can_skip_what_follows_it(shop):
    steps = HANDLED | {"first": "stop", "aside": work()}
    assert shop.start(steps) == "succeeded: succeeded skipped skipped succeeded succeeded"
    assert sorted(shop.started) == ["aside", "tidy"]


def test_a_step_can_be_a_workflow_also_for_each_element(shop):
    shop.flows.put("inner", {"loud": "shout", "tidy": {"task": "tidy", "needs": "loud", "when": "always"}})
    shop.flows.put("middle", {"each": {"workflow": "inner", "map": "find"}, "find": work(value=["a", "b"])})
    steps = {"end": work(value="?"), "all": {"workflow": "middle", "needs": "end"}, "join": work("all")}
    assert shop.start(steps) == "succeeded: succeeded succeeded succeeded"
    assert (
        shop.got["join"]["all"]
        == shop.flows.result(shop.id, "all")
        == {"each": [{"loud": "A?"}, {"loud": "B?"}]}
    )
    assert shop.flows.get_run(shop.run.steps["all"].run_id).parent == shop.id

    shop.flows.put("flow", {"one": {"workflow": "inner"}})
    with pytest.raises(InvalidError, match=r"'flow': step 'one': Workflow 'inner': step 'loud': .*'item'"):
        shop.flows.start("flow")

    (database,) = shop.wheel.context.store.databases
    left = []
    for _ in range(3):
        database.transact(lambda c: workflow_runs.prune(c, database, ["succeeded"], 2**62))
        left.append(sorted(run.workflow for run in shop.flows.list_runs()))
    assert (left, shop.wheel.runs.list()) == ([["inner", "inner", "middle"], ["inner", "inner"], []], [])


def test_cancel_and_resume_pass_down_and_the_inner_workflow_cleans_up_first(shop):
    inner_tidy = {"task": "tidy", "needs": "publish", "when": "always", "wait": "10s"}
    shop.flows.put("inner", APPROVAL | {"inner tidy": inner_tidy})
    steps = {"inner": {"workflow": "inner"}, "tidy": {"task": "tidy", "needs": "inner", "when": "always"}}
    assert shop.start(steps) == "running: running pending"
    inner = shop.run.steps["inner"].run_id
    with pytest.raises(InvalidError, match="give that step's run_id"):
        shop.flows.signal(shop.id, "approved")
    shop.flows.cancel(shop.id)
    assert shop.states(inner) == "cancelled: succeeded cancelled skipped waiting"
    assert shop.advance() == "cancelled: cancelled succeeded"
    shop.flows.resume(shop.id)
    assert shop.advance() == "running: running succeeded"
    shop.flows.signal(inner, "approved")
    assert shop.advance() == "succeeded: succeeded succeeded"
    assert shop.started == ["draft", "inner tidy", "tidy", "publish"]


@pytest.mark.parametrize("by", ["retries", "outer", "inner"])
def test_an_inner_failure_fails_the_step_and_either_run_can_be_resumed(shop, by):
    shop.flows.put("inner", {"a": work(), "b": work("a")})
    shop.flows.put("flow", {"inner": {"workflow": "inner", "retries": int(by == "retries"), "backoff": "5m"}})
    shop.wheel.schedules.put("nightly", workflow="flow", schedule="1d", overlap="skip")
    shop.id, shop.broken = shop.wheel.schedules.trigger("nightly").id, {"b"}
    shop.advance()
    shop.broken = set()
    if by != "retries":
        assert shop.run.error == "Step 'inner' failed: Step 'b' failed: ValueError: b is broken"
        shop.flows.resume(shop.id if by == "outer" else shop.run.steps["inner"].run_id)
    assert (shop.run.state, shop.wheel.runs.get(shop.id).state) == ("running", "running")
    assert shop.advance("10m") == "succeeded: succeeded"
    assert (shop.started, shop.wheel.runs.get(shop.id).state) == (["a", "b", "b"], "succeeded")


def test_a_workflow_that_is_gone_when_its_step_begins_fails_that_step(shop):
    shop.flows.put("inner", {"a": work()})
    shop.start({"inner": {"workflow": "inner", "wait": "1h"}})
    with pytest.raises(ConflictError, match="'inner' is a step of the workflow 'flow'"):
        shop.flows.delete("inner")
    shop.flows.delete("flow")
    shop.flows.delete("inner")
    shop.advance("1h")
    assert shop.run.error == "Step 'inner' failed: There is no workflow 'inner'."


@pytest.mark.parametrize(
    ("keywords", "reason", "field"),
    [
        ({"task": "work", "when": "failed"}, "it has none", "when"),
        (work("a", when="never"), "must be 'succeeded', 'failed' or 'always'", "when"),
        (work(map="b"), "maps 'b', and there is no such step", "map"),
        (work(map="x"), "form a cycle", "needs"),
        (work(map=["a"]), "must be the name of the step", "map"),
        (work(map="a", shards=2), "shards does not go with map", "shards"),
        ({"task": "shout", "map": "a", "kwargs": {"item": 1}}, "kwargs cannot have item", "kwargs"),
        (work(at_most="1h"), "at_most does not go with task", "at_most"),
        (work(wait_for="go"), "wait_for does not go with task", "wait_for"),
        ({"wait_for": "go", "retries": 1}, "retries does not go with wait_for", "retries"),
        ({"wait_for": "go", "at_most": 0}, "longer than 0", "at_most"),
        ({"wait_for": " "}, "not blank", "wait_for"),
        ({"workflow": "outer", "timeout": 1}, "timeout does not go with workflow", "timeout"),
        ({"workflow": "outter"}, "no workflow 'outter'. Did you mean 'outer'", "workflow"),
        ({"workflow": "flow"}, "contains itself: 'flow' runs 'flow'", "workflow"),
        ({"workflow": "outer"}, "contains itself: 'flow' runs 'outer' runs 'flow'", "workflow"),
    ],
)
def test_a_bad_step_is_refused_when_it_is_defined(shop, keywords, reason, field):
    shop.flows.put("flow", {"a": "work"})
    shop.flows.put("outer", {"a": {"workflow": "flow"}})
    with pytest.raises(InvalidError, match=reason) as refusal:
        shop.flows.put("flow", {"a": "work", "x": keywords})
    assert (refusal.value.field, shop.flows.get("flow").version) == (f"steps.x.{field}", 1)


def test_five_levels_run_and_a_sixth_is_refused_wherever_it_is_added(shop):
    shop.flows.put("0", {"a": work(value=7)})
    for level in range(1, 4):
        shop.flows.put(str(level), {"a": {"workflow": str(level - 1)}})
    assert shop.start({"a": {"workflow": "3"}}) == "succeeded: succeeded"
    assert shop.flows.result(shop.id, "a") == {"a": {"a": {"a": {"a": 7}}}}
    shop.flows.put("leaf", {"a": work()})
    for name, child in (("top", "flow"), ("0", "leaf")):
        with pytest.raises(InvalidError, match="more than 5 levels"):
            shop.flows.put(name, {"a": {"workflow": child}})


def test_workflows_in_code_can_nest_and_one_that_contains_itself_is_refused(shop):
    shop.wheel.workflow("outer", {"a": {"workflow": "inner"}})
    shop.wheel.workflow("inner", {"a": work(value=7)})
    shop.id = shop.flows.start("outer").id
    assert shop.advance() == "succeeded: succeeded"
    shop.wheel.workflow("egg", {"a": {"workflow": "hen"}})
    shop.wheel.workflow("hen", {"a": {"workflow": "egg"}})
    with pytest.raises(InvalidError, match="contains itself: 'hen' runs 'egg' runs 'hen'"):
        shop.flows.start("egg")


def test_inner_runs_elements_and_signals_are_in_the_group_and_are_erased_with_it(shop):
    tidy = {"task": "tidy", "needs": "each", "when": "always"}
    each = {"task": "shout", "map": "approval", "wait": "1h"}
    shop.flows.put("inner", {"approval": {"wait_for": "approved"}, "each": each, "tidy": tidy})
    shop.flows.put("flow", {"inner": {"workflow": "inner"}})
    shop.id = shop.flows.start("flow", group="tenant:7").id
    shop.advance()
    shop.flows.signal(shop.run.steps["inner"].run_id, "approved", ["a", "b"])
    assert [run.group for run in (*shop.flows.list_runs(), *shop.wheel.runs.list())] == ["tenant:7"] * 7
    shop.wheel.groups.delete("tenant:7")
    shop.timeline.advance("2h", run=True)
    assert (shop.flows.list_runs(), shop.wheel.runs.list(), shop.started) == ([], [], [])


def test_a_definition_reads_back_as_put_takes_it(shop):
    shop.flows.put("inner", {"a": "work"})
    steps = APPROVAL | {"each": {"workflow": "inner", "map": "draft", "needs": "publish", "when": "always"}}
    stored = shop.flows.put("flow", steps)
    assert stored.steps["approval"] == {"wait_for": "approved", "needs": ["draft"], "at_most": 259200}
    assert shop.flows.put("flow", stored.steps) == stored


@pytest.mark.parametrize("end", ["succeeded", "failed", "cancelled"])
def test_a_run_that_the_first_release_left_unfinished_ends_as_it_would_have(
    closing, tmp_path, monkeypatch, end
):
    with closed(sqlite3.connect(tmp_path / "wheel.sqlite3")) as file:
        file.executescript((Path(__file__).parents[1] / "versions/0001.sql").read_text(encoding="utf-8"))
        file.executescript(
            "DELETE FROM celery_wheel_schedules; DELETE FROM celery_wheel_runs WHERE step IS NULL"
        )
    monkeypatch.setattr("celery_wheel.testing.timeline.TemporaryDirectory", lambda **_: nullcontext(tmp_path))
    shop = Shop(closing, "2030-01-01 13:30")
    shop.id, shop.broken = shop.flows.find("flow", "open").id, {"then"} if end == "failed" else set()
    if end == "cancelled":
        assert shop.flows.cancel(shop.id).is_finished
    assert shop.advance() == f"{end}: succeeded {end}"
    shop.broken = set()
    if end != "succeeded":
        shop.flows.resume(shop.id)
    assert (shop.advance(), shop.got) == ("succeeded: succeeded succeeded", {"then": {"first": 42}})


def test_each_element_is_limited_like_any_task(closing, sqlite_url):
    shop = Shop(closing, wheel_url=sqlite_url, wheel_limits={"one": {"tasks": ["shout"], "concurrency": 1}})
    shop.timeline.takes("shout", "1m")
    shop.start({"approval": {"wait_for": "approved"}, "each": {"task": "shout", "map": "approval"}})
    shop.flows.signal(shop.id, "approved", ["a", "b", "c"])
    shop.advance("150s")
    assert len(shop.started) == 2
    assert shop.advance("2m") == "succeeded: succeeded succeeded"
