"""How late a failed node leaves its work, and that slow nodes do not pass partitions back and forth.

The settings are the defaults. Time is virtual, so the bounds hold however busy this machine is.
"""

from contextlib import contextmanager

import pytest

from celery_wheel import every
from celery_wheel.base.instants import to_datetime
from celery_wheel.settings import Settings
from tests.simulation.kernel import SECOND_US
from tests.simulation.world import World

MODES = ["zookeeper", "ensemble down", "no zookeeper"]


@contextmanager
def cluster(folder, mode, seed=0, nodes=3):
    """Idle nodes that have shared out the partitions. Nothing may be committed by a former owner, or early."""
    with World(folder, seed, mode != "no zookeeper", Settings().session_timeout) as world:
        for _ in range(nodes):
            world.start()
        world.kernel.run(2)
        if mode == "ensemble down":
            world.faults.add("ZooKeeper down")
            world.kernel.run(world.session_timeout_s)
        yield world
        assert not world.query("SELECT * FROM audit WHERE node IS NOT owner")
        assert all(arrival.at_us >= arrival.due_us for arrival in world.arrivals)


def seeds(quick, soak=20):
    return pytest.mark.parametrize(
        "seed", [pytest.param(n, marks=[pytest.mark.soak] * (n >= quick)) for n in range(soak)]
    )


def add_load(world, count=8, period_s=2):
    """Returns a function that gives the worst lateness so far, in seconds. What has not come is late too."""
    period_us, start_us = period_s * SECOND_US, world.database_us() + SECOND_US // 2
    firsts_us = {f"load {number}": start_us + number * period_us // count for number in range(count)}
    for name, first_us in firsts_us.items():
        start_at = to_datetime(first_us)
        world.wheel.schedules.put(
            name, "simulated.task", every(seconds=period_s), args=[name, 0], start_at=start_at, missed="all"
        )

    def worst_s():
        now_us = world.database_us()
        came_us = {(one.args[0], one.due_us): one.at_us for one in reversed(world.arrivals)}
        due = [
            (name, at_us) for name, first in firsts_us.items() for at_us in range(first, now_us, period_us)
        ]
        return max(came_us.get((name, at_us), now_us) - at_us for name, at_us in due) / SECOND_US

    return worst_s


def owner_of(world, schedule):
    [(name,)] = world.query(
        "SELECT owner FROM celery_wheel_partitions JOIN celery_wheel_schedules USING (partition) "
        f"WHERE name = '{schedule}'"
    )
    return world.hosts[name]


def harm(world, host, fault):
    if fault == "kill":
        host.crash()
    else:
        world.kernel.frozen.add(host)


def keep_stalling(world, host, runs_s=(0.1, 3), longest_s=2):
    """The host runs for moments only, and stops for up to `longest_s` in between."""

    def stall():
        while True:
            world.kernel.sleep(world.rng.uniform(*runs_s))
            world.kernel.frozen.add(host)
            world.kernel.sleep(world.rng.uniform(0, longest_s))
            while host.suffers("pause"):
                world.kernel.sleep(0.01)
            world.kernel.frozen.discard(host)

    world.kernel.spawn(stall)


def most_moves(world, seconds):
    """How often the partition that moves most does so in this time."""
    before = world.epochs
    world.kernel.run(seconds)
    return max(new - old for old, new in zip(before, world.epochs, strict=True))


@seeds(quick=1)
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("mode", MODES)
def test_nodes_that_fail_one_after_another_leave_nothing_two_seconds_late(tmp_path, mode, fault, seed):
    with cluster(tmp_path, mode, seed) as world:
        worst_s = add_load(world)
        for _ in range(2):
            world.kernel.run(world.rng.uniform(2, 4))
            harm(world, owner_of(world, "load 0"), fault)
        world.kernel.run(8)
        assert 0.8 < worst_s() < 2


@pytest.mark.parametrize("mode", MODES)
def test_a_run_that_was_committed_and_not_sent_is_not_two_seconds_late(tmp_path, mode):
    with cluster(tmp_path, mode) as world:
        worst_s = add_load(world, count=1, period_s=60)
        while not world.query("SELECT id FROM celery_wheel_runs WHERE state = 'sending'"):
            world.kernel.run(0.01)
        owner_of(world, "load 0").crash()
        world.kernel.run(4)
        assert 0.8 < worst_s() < 2


@pytest.mark.parametrize("idle_s", [0, 2.5, 3.5, 4.5, 5.5])
def test_work_that_falls_due_as_an_idle_nodes_heartbeat_expires_is_not_two_seconds_late(tmp_path, idle_s):
    with cluster(tmp_path, "no zookeeper", nodes=2) as world:
        world.hosts[next(iter(world.owners))].crash()
        world.kernel.run(idle_s)
        worst_s = add_load(world, count=1)
        world.kernel.run(4)
        assert worst_s() < 2


@pytest.mark.parametrize("ending", ["crash", "stop"])
def test_nodes_that_replace_all_others_while_the_ensemble_is_down_fire_at_once(tmp_path, ending):
    with cluster(tmp_path, "ensemble down") as world:
        worst_s = add_load(world)
        world.kernel.run(1)
        for host in world.running:
            getattr(host, ending)()
        while world.running:
            world.kernel.run(0.1)
        before = len(world.arrivals)
        for _ in range(3):
            world.start()
        # A real process needs the rest of the three seconds for its imports.
        world.kernel.run(1.5)
        assert len(world.arrivals) > before
        world.faults.clear()
        world.kernel.run(5)
        assert worst_s() < 2
        assert world.owners.keys() == {host.name for host in world.running}


def test_a_rolling_deploy_while_the_ensemble_is_down_leaves_no_gap(tmp_path):
    with cluster(tmp_path, "ensemble down") as world:
        worst_s = add_load(world)
        for old in world.running:
            world.start()
            world.kernel.run(1.3)
            old.stop()
            world.kernel.run(1.1)
        assert worst_s() < 0.1


def test_a_node_that_froze_once_gets_its_share_back(tmp_path):
    with cluster(tmp_path, "zookeeper") as world:
        add_load(world)
        before, host = world.owners, owner_of(world, "load 0")
        world.kernel.frozen.add(host)
        world.kernel.run(3)
        world.kernel.frozen.clear()
        world.kernel.run(8)
        assert host.name not in world.owners
        world.kernel.run(7)
        assert world.owners == before


@seeds(quick=1, soak=10)
@pytest.mark.parametrize("mode", ["zookeeper", "no zookeeper"])
def test_a_slow_node_loses_its_partitions_once_and_does_not_take_them_back(tmp_path, mode, seed):
    with cluster(tmp_path, mode, seed) as world:
        add_load(world)
        slow, before = owner_of(world, "load 0"), world.epochs
        keep_stalling(world, slow)
        # It is chance which stall is the first to leave work overdue for long enough.
        assert any(most_moves(world, 1) for _ in range(120))
        world.kernel.run(30)
        assert max(new - old for old, new in zip(before, world.epochs, strict=True)) == 1
        assert slow.name not in world.owners


@seeds(quick=1, soak=10)
@pytest.mark.parametrize("mode", ["zookeeper", "no zookeeper"])
def test_partitions_do_not_swing_between_slow_nodes(tmp_path, mode, seed):
    with cluster(tmp_path, mode, seed) as world:
        add_load(world, count=2)
        for host in world.running:
            keep_stalling(world, host)
        assert most_moves(world, 30) <= 4
        assert most_moves(world, 30) == 0


def run_short_of_cpu(world, host):
    """As at a load of 20, every thread waits for tenths of a second."""
    keep_stalling(world, host, runs_s=(0.002, 0.01), longest_s=0.3)


def pause(world, host, seconds):
    """Draw out a stalling host's next stall, as when its heartbeat must first open a connection."""
    host.faults.add("pause")
    world.kernel.run(seconds)
    host.faults.discard("pause")


@seeds(quick=2, soak=50)
@pytest.mark.parametrize("mode", ["zookeeper", "no zookeeper"])
def test_partitions_do_not_swing_on_a_machine_that_runs_short_of_cpu(tmp_path, caplog, mode, seed):
    with cluster(tmp_path, mode, seed) as world:
        add_load(world, count=4)
        world.kernel.run(1)
        before = world.epochs
        for host in world.running:
            run_short_of_cpu(world, host)
        # Nodes that have yet to feel the load must take this for a freeze. That is rare, and happens once.
        world.kernel.run(1)
        pause(world, owner_of(world, "load 0"), 2)
        world.kernel.run(2)
        was_taken_over = "takes over" in caplog.text
        caplog.clear()

        for _ in range(4):
            world.kernel.run(world.rng.uniform(3, 5))
            pause(world, owner_of(world, "load 0"), 2)
        assert "takes over" not in caplog.text
        # The leader evens out the new load once, and gives a node that was taken over its share back.
        allowed = (1 + 2 * was_taken_over) if mode == "zookeeper" else was_taken_over
        assert max(new - old for old, new in zip(before, world.epochs, strict=True)) <= allowed


@seeds(quick=1, soak=10)
def test_a_node_that_dies_on_a_machine_that_is_short_of_cpu_is_still_taken_over(tmp_path, seed):
    with cluster(tmp_path, "no zookeeper", seed) as world:
        add_load(world, count=2)
        for host in world.running:
            run_short_of_cpu(world, host)
        world.kernel.run(5)
        (dead := owner_of(world, "load 0")).crash()
        world.kernel.run(2 * world.session_timeout_s)
        assert dead.name not in world.owners


def test_a_node_that_is_slow_to_learn_of_a_new_assignment_does_not_take_its_partitions_back(tmp_path):
    with cluster(tmp_path, "zookeeper", nodes=2) as world:
        add_load(world)
        world.running[0].faults.add("stale view")
        world.start()
        assert most_moves(world, 2) == 1


@pytest.mark.parametrize("upset", ["outage", "all frozen", "clock forward", "backlog"])
@pytest.mark.parametrize("mode", ["zookeeper", "no zookeeper"])
def test_what_makes_every_node_late_moves_nothing(tmp_path, mode, upset):
    with cluster(tmp_path, mode) as world:
        add_load(world, count=4)
        world.kernel.run(1)
        before = world.epochs
        if upset == "clock forward":
            world.step_clock(30)
        elif upset == "all frozen":
            world.kernel.frozen.update(world.running)
        elif upset == "backlog":
            world.faults.add("broker frozen")
        elif mode == "no zookeeper":
            world.faults.add("SQL down")
        else:
            # With ZooKeeper in reach, the first node to recover is given everything.
            world.faults.update(("SQL down", "ZooKeeper down"))
        world.kernel.run(8 if upset == "outage" else 3)
        assert world.epochs == before
        if upset != "backlog":
            world.faults.discard("SQL down")
            world.kernel.frozen.clear()
            world.kernel.run(3)
            assert world.epochs == before


@pytest.mark.parametrize("mode", MODES)
def test_an_idle_node_sends_no_more_statements_than_the_first_release_did(tmp_path, mode):
    with cluster(tmp_path, mode) as world:
        world.kernel.run(3)
        before = [host.statements for host in world.running]
        world.kernel.run(20)
        assert max(host.statements - old for host, old in zip(world.running, before, strict=True)) <= 6.4 * 20
