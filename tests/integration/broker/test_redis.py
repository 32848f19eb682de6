import json
import re
from datetime import datetime, timezone
from uuid import UUID

import pytest
from celery import chord, group
from kombu import Exchange, Queue, binding

from celery_wheel.broker.message import Message
from celery_wheel.broker.recorder import Recorder
from tests.support import drain, wait_for
from tests.support.recording import make_app, record

TOPIC = Exchange("media", "topic")
FAR = datetime(2100, 1, 1, tzinfo=timezone.utc)


def contents(client):
    """Every key, less what differs between any two sends."""
    found = {}
    for key in client.scan_iter():
        if client.type(key) == b"list":
            values = client.lrange(key, 0, -1)
            values = [re.sub(rb'("(?:delivery_tag|expiration)": )"[0-9a-f-]+"', rb"\1", v) for v in values]
            found[key] = values, client.pttl(key) > 0
        elif client.type(key) == b"set":
            found[key] = client.smembers(key)
    return found


@pytest.mark.parametrize(
    "transport", [{}, {"global_keyprefix": "app:", "sep": ":", "priority_steps": [0, 1, 2, 5]}]
)
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"task_protocol": 1}, {"expires": FAR}),
        ({}, {"priority": 4, "eta": FAR, "expires": FAR, "colour": "red"}),
        ({}, {"priority": 200, "queue": "né", "headers": {"at": FAR, "raw": b"\xff", "u": UUID(int=1)}}),
        ({}, {"serializer": "pickle", "compression": "bzip2", "delivery_mode": "transient", "expiration": 5}),
        ({"task_queues": [Queue("celery", TOPIC, "a.*")]}, {"routing_key": "a.b"}),
        (
            {"task_queues": [Queue("celery", [binding(TOPIC, "a")])]},
            {"exchange": "media", "routing_key": "a"},
        ),
        ({"task_queues": [Queue("celery", queue_arguments={"x-expires": 600_000})]}, {}),
    ],
)
def test_redis_holds_the_bytes_that_kombu_would_write(
    redis_server, publisher_for, transport, settings, options
):
    app = make_app(redis_server.url, broker_transport_options=transport, **settings)
    client, publisher = redis_server.client(), publisher_for(app)
    for id in "ab":
        app.tasks["echo"].apply_async(("é",), task_id=id, **options)
    theirs = contents(client)
    client.flushall()
    stored = [message.to_bytes() for id in "ab" for message in record(app, "é", task_id=id, **options)]
    assert publisher.send([publisher.prepare([Message.from_bytes(each)]) for each in stored]) == {}
    assert contents(client) == theirs
    assert any(isinstance(value, tuple) for value in theirs.values())


def test_events_are_published_where_kombu_publishes_them(redis_server, publisher_for):
    app = make_app(
        redis_server.url, task_send_sent_event=True, broker_transport_options={"global_keyprefix": "app:"}
    )
    listener = redis_server.client().pubsub()
    listener.psubscribe("*")
    wait_for(listener.get_message)
    publisher = publisher_for(app)
    app.tasks["echo"].delay()
    assert publisher.send([publisher.prepare(record(app))]) == {}
    theirs, ours = wait_for(listener.get_message), wait_for(listener.get_message)
    assert ours["channel"] == theirs["channel"]
    assert json.loads(ours["data"])["headers"] == json.loads(theirs["data"])["headers"]


def test_a_message_sent_twice_has_two_delivery_tags(redis_url, publisher_for):
    app = make_app(redis_url)
    publisher = publisher_for(app)
    encoded = publisher.prepare(record(app))
    publisher.send([encoded, encoded])
    publisher.close()
    publisher.send([encoded])
    assert len({UUID(message.raw.delivery_tag) for message in drain(redis_url)}) == 3


@pytest.mark.parametrize("declared", [False, True])
def test_a_key_of_the_wrong_type_refuses_only_its_own_messages(redis_server, publisher_for, declared):
    app = make_app(redis_server.url)
    publisher = publisher_for(app)
    encoded_runs = [publisher.prepare(record(app, queue=queue)) for queue in ("celery", "taken", "celery")]
    if declared:
        publisher.warm(encoded_runs)
    redis_server.client().set("taken", "text")
    refused = publisher.send(encoded_runs)
    assert list(refused) == [1]
    assert "WRONGTYPE" in refused[1]
    assert len(drain(redis_server.url)) == 2


def test_bindings_are_made_again_after_an_empty_restart(redis_server, publisher_for):
    app = make_app(redis_server.url, task_queues=[Queue("celery", TOPIC, "a")])
    publisher = publisher_for(app)
    encoded_runs = [publisher.prepare(record(app))]
    publisher.send(encoded_runs)
    redis_server.restart(wipe=True)
    assert publisher.send(encoded_runs) == {}
    assert len(drain(redis_server.url)) == 1


@pytest.mark.parametrize("follow", [False, True])
def test_results_are_subscribed_to_only_if_followed(redis_server, closing, follow):
    app = closing(make_app(redis_server.url, result_backend=redis_server.url))
    echo, recorder, client = app.tasks["echo"], Recorder(app, follow_results=follow), redis_server.client()
    with recorder.record() as messages:
        for canvas in (echo.s(), group(echo.s(), echo.s()), chord([echo.s()], echo.s())):
            canvas.apply_async(producer=recorder.producer)
    assert not any(message.headers["ignore_result"] for message in messages)
    if follow:
        wait_for(lambda: "cmdstat_subscribe" in client.info("commandstats"))
        # Or the pending results would try to unsubscribe at exit, from a server that has gone.
        app.backend.result_consumer.subscribed_to.clear()
    else:
        assert app.backend.result_consumer._pubsub is None
        assert not [name for name in client.info("commandstats") if "subscribe" in name]


def test_a_direct_send_in_an_unfollowed_block_keeps_its_result(redis_server, closing):
    app = closing(make_app(redis_server.url, result_backend=redis_server.url))
    with Recorder(app, follow_results=False).record():
        result = app.tasks["echo"].delay()
        app.backend.mark_as_done(result.id, 7)
        assert result.get(timeout=30) == 7
