import random
from collections import Counter

import pytest

from celery_wheel.base.ids import PARTITIONS
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.resources import Resources
from celery_wheel.cluster.rules.assignment import Assignment, assign, by_node
from celery_wheel.cluster.rules.capacity import NodeReport, is_news
from celery_wheel.cluster.rules.load import LoadMeter

ALL = range(PARTITIONS)
SEEDS = range(10)
STEP_S = 5


def uneven(seed, schedules=400):
    """Rates from once a minute to ten a second, of which a few schedules make the most."""
    rng, rates = random.Random(seed), Counter()
    for rate in rng.choices([1 / 60, 0.1, 1, 10], [60, 20, 14, 6], k=schedules):
        rates[rng.randrange(PARTITIONS)] += rate
    return rates


def settle(state, nodes, loads=None, **special):
    """Several decisions on loads that are known exactly. `special` holds the reports that differ."""
    for _ in range(4):
        state = decide(state, nodes, loads, **special)
    return state


def decide(state, nodes, loads=None, **special):
    reports = {node: NodeReport() for node in nodes} | special
    return assign(state, reports | {"meter": NodeReport(loads=loads or {}, able=False)}, STEP_S)


def counts(state):
    return {node: len(held) for node, held in state.partitions.items()}


def carried(state, loads):
    return {node: sum(loads[p] for p in held) for node, held in state.partitions.items()}


def busiest(state, loads):
    return max(carried(state, loads).values()) / (sum(loads.values()) / len(state.able))


def moved(before, after):
    old, new = before.owners, after.owners
    return {p for p in ALL if old.get(p) != new.get(p)}


class Simulation:
    """Nodes with real meters, of which every other one reports before the `lag` part of a step's firings."""

    def __init__(self, nodes, firings, resources=lambda node, share: Resources(), lag=0.4):
        self.meters = {node: LoadMeter() for node in nodes}
        self.firings, self.resources, self.lag = firings, resources, lag
        self.state = assign(Assignment(), {node: NodeReport() for node in nodes})
        self.now_s = 0

    def run(self, seconds):
        """Returns how many moves were made."""
        moves = 0
        for _ in range(seconds // STEP_S):
            due, now_us, reports = self.firings(self.now_s), self.now_s * SECOND_US, {}
            self.now_s += STEP_S
            for index, (node, meter) in enumerate(self.meters.items()):
                held = self.state.partitions.get(node, frozenset())
                fired = {p: count for p, count in due.items() if count and p in held}
                late = {p: round(count * self.lag * (index % 2)) for p, count in fired.items()}
                for partition, count in fired.items():
                    meter.add(partition, count - late[partition], now_us)
                resources = self.resources(node, len(held) / PARTITIONS)
                reports[node] = NodeReport(loads=meter.rates(now_us), resources=resources)
                for partition, count in late.items():
                    meter.add(partition, count, now_us)
            before, self.state = self.state, assign(self.state, reports, STEP_S)
            moves += len(moved(before, self.state))
        return moves


def steady(rates):
    return lambda now_s: {p: int(r * (now_s + STEP_S)) - int(r * now_s) for p, r in rates.items()}


def test_without_load_counts_follow_weights():
    state = decide(Assignment(), "a", b=NodeReport(weight=3))
    assert counts(state) == {"a": 64, "b": 192}


def test_a_cpu_quota_below_one_core_lowers_capacity_and_more_cores_do_not_raise_it():
    small, large = (NodeReport(resources=Resources(cpus=cpus)) for cpus in (0.5, 64))
    state = decide(Assignment(), "a", b=small, c=large)
    assert counts(state) == pytest.approx({"a": 102, "b": 51, "c": 102}, abs=1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("nodes", ["abc", "abcd", "abcde"])
def test_the_busiest_of_equal_nodes_ends_within_a_tenth_of_the_mean(nodes, seed):
    loads = uneven(seed)
    assert busiest(settle(decide(Assignment(), nodes), nodes, loads), loads) < 1.1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("size", [1, 2, 4, 9])
def test_a_join_moves_about_the_newcomers_share(size, seed):
    nodes, loads = list("abcdefghi"[:size]), uneven(seed, 2000)
    before = settle(Assignment(), nodes, loads)
    after = decide(before, [*nodes, "new"], loads)
    assert len(moved(before, after) - after.partitions["new"]) <= 2
    after = settle(after, [*nodes, "new"], loads)
    share = sum(loads[p] for p in moved(before, after)) / sum(loads.values())
    assert share == pytest.approx(1 / (size + 1), rel=0.15)
    assert len(moved(before, after)) < 1.7 * PARTITIONS / (size + 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_when_a_node_leaves_only_its_partitions_move(seed):
    loads = uneven(seed)
    before = settle(Assignment(), "abcd", loads)
    after = decide(before, "abc", loads)
    assert moved(before, after) == before.partitions["d"]
    assert busiest(after, loads) < 1.1


def test_partitions_are_exchanged_when_no_single_move_helps():
    loads = Counter({0: 30, 1: 30, 2: 20, 3: 20})
    start = Assignment(by_node({p: "a" if p < 2 or p > 129 else "b" for p in ALL}))
    assert carried(settle(start, "ab", loads), loads) == {"a": 50, "b": 50}


def test_one_hot_partition_leaves_the_idle_ones_spread():
    state = settle(settle(Assignment(), "a", {7: 500}), "abc", {7: 500})
    assert sorted(counts(state).values()) == [85, 85, 86]


def test_an_unable_node_is_relieved_at_once_and_waits_to_be_given_work_again():
    relieved = decide(settle(Assignment(), "ab"), "a", b=NodeReport(able=False))
    assert counts(relieved) == counts(decide(relieved, "ab")) == {"a": 256}
    assert counts(settle(relieved, "ab")) == {"a": 128, "b": 128}


def test_when_no_node_is_able_nothing_moves():
    before = settle(Assignment(), "abc")
    after = settle(before, "", a=NodeReport(able=False))
    assert (after.partitions, after.able) == (before.partitions, frozenset())


def test_an_awaited_node_keeps_its_partitions_while_orphans_are_placed():
    start = Assignment(by_node({p: "away" if p < 200 else "gone" for p in ALL}))
    assert counts(assign(start, {"a": NodeReport()}, 60, awaited={"away"})) == {"away": 200, "a": 56}


@pytest.mark.parametrize("seed", range(25))
def test_through_any_changes_each_partition_has_one_able_owner_and_the_moves_end(seed):
    rng, state = random.Random(seed), Assignment()
    for _ in range(4):
        loads = {p: rng.paretovariate(0.8) for p in rng.sample(ALL, rng.choice([0, 1, 5, 50, 256]))}
        nodes = rng.sample("bcdefghijklmnop", rng.randrange(12))
        reports = {n: NodeReport(weight=rng.choice([0.01, 1, 1, 5]), able=rng.random() < 0.8) for n in nodes}
        state = decide(state, "a", loads, **reports)
        assert sorted(p for held in state.partitions.values() for p in held) == list(ALL)
        assert state.partitions.keys() <= state.able
        state = settle(settle(state, "a", loads, **reports), "a", loads, **reports)
        assert not moved(state, settle(state, "a", loads, **reports))


def test_more_nodes_than_partitions_settle():
    nodes = [f"n{i}" for i in range(300)]
    state = settle(Assignment(), nodes)
    assert set(counts(state).values()) == {1}
    assert not moved(state, settle(state, nodes))


@pytest.mark.parametrize("seed", range(3))
def test_a_young_cluster_balances_within_a_minute_and_then_rests(seed):
    rates = uneven(seed)
    cluster = Simulation("abcd", steady(rates))
    cluster.run(60)
    assert busiest(cluster.state, rates) < 1.1
    assert cluster.run(300) < 20  # The first moves were made on a few seconds of measurements.
    assert cluster.run(600) == 0


def test_bursts_on_the_minute_and_the_hour_move_nothing_once_they_are_known():
    background, minutely, hourly = steady(uneven(1, 40)), uneven(2), uneven(3)

    def firings(now_s):
        due = Counter(background(now_s))
        for period_s, burst, size in ((60, minutely, 5), (3_600, hourly, 100)):
            if now_s % period_s == 0:
                due.update({p: round(rate * size) for p, rate in burst.items()})
        return due

    cluster = Simulation("abc", firings, lag=1)
    cluster.run(3_700)
    assert cluster.run(3_700) == 0


@pytest.mark.parametrize("per_step", [1, 200])
def test_chance_alone_moves_next_to_nothing(per_step):
    rng = random.Random(per_step)
    cluster = Simulation("abcd", lambda _: Counter(rng.choices(ALL, k=per_step)))
    assert cluster.run(1_200) <= 10


def test_loads_outlive_moves_and_the_node_that_measured_them():
    rates = uneven(4)
    cluster = Simulation("abc", steady(rates))
    cluster.run(300)
    cluster.meters["d"] = LoadMeter()
    cluster.run(60)
    del cluster.meters["a"]
    cluster.run(STEP_S)
    assert cluster.run(600) == 0
    assert busiest(cluster.state, rates) < 1.1
    assert sum(cluster.state.loads.values()) * 3_600 == pytest.approx(sum(rates.values()) * 965, rel=0.05)


def test_a_node_that_rejoins_is_not_counted_twice():
    both = {"a": NodeReport(loads={1: 2.0}), "b": NodeReport(loads={1: 3.0})}
    alone = assign(assign(Assignment(), both), {"a": both["a"]})
    assert alone.loads == assign(alone, both).loads == {1: 5.0}
    assert assign(alone, {"a": both["a"]}, 3_600).loads == {1: 2.0}


@pytest.mark.parametrize(
    "short_of",
    [
        lambda share: Resources(cpu_wait=1.5 * share),
        lambda share: Resources(process_cpu=min(4 * share, 1)),
        lambda share: Resources(memory=0.6 + 1.2 * share),
    ],
    ids=["a noisy neighbour", "a slow core", "memory"],
)
def test_a_starved_node_sheds_work_without_swinging_and_takes_it_back_when_well(short_of):
    cluster = Simulation(
        "abc", steady(dict.fromkeys(ALL, 1)), lambda n, share: short_of(share) if n == "a" else Resources()
    )
    cluster.run(120)
    share = counts(cluster.state)["a"] / PARTITIONS
    assert share > 0.03
    assert NodeReport(resources=short_of(share)).strain <= 1
    cluster.run(120)
    assert cluster.run(600) == 0
    cluster.resources = lambda node, share: Resources()
    cluster.run(400)
    assert counts(cluster.state)["a"] > 70


def test_nothing_moves_when_every_node_is_starved():
    cluster = Simulation("abc", steady({}), lambda node, _: Resources(cpu_wait=0.9 if node == "a" else 0.3))
    assert cluster.run(300) == 0


def test_a_short_strain_each_minute_moves_nothing():
    def resources(node, _):
        return Resources(cpu_wait=1.0 if node == "a" and cluster.now_s % 60 == 0 else 0.0)

    cluster = Simulation("abc", steady({}), resources)
    assert cluster.run(600) == 0


def test_a_partition_that_would_fill_any_node_is_not_passed_around():
    def resources(node, _):
        return Resources(process_cpu=1.0 if cluster.state.owners[0] == node else 0.0)

    cluster = Simulation("abc", steady({0: 1_000}), resources)
    assert cluster.run(600) == 0


def test_the_meter_remembers_an_hour():
    meter, minute_us = LoadMeter(), 60 * SECOND_US
    meter.add(3, 1_800, 0)
    meter.add(4, 360, 30 * minute_us)
    assert meter.rates(60 * minute_us) == {3: 0.5, 4: 0.1}
    assert meter.rates(61 * minute_us) == {4: 0.1}
    assert meter.rates(-100 * minute_us) == {}


def test_a_report_is_news_only_if_it_could_change_a_decision():
    old = NodeReport(loads={1: 100})
    assert not is_news(old, NodeReport(loads={1: 101}, rate=9, resources=Resources(cpu=0.5, cpu_wait=0.01)))
    assert is_news(old, NodeReport(loads={2: 100}))
    assert is_news(old, NodeReport(loads={1: 100}, able=False))
    assert is_news(old, NodeReport(loads={1: 100}, resources=Resources(cpu_wait=0.3)))


@pytest.mark.parametrize("wrong", [{"weight": 0}, {"loads": {1: -1}}, {"loads": {1: float("nan")}}])
def test_a_report_that_would_spoil_the_arithmetic_is_refused(wrong):
    with pytest.raises(ValueError, match="A report needs"):
        NodeReport(**wrong)
