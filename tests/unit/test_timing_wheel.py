import random

import pytest

from celery_wheel.node.firing.wheel import TimingWheel

NOW_US = 1_800_000_000_000_000
YEAR_US = 365 * 86_400 * 1_000_000


def rounded_up(instant_us, tick_us):
    return -(-instant_us // tick_us) * tick_us


def any_length(chance):
    return chance.randrange(10 ** chance.randrange(13))


@pytest.mark.parametrize("tick_us", [1, 7, 1000])
@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_a_sorted_list_through_cancels_and_clock_jumps(seed, tick_us):
    chance = random.Random(seed)
    now_us, wheel, model = NOW_US, TimingWheel(NOW_US, tick_us), {}
    for _ in range(2000):
        key, action = chance.randrange(150), chance.random()
        if action < 0.6:
            model[key] = now_us + any_length(chance) * chance.choice([1, 1, 1, -1])
            wheel.add(key, model[key], (model[key], key))
        elif action < 0.7:
            assert wheel.cancel(key) == (model.pop(key, None) is not None)
        elif action < 0.78:
            now_us -= 1 + any_length(chance)
            assert wheel.advance(now_us) == []
        else:
            wake_us = wheel.next_deadline_us() or now_us
            now_us = max(now_us, chance.choice([wake_us, wake_us - 1, now_us + any_length(chance)]))
            due = sorted((at, key) for key, at in model.items() if rounded_up(at, tick_us) <= now_us)
            fired = wheel.advance(now_us)
            assert sorted(fired) == due
            assert [at for at, _ in fired] == [at for at, _ in due]
            for _, key in due:
                del model[key]
            assert not model or wheel.next_deadline_us() > now_us
        assert len(wheel) == len(model)
        if model:
            assert wheel.next_deadline_us() <= rounded_up(min(model.values()), tick_us)
        else:
            assert wheel.next_deadline_us() is None


def test_without_cancels_every_wake_up_fires_something():
    chance, wheel = random.Random(0), TimingWheel(NOW_US)
    for key in range(1000):
        wheel.add(key, NOW_US + any_length(chance), key)
    while wheel:
        assert wheel.advance(wheel.next_deadline_us())


def test_adding_under_a_held_key_replaces_the_item():
    wheel = TimingWheel(NOW_US)
    wheel.add("a", NOW_US + 1000, "old")
    wheel.add("a", NOW_US + YEAR_US, "new")
    assert wheel.advance(NOW_US + YEAR_US - 1) == []
    assert "a" in wheel
    assert wheel.advance(NOW_US + 1000 * YEAR_US) == ["new"]
    assert "a" not in wheel


def test_items_due_together_fire_in_the_order_they_were_added():
    wheel = TimingWheel(NOW_US)
    for key in range(100):
        wheel.add(key, NOW_US + 5_000_000, key)
        wheel.advance(NOW_US + key * 50_000)
    assert wheel.advance(NOW_US + 5_000_000) == list(range(100))


def test_a_tick_of_no_length_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        TimingWheel(NOW_US, 0)
