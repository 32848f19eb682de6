"""Limits as a user meets them, with a real worker's claims in virtual time."""

import os
from itertools import pairwise

import pytest
from celery import Celery, chain, group
from celery.exceptions import Reject

from celery_wheel import ConfigError, Wheel, every
from celery_wheel.testing import Timeline

EACH = {"tasks": "crm.*", "concurrency": 1, "per": "customer"}


class Shop:
    """An app whose tasks note when they end, in seconds from the timeline's start."""

    def __init__(self, closing, protocol=2, **limits):
        self.app = app = Celery("shop", set_as_current=False)
        app.conf.update(
            wheel_url="sqlite://", wheel_limits=limits, result_expires=None, task_protocol=protocol
        )
        self.wheel, self.ended = Wheel(app), []

        def note(label):
            self.ended.append((label, round((self.timeline.now - self.began).total_seconds(), 3)))
            return label

        @app.task(name="crm.sync", shared=False)
        def sync(label=None, customer=0, tenant=0):
            return note(label)

        @app.task(name="crm.loose", shared=False)
        def loose(label, **more):
            note(label)

        @app.task(name="crm.retry", bind=True, shared=False)
        def retry(task, label, customer=0, tenant=0, countdown=0):
            note(f"{label}{task.request.retries}")
            if not task.request.retries:
                raise task.retry(countdown=countdown)

        @app.task(name="crm.requeue", bind=True, acks_late=True, shared=False)
        def requeue(task, label, customer=0, tenant=0):
            if [one for one, _ in self.ended].count(note(label)) == 0:
                raise Reject(requeue=True)

        self.free = app.task(name="free", shared=False)(note)
        self.sync, self.loose, self.retry, self.requeue = sync, loose, retry, requeue
        self.timeline = closing(Timeline(app, "2031-01-10 12:00"))
        self.began = self.timeline.now

    def run(self, duration="1h"):
        self.timeline.advance(duration, run=True)
        return self.ended

    def labels(self, duration="1h"):
        return [label for label, _ in self.run(duration)]

    def send(self, label, *args, task=None, **options):
        """Send a task a millisecond after the last, as real time would."""
        self.timeline.advance("1ms", run=True)
        return (task or self.sync).apply_async((label, *args), **options)


@pytest.mark.parametrize("protocol", [1, 2])
def test_each_key_runs_one_at_a_time_in_order_beside_the_others(closing, protocol):
    shop = Shop(closing, protocol, each=EACH)
    shop.timeline.takes(shop.sync, "1m")
    results = [shop.send(f"{customer}{number}", customer) for number in range(3) for customer in "ab"]
    shop.free.delay("free")
    ended = [(label, round(at_s / 60)) for label, at_s in shop.run()]
    assert ended == [("free", 0), ("a0", 1), ("b0", 1), ("a1", 2), ("b1", 2), ("a2", 3), ("b2", 3)]
    assert {shop.wheel.runs.get(result.id).state for result in results} == {"succeeded"}
    (use,) = shop.wheel.limits.list()
    assert (use.keys, use.running, use.waiting) == (0, 0, 0)


def test_a_rate_spaces_starts_and_saves_up_nothing(closing):
    shop = Shop(closing, vendor={"tasks": "crm.sync", "rate": "6/m"})
    shop.sync.delay("first")
    shop.run("1d")
    for number in range(14):
        shop.send(number)
    times_s = [at_s for _, at_s in shop.run()[1:]]
    assert shop.labels(0)[1:] == list(range(14))
    assert all(9.9 < later - earlier < 10.1 for earlier, later in pairwise(times_s))
    assert all(later - earlier >= 60 for earlier, later in zip(times_s, times_s[6:], strict=False))


def test_tenants_take_turns(closing):
    shop = Shop(closing, vendor={"tasks": "crm.sync", "rate": "1/m", "fair_by": "tenant"})
    for tenant, count in (("big", 20), ("small", 2), ("tiny", 1)):
        for number in range(count):
            shop.send(f"{tenant}{number}", 0, tenant)
    assert shop.labels()[:8] == ["big0", "big1", "big2", "small0", "tiny0", "big3", "small1", "big4"]


def test_an_urgent_task_goes_first_in_its_line(closing):
    shop = Shop(closing, each=EACH)
    shop.timeline.takes(shop.sync, "1m")
    for label, priority in (("first", None), ("none", None), ("one", 1), ("two", 2), ("high", "high")):
        shop.wheel.delay(shop.sync.s(label), **{"priority": priority} if priority else {})
        shop.run("1s")
    assert shop.labels() == ["first", "high", "two", "one", "none"]


def test_a_busy_key_holds_up_no_other_in_a_limit_that_they_share(closing):
    shop = Shop(closing, each=EACH, vendor={"tasks": "crm.*", "rate": "1/s", "fair_by": "tenant"})
    shop.timeline.takes(shop.sync, "1m")
    for label in ("a0", "a1", "a2", "b0", "c0"):
        shop.send(label, label[0])
    ended = [(label, round(at_s)) for label, at_s in shop.run()]
    assert ended == [("a0", 60), ("b0", 61), ("c0", 62), ("a1", 120), ("a2", 180)]


def test_a_limit_holds_however_the_task_was_sent(closing):
    shop = Shop(closing, each=EACH)
    wheel, sync = shop.wheel, shop.sync
    for task in (sync, shop.retry, shop.requeue):
        shop.timeline.takes(task, "1m")
    sync.delay("plain")
    sync.apply_async(["countdown"], countdown=10)
    sync.apply_async(["short"], countdown=1)
    shop.retry.delay("retry")
    shop.retry.delay("later", countdown=30)
    shop.requeue.delay("requeue")
    group(sync.si("member"), sync.si("member")).delay()
    chain(sync.si("link"), sync.si("link")).delay()
    wheel.delay(sync.s("delay"))
    wheel.schedules.put("tick", sync, every("1h"), args=["schedule"])
    wheel.schedules.trigger("tick")
    wheel.workflows.put("flow", {"one": {"task": sync}, "two": {"task": sync, "needs": ["one"]}})
    flow = wheel.workflows.start("flow", {"label": "step"})

    once = ["plain", "countdown", "short", "retry0", "retry1", "later0", "later1", "delay", "schedule"]
    assert sorted(shop.labels("50m")) == sorted([*once, *["requeue", "member", "link", "step"] * 2])
    assert [round(at_s) for _, at_s in shop.ended] == list(range(60, 18 * 60, 60))
    assert wheel.workflows.get_run(flow.id).state == "succeeded"


def test_two_calls_with_one_id_both_run(closing):
    shop = Shop(closing, each=EACH)
    for _ in range(2):
        shop.sync.apply_async(["twin"], task_id="same")
    assert shop.labels() == ["twin", "twin"]


def test_a_call_without_its_key_fails_and_holds_up_no_other(closing):
    shop = Shop(closing, each=EACH)
    bad = shop.send("bad", task=shop.loose)
    huge = shop.send("x" * 1_100_000, "a", headers={"noise": os.urandom(1_100_000).hex()})
    shop.send("good", task=shop.loose, kwargs={"customer": 7})
    assert shop.labels() == ["good"]
    bad, huge = (shop.wheel.runs.get(one.id) for one in (bad, huge))
    assert bad.state == huge.state == "failed"
    assert "'each' needs the argument 'customer' of crm.loose" in bad.error
    assert "cannot wait for its limits" in huge.error


def test_cancelled_and_expired_tasks_use_none_of_the_rate(closing):
    shop = Shop(closing, vendor={"tasks": "crm.sync", "rate": "1/m"})
    results = [shop.send(number) for number in range(4)]
    shop.wheel.delay(shop.sync.s("expired").set(expires=shop.timeline.now.replace(second=30)))
    shop.send("last")
    shop.run("1s")
    assert shop.wheel.cancel(results[1].id)
    assert shop.wheel.cancel(results[2].id)
    assert [(label, round(at_s)) for label, at_s in shop.run()] == [(0, 0), (3, 60), ("last", 120)]


def test_a_held_task_keeps_no_share_and_runs_on_release(closing):
    shop = Shop(closing, one={"tasks": "crm.sync", "concurrency": 1})
    shop.timeline.takes(shop.sync, "1m")
    for label, tenant in (("first", "b"), ("held", "a"), ("other", "b")):
        shop.wheel.delay(shop.sync.s(label), group=tenant)
        shop.run("1s")
    shop.wheel.hold(group="a")
    assert shop.labels() == ["first", "other"]
    shop.wheel.release(group="a")
    assert shop.labels() == ["first", "other", "held"]


def test_a_limit_shows_its_use_and_who_waits_longest(closing):
    shop = Shop(closing, each=EACH | {"fair_by": "tenant"})
    shop.timeline.takes(shop.sync, "1m")
    results = [shop.send("", customer, "acme") for customer in (7, "7", 7, 8, 8)]
    shop.run("10s")
    use = shop.wheel.limits.get("each")
    assert (use.keys, use.running, use.waiting, round(use.longest_wait_s)) == (2, 2, 3, 10)
    waiting = [(one.task_id, one.key, one.tenant) for one in shop.wheel.limits.waiting("each", limit=2)]
    assert waiting == [(results[1].id, "7", "acme"), (results[2].id, "7", "acme")]
    assert [(key.key, key.running, key.waiting) for key in shop.wheel.limits.keys("each")] == [
        ("7", 1, 2),
        ("8", 1, 1),
    ]


def test_an_argument_that_a_task_does_not_take_is_named_before_anything_starts(closing):
    with pytest.raises(ConfigError, match=r"each\.per is 'custmer', but the task crm\.requeue .* 'customer'"):
        Shop(closing, each=EACH | {"per": "custmer"})
