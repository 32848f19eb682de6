"""Our own encoding for each broker, against the quickest plain way of publishing the same messages.

Both sides start from finished messages, and end when the broker has confirmed them all. Whatever a side can
do before the due time is left out, as it is in a burst.
"""

import json
import time
from base64 import b64encode
from contextlib import closing
from functools import partial
from uuid import uuid4

import amqp

from benchmarks.harness.turns import medians_by_turns
from celery_wheel.broker.publisher import Publisher
from celery_wheel.broker.queues import asking, queue_depth
from tests.support.recording import make_app, record

# As many as a node hands over at once.
BATCH = 2500


def run(bench):
    count, turns = bench.size(10_000, quick=100), bench.size(3, quick=1)
    cases = {
        "RabbitMQ, confirmed": ("rabbitmq", 0, "py-amqp, confirms overlapped", through_py_amqp),
        "Redis": ("redis", 0, "redis-py, many values to an LPUSH", through_redis_py),
        "Redis, 10 KB each": ("redis", 10_000, "redis-py, many values to an LPUSH", through_redis_py),
    }
    for label, (kind, argument_bytes, peer, plain_way) in bench.cases(cases).items():
        bench.warm_up(kind)
        (message,) = record(make_app(), "x" * argument_bytes)
        messages = [message.with_headers(number=str(number)) for number in range(count)]
        ours, plain = medians_by_turns(partial(measure, bench, kind, messages), (our_way, plain_way), turns)
        bench.record(f"{count:,} to {label}", ours, "ms", peers={peer: plain}, note=f"median of {turns}")


def measure(bench, kind, messages, way):
    """Milliseconds until the broker has all the messages."""
    with bench.trial(), make_app(bench.broker(kind)) as app:
        publisher = bench.enter(closing(Publisher(app)))
        publisher.warm([publisher.prepare(messages[:1])])
        with asking(app) as connection:
            send = way(publisher, connection.default_channel, messages)
            began_s = time.perf_counter()
            for start in range(0, len(messages), BATCH):
                send(slice(start, start + BATCH))
            taken_s = time.perf_counter() - began_s
            assert queue_depth(connection, "celery") == len(messages)
    return taken_s * 1000


def our_way(publisher, _channel, messages):
    encoded_runs = [publisher.prepare([message]) for message in messages]
    return lambda part: publisher.send(encoded_runs[part])


def through_py_amqp(_publisher, channel, messages):
    ready = [
        amqp.Message(
            one.body, content_type=one.content_type, application_headers=one.headers, **one.properties
        )
        for one in messages
    ]
    confirmed = [0]
    channel.events["basic_ack"].add(lambda tag, _multiple: confirmed.append(tag))
    channel.confirm_select()

    def send(part):
        for message in ready[part]:
            channel.basic_publish(message, routing_key="celery", mandatory=True)
        while confirmed[-1] < min(part.stop, len(ready)):
            channel.connection.drain_events()

    return send


def through_redis_py(_publisher, channel, messages):
    ready = [(b64encode(one.body).decode(), one.headers, one.properties) for one in messages]

    def send(part):
        values = [
            json.dumps(
                {"body": body, "headers": headers, "properties": properties | {"delivery_tag": str(uuid4())}}
            )
            for body, headers, properties in ready[part]
        ]
        channel.client.lpush("celery", *values)

    return send
