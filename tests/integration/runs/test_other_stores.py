"""A worker tells a run that its store has erased from one that another store has sent."""

from kombu import Message

from celery_wheel.base.ids import run_id
from celery_wheel.base.origin import origin_of
from celery_wheel.runs.rules.tickets import Answer, ticket_of
from celery_wheel.worker.delivery import Delivery
from celery_wheel.worker.tracking.tracker import Tracker
from tests.support.recording import record


def test_only_this_stores_missing_run_is_refused(client, sqlite_url):
    wheel = client(sqlite_url)
    wheel.schedules.put("namesake", "echo", "1d")
    tracker, (sent,) = Tracker(wheel.context, "worker"), record(wheel.app)

    def answers(origin):
        headers = sent.headers | {"wheel_run": f"{run_id(5, 0)}:0", "periodic_task_name": "namesake"}
        headers["wheel_origin"] = origin
        message = Message(
            sent.body,
            content_type=sent.content_type,
            headers=headers,
            delivery_info={"routing_key": "celery"},
        )
        # Read as it is before the worker has reached its store, and so knows its own origin.
        delivery = Delivery(ticket_of(headers, "id", 0), message, wheel.echo, "id", None, tracker.report)
        while delivery.verdict is None or delivery.verdict.answer is Answer.ASK_AGAIN:
            delivery.verdict = None
            tracker.ask([delivery])
            tracker.claim_writers[0].step()
        return delivery.verdict.answer

    assert answers(wheel.context.origin) is Answer.DROP
    assert answers(origin_of(wheel.context.store.id, "an app that shares the store")) is Answer.DROP
    assert answers(origin_of("another store", "another app")) is Answer.START
    assert [(run.state, run.schedule) for run in wheel.runs.list()] == [("running", None)]
