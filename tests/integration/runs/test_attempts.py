"""Attempts on each database, where reports come late or out of order."""

from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.tickets import Claim, Ticket
from celery_wheel.runs.sql import claims
from celery_wheel.workflows.sql import lifecycle


def end(wheel, *endings):
    wheel.in_store(lifecycle.end, endings, wheel.database.now_us())


def outline(wheel, run):
    return [(one.number, one.worker, one.state, one.trace_id) for one in wheel.runs.attempts(run.id)]


def test_runs_that_are_claimed_and_fail_together_each_keep_their_own(wheel):
    runs, traces = [wheel.delay(wheel.echo.s(), retries=1) for _ in range(3)], ["a" * 32, None, "c" * 32]
    asked = [Claim(Ticket(run.id, 0), False, None, trace_id=id) for run, id in zip(runs, traces, strict=True)]
    assert wheel.in_store(claims.take_plain, asked, "w") == []
    failures = [Ending(run.id, "failed", 1, "No.", 0, "w", traceback=f"é {run.id}") for run in runs]
    # A worker that lost the answer to its write repeats it.
    end(wheel, *failures)
    end(wheel, *failures)

    for run, trace_id in zip(runs, traces, strict=True):
        (attempt,) = wheel.runs.attempts(run.id)
        assert (attempt.trace_id, attempt.traceback) == (trace_id, f"é {run.id}")
        assert attempt.started_at is not None


def test_a_worker_that_was_taken_for_dead_succeeds_after_all(local):
    run = local.delay(local.echo.s(), retries=1)
    assert local.claim(run)
    death = Ending(run.id, "abandoned", 1, "It died.", 0, "w", ["running"], by_death=True)
    end(local, death)
    assert outline(local, run) == [(0, "w", "lost", None)]

    end(local, Ending(run.id, "succeeded", 2, None, 0, "w"))
    end(local, death)
    assert outline(local, run) == [(0, "w", "succeeded", None)]
    assert local.runs.attempts(run.id)[0].error is None


def test_a_message_that_the_broker_gives_to_another_worker_keeps_its_number(local):
    run = local.delay(local.echo.s())
    for worker in ("dead", "other"):
        again = Claim(Ticket(run.id, 0), True, None, "redelivered", trace_id="a" * 32)
        local.in_store(claims.settle, [again], worker)
    assert outline(local, run) == [(0, "dead", "lost", "a" * 32), (0, "other", "running", "a" * 32)]
