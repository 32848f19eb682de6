"""The decision whether a task may start, under random limits, arrivals, delays and deaths."""

import random
from bisect import bisect_left
from collections import defaultdict
from heapq import heappop, heappush
from itertools import count

import pytest

from celery_wheel.limits.rules import pacing
from celery_wheel.limits.rules.ledger import Ledger, Place, Usage, next_check_us, round_of
from celery_wheel.limits.rules.needs import TaskLimits
from celery_wheel.settings.limits import Limit, read_rate

SECOND_US = 1_000_000
TASKS = ("a.x", "a.y", "b.x")


def task(customer, region):
    pass


def random_limit(dice):
    rate = dice.choice([None, None, "3/s", "50/s", "200/s", "7/10s"])
    per = dice.choice([None, "customer", "region"])
    return Limit(
        tasks=dice.choice([["*"], ["a.*"], ["*.x"], ["a.y", "b.x"]]),
        rate=rate,
        concurrency=dice.choice([1, 2, 5] + [None] * 3 * bool(rate)),
        per=per,
    )


class World:
    """Keeps the lines in memory, and plays the broker and the workers."""

    def __init__(self, dice):
        self.dice, self.limits = dice, {f"limit{n}": random_limit(dice) for n in range(dice.randint(1, 4))}
        self.ledger, self.events, self.order = Ledger(self.limits, 0), [], count()
        self.starts_us, self.running, self.finished = defaultdict(list), defaultdict(set), []
        self.called = set()

    def later(self, wait_us, action, *args):
        heappush(self.events, (self.ledger.now_us + wait_us, next(self.order), action, args))

    def arrive(self, id, needs, since_us):
        ledger, asking = self.ledger, Place(id, 0, needs, 0, since_us)
        ledger.usages |= {key: Usage(*key) for key in ledger.unread_keys([asking])}
        self.called.discard(id)
        if not ledger.ask(asking, "worker"):
            return
        for limit, key, _ in needs:
            self.starts_us[limit, key].append(ledger.now_us)
            self.running[limit, key].add(id)
            assert len(self.running[limit, key]) <= (self.limits[limit].concurrency or 10**9)
        self.later(self.dice.choice([0, 1000, 300_000]), self.end, id, needs, since_us)

    def end(self, id, needs, since_us):
        for limit, key, _ in needs:
            self.running[limit, key].remove(id)
        place, fate = self.ledger.places.get(f"{id}:0"), self.dice.random()
        if fate < 0.1:
            # Its worker gives it back, or dies and the broker does.
            if place and fate < 0.05:
                self.ledger.enter_again(place, needs)
            self.called.add(id)
            self.later(self.dice.choice([1000, 2 * SECOND_US]), self.arrive, id, needs, since_us)
            return
        if place:
            self.ledger.leave(place)
        self.finished.append(id)

    def call_next(self):
        ledger = self.ledger
        while rooms := ledger.rooms():
            for key, free in rooms.items():
                line = [one for one in ledger.places.values() if one.awaited and one.awaited[:2] == key]
                for place in sorted(line, key=lambda one: one.since_us)[:free]:
                    if ledger.serve(place) and place.run not in self.called:
                        self.called.add(place.run)
                        # Now and then the broker keeps all that it has for long, and then delivers it at once.
                        wait_us = self.dice.choice([2000] * 5 + [5 * SECOND_US - ledger.now_us % SECOND_US])
                        self.later(wait_us, self.arrive, place.run, place.needs, place.since_us)

    def run(self):
        ledger = self.ledger
        while True:
            waited_for = [one for one in ledger.usages.values() if one.waiting]
            checks_us = [next_check_us(self.limits[one.limit], one) for one in waited_for]
            times_us = [at_us for at_us in checks_us if at_us is not None] + [
                one[0] for one in self.events[:1]
            ]
            if not times_us:
                return
            assert min(times_us) >= ledger.now_us
            ledger.now_us = min(times_us)
            if self.events and self.events[0][0] == ledger.now_us:
                _, _, action, args = heappop(self.events)
                action(*args)
            self.call_next()


@pytest.mark.parametrize("seed", range(60))
def test_no_limit_is_exceeded_and_every_task_gets_through(seed):
    dice = random.Random(seed)
    world = World(dice)
    limits_of = {name: TaskLimits(name, task, world.limits) for name in TASKS}
    for number in range(80):
        needs = limits_of[dice.choice(TASKS)].needs([dice.randrange(4), dice.randrange(2)], {})
        at_us = dice.choice([number, dice.randrange(3 * SECOND_US)])
        world.later(at_us, world.arrive, str(number), needs, at_us)
    world.run()

    assert sorted(map(int, world.finished)) == list(range(80))
    assert not world.ledger.places
    assert {(one.running, one.reserved, one.waiting) for one in world.ledger.usages.values()} <= {(0, 0, 0)}
    for (name, _), times_us in world.starts_us.items():
        if rate := world.limits[name].parsed_rate:
            fullest = max(
                bisect_left(times_us, at_us + rate.period_us) - n for n, at_us in enumerate(times_us)
            )
            assert fullest <= rate.starts * (1.04 if rate.period_us == SECOND_US else 1)


@pytest.mark.parametrize(
    ("text", "least_share", "most_in_a_period"),
    [("1/s", 0.96, 1), ("5/s", 0.96, 5), ("100/s", 1, 104), ("100/m", 0.999, 100), ("1000/h", 0.999, 1000)],
)
def test_an_eager_caller_gets_nearly_all_of_a_rate_and_no_more(text, least_share, most_in_a_period):
    rate, due_us, times_us = read_rate(text), 0, [0]
    while len(times_us) < 5000:
        assert pacing.starts_allowed(rate, due_us, times_us[-1])
        due_us = pacing.due_after_start(rate, due_us, times_us[-1])
        at_us = pacing.allowed_from_us(rate, due_us, 1)
        assert at_us <= times_us[-1] or not pacing.starts_allowed(rate, due_us, at_us - 1)
        times_us.append(max(at_us, times_us[-1]))
    assert least_share <= 4000 * rate.period_us / rate.starts / (times_us[-1] - times_us[-4001]) <= 1
    assert bisect_left(times_us, rate.period_us) == most_in_a_period


def test_a_newcomer_to_a_fair_line_joins_the_next_round_and_one_that_is_back_the_current():
    new, back = Place("", 0, (), 0, 0), Place("", 0, (), 0, 0, is_back=True)
    assert round_of(new, None, None) == 0
    assert round_of(new, 7, None) == 8
    assert round_of(new, 7, 1_000_000) == 1_000_001
    assert round_of(back, 7, 1_000_000) == 7
