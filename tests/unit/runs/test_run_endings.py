"""Tickets, and what an ending or a replay makes of a run."""

from itertools import product
from typing import get_args

import pytest

from celery_wheel.base.ids import due_of_run, run_id
from celery_wheel.runs.rules.endings import MOST_DEATHS, Ending, after, backoff_us, replayed
from celery_wheel.runs.rules.moves import MOVES
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RUN_STATES, RunState
from celery_wheel.runs.rules.tickets import Ticket, ticket_of

ID = run_id(1_798_761_600_123_456, 7, "seed")
WAITING = RunRecord(ID, partition=7, rank=2, attempt=2, due_us=1)
RUNNING = WAITING._replace(state="running", worker="w", sent_us=3, started_us=5, start_by_us=9)
SECOND = 1_000_000


def end(outcome, run=RUNNING, retries=0, can_be_sent=True, **conditions):
    return after(run, Ending(ID, outcome, 100, "why", **conditions), RunPolicy(retries=retries), can_be_sent)


def test_no_ending_makes_a_move_that_the_table_lacks():
    outcomes = (*get_args(RunState), "retried", "returned", "abandoned")
    reporters = ({}, {"attempt": 2, "worker": "w"}, {"attempt": 1, "worker": "other"})
    moved = 0
    for state, outcome, retries, late, by in product(RUN_STATES, outcomes, (0, 1), (False, True), reporters):
        if run := end(outcome, RUNNING._replace(state=state, acks_late=late), retries, **by):
            assert run.state in MOVES[state]
            moved += 1
    assert moved > 100


def test_backoff_doubles_up_to_an_hour_unless_it_began_longer():
    assert [backoff_us(RunPolicy(), n) // SECOND for n in (0, 1, 2, 9, 9999)] == [10, 20, 40, 3600, 3600]
    assert backoff_us(RunPolicy(backoff="2h"), 5) == 7200 * SECOND


@pytest.mark.parametrize("outcome", ["failed", "lost", "abandoned"])
def test_a_retry_is_the_next_attempt_and_the_last_one_leaves_a_replay_all_its_retries(outcome):
    again = end(outcome, retries=1)
    assert again == WAITING._replace(attempt=3, retried=1, next_check_us=100 + 10 * SECOND, error="why")
    last = end(outcome, again._replace(state="running"), retries=1)
    assert (last.state, last.retried) == (outcome.replace("abandoned", "lost"), 0)


def test_acks_late_runs_again_only_after_a_death_and_with_the_same_message():
    late = RUNNING._replace(acks_late=True)
    again = end("abandoned", late._replace(retry_attempt=2))
    assert (again.state, again.attempt, again.retried, again.retry_attempt) == ("waiting", 3, 0, 3)
    assert end("failed", late).state == "failed"
    assert end("abandoned", late, can_be_sent=False).state == "lost"


@pytest.mark.parametrize("outcome", ["returned", "abandoned"])
def test_repeats_after_deaths_are_bounded(outcome):
    run, states = RUNNING._replace(acks_late=True), []
    while (run := end(outcome, run._replace(state="running"), by_death=True)).state != "lost":
        states.append(run.state)
    assert len(states) == MOST_DEATHS


def test_a_message_that_is_given_back_keeps_its_attempt_and_is_sent_again_only_if_its_copy_was_dropped():
    assert end("returned", retries=1) == RUNNING._replace(state="sent", worker=None, started_us=None)
    dropped = end("returned", RUNNING._replace(redelivered=True))
    assert (dropped.state, dropped.attempt, dropped.next_check_us) == ("waiting", 2, 100)


def test_a_failure_from_another_attempt_or_worker_does_not_count():
    assert end("failed", attempt=1) is end("failed", worker="other") is None


def test_a_late_success_ends_the_run_unless_more_was_asked_for_since():
    late = {"attempt": 1, "worker": "silent"}
    for state in ("waiting", "sent", "running", "lost", "failed"):
        assert end("succeeded", RUNNING._replace(state=state), **late).state == "succeeded"
    for since in ({"state": "cancelled"}, {"replayed_attempt": 2}, {"own_retry_attempt": 2}):
        assert end("succeeded", RUNNING._replace(**since), **late) is None


def test_a_task_that_is_cancelled_counts_as_executing_until_its_worker_reports():
    cancelled = end("cancelled")
    assert cancelled.stopping_until_us > 100
    assert end("succeeded", cancelled, attempt=2, worker="w") == cancelled._replace(stopping_until_us=None)
    assert end("cancelled", WAITING).stopping_until_us is None


def test_a_replay_is_due_now_and_has_no_deadline_but_a_step_waits_out_its_wait():
    cancelled = end("cancelled", WAITING._replace(due_us=500, start_by_us=600))
    assert (replayed(cancelled, 200).next_check_us, replayed(cancelled, 200).start_by_us) == (200, None)
    assert replayed(cancelled._replace(workflow_run=ID), 200).next_check_us == 500


def test_a_retry_header_is_a_ticket_only_on_that_tasks_next_retry():
    headers = {"wheel_retry": Ticket(ID, 4).for_retry("a:b", 0)}
    ticket = ticket_of(headers, "a:b", 1)
    assert ticket == Ticket(ID, 5, "retry")
    assert ticket_of(headers, "a:b", 0) is ticket_of(headers, "other", 1) is None
    assert ticket.overtakes(RUNNING._replace(attempt=4))
    assert not ticket.overtakes(RUNNING._replace(attempt=5))
    assert not ticket.overtakes(RUNNING._replace(attempt=4, state="cancelled"))


@pytest.mark.parametrize("header", [None, 7, "", ID, f"{ID}:-1", f"{ID}:{'9' * 20}", "x:0"])
def test_a_malformed_header_is_no_ticket(header):
    assert ticket_of({"wheel_run": header}, "id", 0) is None


def test_an_id_tells_its_due_time():
    assert due_of_run(ID) == 1_798_761_600_123_456
