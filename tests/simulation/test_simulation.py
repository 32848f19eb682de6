"""Seeded stories of several nodes. A failure replays from the seed in its test's name."""

import os
from collections import Counter

import pytest

from celery_wheel.cluster.sql import partitions
from celery_wheel.node.firing import commit, committer
from tests.simulation.kernel import SECOND_US
from tests.simulation.story import Story
from tests.simulation.world import World

QUICK_SEEDS = 4
SOAK_SEEDS = int(os.environ.get("WHEEL_TEST_SEEDS", 400))


def tell(folder, seed, events=25):
    with World(folder, seed, zookeeper=seed % 4 != 3) as world:
        story = Story(world)
        story.begin()
        story.unfold(events)
        story.settle()
        return story, story.broken_promises()


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.soak] * (n >= QUICK_SEEDS)) for n in range(SOAK_SEEDS)]
)
def test_the_promises_hold_under_random_faults(tmp_path, caplog, seed):
    story, broken = tell(tmp_path, seed)
    assert not broken, "\n".join(story.told)
    assert not [record.exc_info for record in caplog.records if record.exc_info]


def test_a_seed_replays_exactly(tmp_path_factory):
    first, second = (tell(tmp_path_factory.mktemp("replay"), 1, events=8)[0] for _ in range(2))
    assert first.told == second.told
    assert first.world.arrivals == second.world.arrivals


@pytest.mark.parametrize(
    ("where", "name", "spoiled", "finding"),
    [
        (partitions, "fence", lambda *_: partitions.Fenced(set()), "not fenced"),
        (commit, "insert_runs", lambda *_: None, "lost"),
        (committer, "LEAST_LEAD_US", 5 * SECOND_US, "sent though withdrawn"),
    ],
    ids=["no fence", "no record before sending", "commits too early"],
)
def test_the_checks_catch_a_spoiled_build(tmp_path, monkeypatch, where, name, spoiled, finding):
    monkeypatch.setattr(where, name, spoiled)
    if where is committer:
        monkeypatch.setattr(committer, "MOST_LEAD_US", spoiled)
        monkeypatch.setattr(committer, "SECOND_US", spoiled)
    assert any(one.startswith(finding) for seed in range(8) for one in tell(tmp_path, seed)[1])


@pytest.fixture(params=[True, False], ids=["zookeeper", "lease"])
def story(request, tmp_path):
    with World(tmp_path, 0, zookeeper=request.param) as world:
        story = Story(world)
        story.begin()
        yield story


def test_joins_and_clean_stops_repeat_nothing_and_leave_no_gap(story):
    world = story.world
    for old in world.running:
        world.start(old.entries)
        world.kernel.run(2.3)
        old.stop()
        world.kernel.run(2.1)
    assert not story.broken_promises()
    assert max(Counter(arrival.id for arrival in world.arrivals).values()) == 1
    assert max(arrival.at_us - arrival.due_us for arrival in world.arrivals) < 50_000


def test_a_database_so_slow_that_each_commit_is_overdue_still_gets_everything_sent(story):
    world = story.world
    world.faults.add("crawling SQL")
    world.kernel.run(5)
    before = len(world.arrivals)
    world.kernel.run(30)
    assert len(world.arrivals) > before


@pytest.mark.parametrize("upset", ["outage", "clock forward", "clock back"])
def test_an_older_node_does_not_bring_back_its_entries_when_all_heartbeats_lapse(story, upset):
    world = story.world
    world.start({"new": {"task": "simulated.task", "schedule": 1, "args": ["new", 0]}})
    world.kernel.run(5)
    stored = 'SELECT name, changed_us FROM celery_wheel_schedules WHERE "group" IS NOT NULL'
    before = world.query(stored)
    for _ in range(3):
        if upset == "outage":
            world.faults.add("SQL down")
            world.kernel.run(4.3)
            world.faults.clear()
        else:
            world.step_clock(30 if upset == "clock forward" else -30)
        world.kernel.run(4.4)
    assert world.query(stored) == before


def test_a_node_that_died_before_the_clock_was_set_back_does_not_count_as_live(story):
    world = story.world
    for host in world.running:
        host.crash()
    world.step_clock(-3600)
    world.start({"new": {"task": "simulated.task", "schedule": 1, "args": ["new", 0]}})
    world.kernel.run(6)
    assert {arrival.args[0] for arrival in world.arrivals[-2:]} == {"new"}
