"""Telling a sent run that has left its queue from one that waits in it."""

import contextlib

from celery import Celery

from celery_wheel import Wheel
from celery_wheel.base.instants import SECOND_US, to_us
from celery_wheel.node.maintenance.lost_messages import LostMessageFinder
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.runs.sql import claims, firing, sweeping


def test_a_run_behind_one_that_was_claimed_before_its_sending_was_recorded_is_not_taken_for_gone(
    closing, sqlite_url, redis_url
):
    app = closing(Celery(broker=redis_url, set_as_current=False))
    app.conf.wheel_url = sqlite_url
    wheel = Wheel(app)
    gone, claimed, behind = (wheel.delay(app.signature("work")).id for _ in range(3))
    app.send_task("work")
    database = wheel.context.store.databases[0]
    closing(contextlib.closing(database))
    now_us = database.now_us()
    with database.connect() as connection:
        firing.mark_sending(connection, [gone, claimed, behind], now_us)
        claims.take_free(connection, database, [claims.Claim(Ticket(claimed, 0), False, "celery")], "worker")
        started_us = to_us(wheel.runs.get(claimed).started_at)
        for id, sent_us in ((gone, started_us - 60 * SECOND_US), (behind, started_us - 1000)):
            firing.record(connection, [id], 0, state="sent", queue="celery", sent_us=sent_us)

    searcher = LostMessageFinder(app, database, lambda: "store")
    for _ in range(2):
        searcher.search(database.execute(lambda connection: sweeping.survey(connection, database, now_us, 0)))

    assert [wheel.runs.get(id).state for id in (gone, behind)] == ["untracked", "sent"]
