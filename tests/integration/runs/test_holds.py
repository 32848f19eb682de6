"""Holds, mostly on a timeline. Those on a prepared burst and on a node's own loop are with the bursts."""

import random
import threading
from collections import Counter
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from celery import Celery, chord
from celery.beat import BeatLazyFunc

from celery_wheel import ConflictError, InvalidError, Wheel, every, once
from celery_wheel.cluster.sql import partitions
from celery_wheel.holds import sql
from celery_wheel.holds.checking import HoldReader
from celery_wheel.holds.rules import StoredHold
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.sql import rows
from celery_wheel.testing import Timeline
from celery_wheel.workflows.sql import lifecycle
from celery_wheel.workflows.sql.advancing import Outbox

START = datetime(2031, 1, 10, 12, tzinfo=timezone.utc)
MINUTE = timedelta(minutes=1)
QUEUES = {"mail": "outbox", "sync": "crm", "plain": "celery"}
STEPS = {
    "first": {"task": "echo"},
    "second": {"task": "echo", "needs": ["first"], "options": {"queue": "slow"}},
}


@pytest.fixture
def shop():
    app = Celery("shop", set_as_current=False)
    app.conf.update(result_expires=None, task_routes={"sync": {"queue": "crm"}, "mail": {"queue": "outbox"}})
    failed = set()

    def work(label=None, group=None, fails_once=False):
        if fails_once and label not in failed:
            failed.add(label)
            raise ValueError(label)

    app.task(name="mail", shared=False)(work)
    app.task(name="sync", shared=False)(work)
    app.task(name="plain", shared=False)(work)
    return Wheel(app)


@pytest.fixture
def timeline(shop, closing):
    return closing(Timeline(shop.app, START))


def labels(sent):
    return sorted(one.kwargs["label"] for one in sent)


@pytest.mark.parametrize("seed", range(4))
def test_nothing_held_is_sent_and_all_is_sent_as_soon_as_nothing_holds_it(shop, timeline, seed):
    chance = random.Random(seed)
    # Each hold as [kind, name, from, until], and each piece of work with when it is first due.
    holds, due = [], {}
    shop.workflows.put("flow", {"a": {"task": "mail"}, "b": {"task": "sync", "needs": ["a"], "wait": "2m"}})

    def free_from(at, task, group):
        covers = {("everything", True), ("group", group), ("task", task), ("queue", QUEUES[task])}
        while ends := [end for *on, start, end in holds if tuple(on) in covers and start <= at < end]:
            at = max(ends)
        return at

    def add_work(label):
        task, group = chance.choice(list(QUEUES)), chance.choice(["a", "b", None])
        kwargs, at = {"label": label, "group": group}, timeline.now + chance.randrange(1, 9) * MINUTE
        kind = chance.choice(["delay", "retried", "one-off", "repeating", "workflow"])
        if kind in ("delay", "retried"):
            signature = shop.app.signature(task, kwargs=kwargs | {"fails_once": kind == "retried"})
            shop.delay(signature, at=at, group=group, retries=1, backoff="3m")
        elif kind == "one-off":
            shop.schedules.put(label, task, once(at), kwargs=kwargs, group=group)
        elif kind == "repeating":
            keywords = {"start_at": at, "missed": "all", "max_runs": 3}
            shop.schedules.put(label, task, every("4m"), kwargs=kwargs, group=group, **keywords)
        else:
            shop.schedules.put(label, workflow="flow", schedule=once(at), kwargs=kwargs, group=group)
        due[label] = kind, task, group, at

    def expected(kind, task, group, at):
        if kind == "workflow":
            first = free_from(at, "mail", group)
            return [first, free_from(first + 2 * MINUTE, "sync", group)]
        if kind == "repeating":
            return [free_from(at + 4 * number * MINUTE, task, group) for number in range(3)]
        first = free_from(at, task, group)
        return [first, free_from(first + 3 * MINUTE, task, group)] if kind == "retried" else [first]

    targets = [("everything", True), ("group", "a"), ("group", "b"), ("task", "mail")]
    targets += [("queue", queue) for queue in QUEUES.values()]
    never = START + timedelta(hours=3)
    for turn in range(40):
        add_work(f"work {turn}")
        kind, name = chance.choice(targets)
        if chance.random() < 0.35:
            until = chance.choice([None, timeline.now + chance.randrange(1, 12) * MINUTE])
            shop.hold(**{kind: name}, until=until, note=str(turn))
            # What was due at this very instant has been sent.
            holds.append([kind, name, timeline.now + timedelta(seconds=1), until or never])
        else:
            its = [hold for hold in holds if hold[:2] == [kind, name] and hold[3] > timeline.now]
            assert len(shop.release(**{kind: name})) == len(its)
            for hold in its:
                hold[3] = timeline.now
        timeline.advance(chance.randrange(1, 4) * MINUTE, run=True)
    timeline.advance_to(never, run=True)
    for hold in shop.holds():
        shop.release(hold.id)
    timeline.advance("1h", run=True)

    found = Counter((one.kwargs["label"], one.at) for one in timeline.sent)
    assert found == Counter((label, at) for label, work in due.items() for at in expected(*work))
    assert any(expected(*work)[0] > work[-1] for work in due.values())
    assert set(shop.runs.count()) == {"succeeded"}


def test_after_a_hold_schedules_follow_their_policy_and_keep_their_pause(shop, timeline):
    for label, keywords in {
        "once": {},
        "all": {"missed": "all"},
        "late": {"deadline": "1m"},
        "paused": {},
    }.items():
        shop.schedules.put(label, "plain", every("10m"), kwargs={"label": label}, group="g", **keywords)
    shop.hold(group="g", until="35m")
    assert timeline.advance("15m") == []
    shop.schedules.pause("paused", "mine")
    shop.schedules.update("once", kwargs={"label": "edited"})
    run = shop.schedules.trigger("all")
    assert timeline.advance("19m") == []
    assert (shop.runs.get(run.id).is_held, shop.runs.get(run.id).send_at) == (True, None)

    assert labels(timeline.advance("1m")) == ["all"] * 4 + ["edited"]
    assert (shop.holds(), shop.schedules.get("paused").note) == ([], "mine")
    assert labels(timeline.advance("5m")) == ["all", "edited", "late"]


def test_holds_on_one_thing_stack_and_a_repeat_adds_none(shop, timeline):
    shop.delay(shop.app.signature("plain", kwargs={"label": "x"}))
    first, second = (
        shop.hold(task="plain", note="vendor"),
        shop.hold(task=shop.app.tasks["plain"], until="1m"),
    )
    assert shop.hold(task="plain", note="vendor") == first
    assert shop.holds() == [first, second]
    assert shop.release(everything=True) == []
    assert timeline.advance("2m") == []
    assert shop.release(first.id) == [first]
    assert labels(timeline.advance()) == ["x"]


@pytest.mark.parametrize("target", [{"task": "sync"}, {"queue": "crm"}, {"queue": "outbox"}])
def test_a_canvas_waits_while_any_of_its_members_is_held(shop, timeline, target):
    plain, sync, mail = (shop.app.tasks[name].si(label=name) for name in ("plain", "sync", "mail"))
    shop.hold(**target)
    held = [shop.delay(plain | sync | mail), shop.delay(chord([plain, sync], mail))]
    shop.delay(plain | plain.clone())
    assert labels(timeline.advance("1m")) == ["plain"]
    assert all(shop.runs.get(run.id).is_held for run in held)


def test_an_entry_whose_arguments_only_the_code_has_is_held_by_its_queue(shop, closing):
    entry = {"task": "plain", "schedule": 60, "kwargs": {"label": BeatLazyFunc(str, "lazy")}}
    shop.app.conf.beat_schedule = {"lazy": entry | {"options": {"queue": "own"}}}
    timeline = closing(Timeline(shop.app, START))
    shop.hold(queue="own", until="90s")
    assert [one.at - START for one in timeline.advance("100s")] == [timedelta(seconds=90)]


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({}, "exactly one"),
        ({"group": "a", "everything": True}, "exactly one"),
        ({"everything": "no"}, "True or False"),
        ({"task": "crm.*"}, "takes no pattern"),
        ({"queue": " "}, "queue must be text"),
        ({"group": "a", "until": "soon"}, "until is 'soon'"),
        ({"group": "a", "until": START}, "has passed"),
        ({"group": "a", "until": "2040-01-01T00:00"}, "no time zone"),
        ({"group": "a", "note": None}, "note must be text"),
    ],
)
def test_a_bad_hold_is_refused(shop, timeline, keywords, said):
    with pytest.raises(InvalidError, match=said):
        shop.hold(**keywords)
    assert shop.holds() == []


def test_the_number_of_holds_is_limited(local):
    def fill(connection, database):
        for id in range(1000):
            sql.add(connection, database, StoredHold(id, "group", str(id), "", None))

    local.in_store(fill)
    with pytest.raises(ConflictError, match="1,000 holds"):
        local.hold(everything=True)
    with pytest.raises(InvalidError, match="write group='tenant:7'"):
        local.release("tenant:7")


def test_a_worker_sends_only_the_next_steps_that_are_not_held_and_asks_nothing_without_a_hold(wheel):
    reader, statements = HoldReader(wheel.app, wheel.database), []
    wheel.workflows.put("flow", STEPS)
    sa.event.listen(
        wheel.database.engine, "before_cursor_execute", lambda *given: statements.append(given[2])
    )

    def next_step_of(group):
        first = wheel.runs.get(wheel.workflows.start("flow", group=group).steps["first"].run_id)
        assert wheel.claim(first)
        outbox, now_us = Outbox(bool, is_held=reader.is_held), wheel.database.now_us()
        statements.clear()
        wheel.in_store(lifecycle.end, [Ending(first.id, "succeeded", now_us, None, 0, "w")], now_us, outbox)
        return [run.state for run in outbox.runs]

    assert next_step_of("a") == ["sending"]
    assert not any("celery_wheel_holds" in statement for statement in statements)
    wheel.hold(group="a")
    wheel.hold(queue="celery")
    assert (next_step_of("a"), next_step_of("b")) == ([], ["sending"])
    wheel.hold(queue="slow")
    assert next_step_of("b") == []


@pytest.mark.parametrize("sender", ["node", "worker"])
def test_a_hold_returns_only_when_the_commits_under_way_have_ended(wheel, sender):
    wheel.workflows.put("flow", STEPS)
    step = wheel.runs.get(wheel.workflows.start("flow").steps["first"].run_id)
    assert wheel.claim(step)
    holding = threading.Thread(target=lambda: wheel.hold(everything=True))

    def commit(connection, database):
        if sender == "node":
            assert partitions.fence(connection, database, {7: 0}).holds_version is None
        else:
            rows.read(connection, database, [step.id], lock=True)
        holding.start()
        holding.join(0.3)
        assert holding.is_alive()

    wheel.in_store(commit)
    holding.join()
    assert wheel.in_store(partitions.fence, {7: 0}).holds_version is not None
