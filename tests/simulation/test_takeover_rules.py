"""The rules of a takeover, in the cases that simulated nodes do not reach."""

import pytest

from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.rules.nodes import NodeStatus, StoredNode
from celery_wheel.cluster.rules.takeover import FailureDetector, Probation, Situation, Stalls

TENTH_US = SECOND_US // 10


def node(seen_us, answers_alerts):
    status = NodeStatus(able=True, answers_alerts=answers_alerts)
    return StoredNode("other", 0, 0, seen_us, seen_us + 6 * SECOND_US, 256, status)


def failed_after_s(heartbeat_at, is_overdue=lambda _: True):
    """When a node that is watched ten times a second is found to have failed, or None if it never is."""
    detector = FailureDetector()
    for at_us in range(0, 20 * SECOND_US, TENTH_US):
        detector.observe([heartbeat_at(at_us)], is_overdue(at_us), Stalls(), at_us, at_us)
        if detector.failed:
            return at_us / SECOND_US
    return None


def test_a_node_of_the_first_release_is_given_time_for_its_slower_heartbeat():
    assert failed_after_s(lambda at_us: node(at_us - at_us % 2_200_000, answers_alerts=False)) is None
    assert failed_after_s(lambda _: node(0, answers_alerts=False)) == 2.8
    assert failed_after_s(lambda _: node(0, answers_alerts=True)) == 0.8


def test_silence_counts_only_while_work_is_overdue_without_a_break():
    assert failed_after_s(lambda _: node(0, True), is_overdue=lambda at_us: at_us % 700_000 > 0) is None


def test_one_short_delay_makes_a_node_patient_at_once_and_only_for_seconds():
    stalls, patience_s = Stalls().after_progress(0, 2 * TENTH_US), []
    for at_us in range(4 * TENTH_US, 4 * SECOND_US, 2 * TENTH_US):
        stalls = stalls.after_progress(at_us, 2 * TENTH_US)
        patience_s.append(stalls.patience_us / SECOND_US)
    assert patience_s == [2] * 15 + [0.8] * 3


def patience_after(delays_ms):
    """The patience, in seconds, of a node whose heartbeats are 200 ms apart and end this much behind plan."""
    stalls = Stalls().after_progress(0, 2 * TENTH_US)
    for delay_ms in delays_ms:
        stalls = stalls.after_progress(stalls.planned_us + 1000 * delay_ms, 2 * TENTH_US)
    return stalls.patience_us / SECOND_US


def test_short_delays_add_up_for_ten_seconds_but_a_distant_database_makes_none():
    assert patience_after([120, 10, 90, 110, 30, 100]) == 2.7
    assert patience_after([120, 10, 90, 110, 30, 100] + [0] * 20) == 1.5
    assert patience_after([120, 10, 90, 110, 30, 100] + [0] * 50) == 0.8
    assert patience_after([50] * 100) == 0.8


def test_probation_doubles_with_each_loss_up_to_a_limit():
    probation, stalls, at_us, lengths_s = Probation(), Stalls(0), 0, []
    for _ in range(5):
        at_us = began_us = at_us + 2 * SECOND_US
        stalls = stalls.after_progress(at_us)
        # The fence and the census each report a part of the same loss.
        probation.note_loss(stalls, at_us)
        probation.note_loss(stalls, at_us)
        while probation.is_on(stalls, at_us):
            at_us += TENTH_US
            stalls = stalls.after_progress(at_us)
        lengths_s.append((at_us - began_us) / SECOND_US)
    assert lengths_s == [10, 20, 40, 80, 80]


@pytest.mark.parametrize(
    ("owner", "assignee", "facts", "wants"),
    [
        ("working", "me", {}, True),
        ("working", "me", {"is_on_probation": True}, False),
        ("working", "dead", {"is_overdue": True}, False),
        ("dead", "me", {"is_on_probation": True}, True),
        ("dead", "working", {}, False),
        ("dead", "working", {"is_overdue": True}, True),
        (None, "dead", {}, True),
        (None, None, {"is_overdue": True, "may_stand_in": False}, False),
    ],
)
def test_which_partitions_a_node_wants(owner, assignee, facts, wants):
    owners, assignees = ({0: name} if name else {} for name in (owner, assignee))
    assert Situation("me", owners, {"working"}, assignees, **facts).wants(0) is wants
