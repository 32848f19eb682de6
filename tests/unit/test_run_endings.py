"""Tickets, what follows from an ending, and the diagram of a run's states."""

import re
from itertools import product
from pathlib import Path
from typing import get_args

import pytest

from celery_wheel.base.ids import due_of_run, run_id
from celery_wheel.runs.rules.endings import Ending, Standing, after, backoff_us
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.runs.rules.states import MOVES, RUN_STATES, RunState
from celery_wheel.runs.rules.tickets import Ticket, ticket_of

ID = run_id(1_798_761_600_123_456, 7, "seed")
RUNNING = Standing("running", attempt=2, worker="w", started_us=5)
SECOND = 1_000_000


def end(outcome, run=RUNNING, retries=0, acks_late=False, can_be_sent=True, **conditions):
    ending = Ending(ID, outcome, 100, "why", **conditions)
    return after(run, ending, RunPolicy(retries=retries), acks_late, can_be_sent)


def test_the_diagram_in_the_docs_shows_exactly_the_legal_moves():
    text = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    drawn = set(re.findall(r"^ +(\w+) --> (\w+)", text, re.MULTILINE))
    assert drawn == {(source, target) for source, targets in MOVES.items() for target in targets}


def test_no_ending_makes_a_move_that_the_table_lacks():
    outcomes = (*get_args(RunState), "retried", "returned", "abandoned")
    moved = 0
    for state, outcome, retries, acks_late in product(RUN_STATES, outcomes, (0, 1), (False, True)):
        if standing := end(outcome, RUNNING._replace(state=state), retries, acks_late):
            assert standing.state in MOVES[state]
            moved += 1
    assert moved > 100


def test_backoff_doubles_up_to_an_hour_unless_it_began_longer():
    assert [backoff_us(RunPolicy(), n) // SECOND for n in (0, 1, 2, 9, 9999)] == [10, 20, 40, 3600, 3600]
    assert backoff_us(RunPolicy(backoff="2h"), 5) == 7200 * SECOND


@pytest.mark.parametrize("outcome", ["failed", "lost", "abandoned"])
def test_a_retry_is_the_next_attempt_and_the_last_one_leaves_a_replay_all_its_retries(outcome):
    again = end(outcome, retries=1)
    assert again == Standing("waiting", 3, retried=1, next_check_us=100 + 10 * SECOND, error="why")
    last = end(outcome, again._replace(state="running"), retries=1)
    assert (last.state, last.retried) == (outcome.replace("abandoned", "lost"), 0)


def test_acks_late_runs_again_only_after_a_death_and_with_the_same_message():
    assert end("abandoned", RUNNING._replace(retry_attempt=2), acks_late=True)[:5] == (
        "waiting",
        3,
        0,
        3,
        100,
    )
    assert end("failed", acks_late=True).state == "failed"
    assert end("abandoned", acks_late=True, can_be_sent=False).state == "lost"


def test_an_ending_from_another_attempt_or_worker_does_not_count():
    assert end("succeeded", attempt=1) is end("succeeded", worker="other") is None
    assert end("succeeded", RUNNING._replace(state="lost"), attempt=2, worker="w").state == "succeeded"


def test_a_retry_header_is_a_ticket_only_on_that_tasks_next_retry():
    headers = {"wheel_retry": Ticket(ID, 4).for_retry("a:b", 0)}
    ticket = ticket_of(headers, "a:b", 1)
    assert ticket == Ticket(ID, 5, "retry")
    assert ticket_of(headers, "a:b", 0) is ticket_of(headers, "other", 1) is None
    assert ticket.admits("running", 4)
    assert not ticket.admits("running", 5)
    assert not ticket.admits("cancelled", 4)


@pytest.mark.parametrize("header", [None, 7, "", ID, f"{ID}:-1", f"{ID}:{'9' * 20}", "x:0"])
def test_a_malformed_header_is_no_ticket(header):
    assert ticket_of({"wheel_run": header}, "id", 0) is None


def test_an_id_tells_its_due_time():
    assert due_of_run(ID) == 1_798_761_600_123_456
