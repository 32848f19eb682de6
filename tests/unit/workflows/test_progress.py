"""The rules of a workflow run, over random graphs whose runs end, are cancelled and are resumed in random order."""

import json
import random
from collections import Counter

import pytest

from celery_wheel import InvalidError, SkipRest
from celery_wheel.workflows.rules.graphs import Step, graph_text, read_graph
from celery_wheel.workflows.rules.nesting import MOST_LEVELS, check_nesting
from celery_wheel.workflows.rules.outcomes import read_tallies, tallies_text
from celery_wheel.workflows.rules.progress import Flow
from celery_wheel.workflows.rules.results import elements_of

ID = "01b8ddab-47c0-8000-8e8a-f0a75522d918"


def step(name, needs=(), shards=None, **later):
    return Step(name, "work", tuple(needs), "[[],{},{}]", "{}", 2, shards, 0, **later)


def random_graph(rng):
    steps = {}
    for name in "abcdefg"[: rng.randint(1, 7)]:
        needs = [one for one in steps if rng.random() < 0.4]
        later = {"when": rng.choice(["succeeded", "succeeded", "failed", "always"])} if needs else {}
        if needs and rng.random() < 0.25:
            steps[name] = step(name, needs, map=needs[0], **later)
        else:
            steps[name] = step(name, needs, rng.choice([None, None, 2]), **later)
    return steps


class Story:
    """Plays the store and the workers, and keeps its own account of how each run of each step stands."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.graph = random_graph(rng)
        self.lists = {name: rng.choice([[], [1], [1, 2, 3], [1, 2], "no list"]) for name in self.graph}
        self.flow = Flow(ID, "flow", graph_text(self.graph), "{}", None)
        self.runs, self.skipping, self.seen, self.is_cancelled = {}, set(), Counter(), False
        self.advance()

    def advance(self):
        flow = self.flow
        begun = flow.advance(1, self.lists.get)
        for beginning in begun:
            name = beginning.step.name
            assert self.verdict(name) == "run", name
            if beginning.is_repeat:
                self.seen["repeat"] += 1
                self.runs[name] = [end if end == "succeeded" else None for end in self.runs[name]]
                assert None in self.runs[name]
            else:
                assert self.runs.get(name, "no list") == "no list", f"{name} began twice"
                self.runs[name] = [None] * len(flow.runs_of(beginning, 0, "waiting", 0))
                if source := beginning.step.map:
                    elements = self.lists[source] if self.status(source) == "succeeded" else []
                    assert len(self.runs[name]) == (0 if elements == "no list" else len(elements))
                    self.runs[name] = elements if elements == "no list" else self.runs[name]
            self.seen[beginning.step.when, self.is_cancelled] += 1
        flow.tallies = read_tallies(tallies_text(flow.tallies))
        assert flow.advance(1, self.lists.get) == []
        self.check()

    def verdict(self, name, is_cancelled=None):
        """What the documentation says that a step's needs call for."""
        is_cancelled = self.is_cancelled if is_cancelled is None else is_cancelled
        needs, when = {self.status(need) for need in self.graph[name].needs}, self.graph[name].when
        if needs & {"open", "run"}:
            return "open"
        if when == "always":
            return "run"
        if "failed" in needs:
            return "run" if when == "failed" and not is_cancelled else "failed"
        if "cancelled" in needs or is_cancelled:
            return "cancelled"
        return "skipped" if when == "failed" or "skipped" in needs else "run"

    def status(self, name):
        if name not in self.runs:
            return self.verdict(name)
        ends = {"failed"} if self.runs[name] == "no list" else set(self.runs[name])
        if None in ends:
            return "open"
        if bad := next((end for end in ("failed", "cancelled") if end in ends), None):
            return self.verdict(name) if self.flow.tallies[name].is_withdrawn else bad
        return "skipped" if name in self.skipping else "succeeded"

    def check(self):
        statuses = {name: self.status(name) for name in self.graph}
        assert "run" not in statuses.values()
        assert self.flow.is_finished == (not self.open_runs())
        if self.flow.is_finished:
            assert "open" not in statuses.values()
            ends = {"cancelled"} if self.is_cancelled else set(statuses.values())
            assert self.flow.state == next(
                one for one in ("failed", "cancelled", "succeeded") if one in ends or one[0] == "s"
            )

    def open_runs(self):
        return [(name, at) for name, ends in self.runs.items() for at, end in enumerate(ends) if end is None]

    def end(self, name, at, end, result=None):
        self.runs[name][at] = end
        self.flow.count(name, None, end, 1, None if end == "succeeded" else f"{name} {end}", result)

    def end_one(self):
        name, at = self.rng.choice(self.open_runs())
        end = self.rng.choices(["succeeded", "skip", "failed", "cancelled"], [12, 1, 4, 1])[0]
        if end == "skip":
            self.skipping.add(name)
            self.end(name, at, "succeeded", json.dumps(SkipRest("enough")))
        else:
            self.end(name, at, end)

    def cancel(self):
        self.is_cancelled = True
        stopped = {one.name for one in self.flow.cancel("It was cancelled.")}
        for name, at in self.open_runs():
            assert (name in stopped) == (self.graph[name].when != "always")
            if name in stopped:
                self.end(name, at, "cancelled")

    def resume(self):
        flow, self.is_cancelled = self.flow, False
        flow.reopen()
        bad = {name for name, ends in self.runs.items() if {"failed", "cancelled"} & set(ends)}
        again = flow.repeatable(bad)
        for name in again:
            for at, end in enumerate(self.runs[name]):
                if end in ("failed", "cancelled"):
                    self.runs[name][at] = None
                    flow.count(name, end, None)
        assert all(self.verdict(name) == "run" for name in again), "a step is sent beside one that it needs"

    def play(self):
        for _ in range(60):
            chance = self.rng.random()
            if self.flow.state == "running" and chance < 0.06:
                self.cancel()
            elif self.open_runs():
                self.end_one()
            elif self.flow.state != "succeeded" and chance < 0.8:
                self.resume()
            else:
                break
            self.advance()
        return self.seen


def test_each_step_begins_once_when_its_needs_call_for_it_and_the_run_ends_as_its_steps_did():
    seen = Counter()
    for seed in range(1500):
        try:
            seen += Story(seed).play()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert min(seen[one] for one in ("repeat", ("failed", False), ("always", False), ("always", True))) > 20
    assert not seen["succeeded", True] + seen["failed", True]


def test_a_graph_and_a_run_that_use_nothing_new_are_stored_as_the_first_release_did():
    text = (
        '[["first","work",[],"[[],{},{}]","{}",2,null,0],["then","work",["first"],"[[],{},{}]","{}",2,2,0]]'
    )
    assert graph_text({"first": step("first"), "then": step("then", ["first"], 2)}) == text
    assert graph_text(read_graph(text)) == text
    flow = Flow(ID, "flow", text, '{"video":7}', None)
    (run,) = flow.runs_of(*flow.advance(0, None), 0, "waiting", 0)
    assert run.call == (
        f'{{"workflow":"flow","workflow_run":"{ID}","step":"first","schedule":null,"call":"[[],{{}},{{}}]",'
        '"input":"{\\"video\\":7}","needs":{},"is_needed":true}'
    )
    flow.count("first", None, "succeeded", 5, result="42")
    flow.advance(5, None)
    assert tallies_text(flow.tallies) == '{"first": [1, 0, 0, 5, null], "then": [0, 0, 0, null, null]}'


@pytest.mark.parametrize(
    ("value", "other_runs", "call_bytes", "reason"),
    [
        ("abc", 0, 1, "must be a list, not str"),
        (None, 0, 1, "must be a list, not None"),
        ([0] * 100_001, 0, 1, "has 100,001 elements, and the limit is 100,000"),
        ([0, 0], 199_999, 1, "makes 200,001 runs in all"),
        ([0] * 1001, 0, 100_000, "takes 100,100,000 bytes"),
    ],
    ids=["text", "nothing", "elements", "runs", "bytes"],
)
def test_what_cannot_be_mapped_is_refused_with_the_reason(value, other_runs, call_bytes, reason):
    with pytest.raises(InvalidError, match=f"'find', which {reason}"):
        elements_of(value, "find", other_runs, call_bytes)


def test_nesting_is_refused_just_when_there_is_a_circle_or_too_long_a_chain():
    refused = 0
    for seed in range(500):
        rng, names = random.Random(seed), "abcdefgh"
        children = {
            name: [one for one in names if rng.random() < (0.45 if one > name else 0.01)] for name in names
        }
        graphs = {
            name: graph_text({"x": step("x")} | {one: step(one, workflow=one) for one in its})
            for name, its in children.items()
        }
        level = set(names)
        for _ in range(MOST_LEVELS):
            level = {child for name in level for child in children[name]}
        if level:
            refused += 1
            with pytest.raises(InvalidError, match=r"contains itself|more than 5 levels"):
                check_nesting(graphs, rng.sample(names, 2))
        else:
            check_nesting(graphs, rng.sample(names, 2))
    assert 100 < refused < 400
