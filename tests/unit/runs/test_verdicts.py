"""Whether a message may start its run, and what becomes of a run whose message has vanished."""

import itertools

import pytest

from celery_wheel.base.ids import run_id
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RUN_STATES
from celery_wheel.runs.rules.tickets import Answer, Circumstances, Claim, Ticket, diverted_id, judge
from celery_wheel.runs.rules.vanishing import Evidence, fate_of

SECOND = 1_000_000
NOW = 1_800_000_000 * SECOND
RUN = RunRecord(run_id(NOW, 0), 0, 0, 1, NOW, state="sent")


def answer(state, kind="run", attempt=1, run=None, around=None, **claim):
    asked = Claim(Ticket(RUN.id, attempt, kind), False, "celery", **claim)
    found = RUN._replace(state=state, worker="other", **run or {})
    return judge(asked, found, Circumstances(NOW, "me", **around or {})).answer


@pytest.mark.parametrize(
    ("mark", "starts_from"),
    [
        (None, {"waiting", "sending", "sent", "untracked"}),
        ("redelivered", {"waiting", "sending", "sent", "untracked", "lost"}),
        ("dead-lettered", {"waiting", "sending", "sent", "untracked", "lost", "failed", "missed"}),
    ],
)
def test_only_the_brokers_marks_let_an_attempt_that_has_ended_start_again(mark, starts_from):
    assert {state for state in RUN_STATES if answer(state, mark=mark) is Answer.START} == starts_from


def test_a_copy_of_a_running_run_waits_for_a_release_and_is_dropped_only_if_a_node_can_stand_in():
    waited = {"has_waited": True, "mark": "redelivered"}

    assert answer("running") is Answer.ASK_AGAIN
    assert answer("running", has_waited=True, around={"holder_is_alive": False}) is Answer.DROP
    assert answer("running", **waited) is Answer.DROP
    assert answer("running", **waited, around={"can_be_resent": False}) is Answer.ASK_AGAIN
    assert answer("running", mark="redelivered", around={"holder_is_alive": False}) is Answer.START


def test_a_run_that_is_withdrawn_late_or_out_of_turn_does_not_start():
    blocked = {"obstacle": "must wait"}

    assert answer("cancelled") is Answer.REVOKE
    assert answer("cancelled", "retry", 2) is Answer.REVOKE
    assert answer("sent", run={"start_by_us": NOW - 1}) is Answer.EXPIRE
    assert answer("sent", run={"start_by_us": NOW}) is Answer.START
    assert answer("sent", around=blocked) is Answer.WAIT_IN_STORE
    assert answer("sent", "retry", around=blocked) is Answer.ASK_AGAIN
    assert answer("sent", attempt=0) is Answer.DROP
    assert answer("running", "retry", 2) is Answer.START


def test_every_verdict_keeps_to_the_table_of_moves_and_a_second_copy_in_one_worker_never_starts():
    flags, marks = (False, True), (None, "redelivered", "dead-lettered")
    cases = itertools.product(
        RUN_STATES, ("run", "retry"), range(3), marks, flags, flags, flags, (None, "wait")
    )
    for state, kind, attempt, mark, is_copy, has_waited, is_alive, obstacle in cases:
        claim = Claim(Ticket(RUN.id, attempt, kind), False, None, mark, is_copy, has_waited)
        around = Circumstances(NOW, "me", is_alive, obstacle=obstacle)
        verdict = judge(claim, RUN._replace(state=state, worker="other"), around)

        assert verdict.move is None or state in verdict.move.sources
        assert (verdict.answer is Answer.START) == (verdict.move not in (None, Move.DEFER, Move.MISS))
        assert not (is_copy and verdict.answer is Answer.START)


def test_different_tasks_with_one_id_and_eta_get_different_runs():
    calls = [("a", b"[1]"), ("a", b"[2]"), ("b", b"[1]"), ("a", b"[1]")]

    assert len({diverted_id(task, "id", 0, NOW, body) for task, body in calls}) == 3


def fate(waited_s=60, was_missing=True, expires_us=None, run=None, **evidence):
    known = Evidence(NOW, 5 * SECOND, 0, is_certain=True, has_claiming_workers=True)._replace(**evidence)
    return fate_of(RUN._replace(sent_us=NOW - waited_s * SECOND, **run or {}), known, was_missing, expires_us)


def test_a_run_that_holds_nothing_back_is_sent_again_only_after_a_possible_loss():
    assert fate(possible_loss_us=NOW) == "sent again"
    assert fate() == "untracked"
    assert fate(was_missing=False) is None
    assert fate(is_certain=False) is None
    assert fate(90_000, is_certain=False) == "untracked"
    assert fate(expires_us=NOW - 1, possible_loss_us=NOW) == "missed"


@pytest.mark.parametrize("run", [{"exclusive": True}, {"workflow_run": RUN.id}])
def test_a_run_that_holds_something_back_is_sent_again_at_growing_intervals_unless_it_may_have_run(run):
    def first_resend_s(resends):
        return next(s for s in range(1000) if fate(s, run=run | {"resends": resends}, is_certain=False))

    assert [first_resend_s(resends) for resends in (0, 1, 2, 30)] == [5, 10, 20, 900]
    assert fate(run=run) == "sent again"
    assert fate(run=run, has_claiming_workers=False) is None
    assert fate(run=run, had_plain_workers=True) == "untracked"
    assert fate(run=run, has_plain_workers=True, possible_loss_us=NOW) == "untracked"
