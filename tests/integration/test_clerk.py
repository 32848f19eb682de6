"""The batching of a worker's claims. The test stands in for the thread."""

import contextlib

import pytest
from celery import Celery

from celery_wheel import Wheel
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.runs.sql.claims import Claim
from celery_wheel.worker import clerk


@pytest.mark.parametrize(("runtime_s", "sizes"), [(0.0001, [2, 2]), (0.01, [2, 1, 1])])
def test_slots_wait_to_share_a_claim_only_while_their_tasks_are_instant(
    closing, monkeypatch, sqlite_url, runtime_s, sizes
):
    monkeypatch.setattr(clerk, "_GATHER_S", 3600)
    app = closing(Celery(broker="memory://", set_as_current=False))
    app.conf.wheel_url = sqlite_url
    wheel, written = Wheel(app), []
    database = closing(contextlib.closing(wheel.context.store.databases[0]))
    claimer = clerk.Claimer(database, "worker", lambda _, asked, refusals: written.append(len(asked)))
    claimer.last_runtime_s = runtime_s

    for count in (2, 1, 1):
        runs = [wheel.delay(app.signature("work")) for _ in range(count)]
        claimer.waiting += [Claim(Ticket(run.id, 0), False, "celery") for run in runs]
        claimer.step()

    assert written == sizes
    assert len(wheel.runs.list(state="running")) == 4
