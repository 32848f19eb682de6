from datetime import datetime, timezone

import kombu
import pytest
from kombu import Exchange, Queue
from kombu.transport import native_delayed_delivery

from celery_wheel import Wheel
from celery_wheel.broker.message import Message
from tests.support import USER, RabbitMQ, drain, wait_for
from tests.support.recording import make_app, record

FAR = datetime(2100, 1, 1, tzinfo=timezone.utc)


@pytest.fixture
def channel(rabbitmq_url, closing):
    return closing(kombu.Connection(rabbitmq_url)).default_channel


@pytest.fixture
def send_between(rabbitmq_url, publisher_for):
    """Sends a message with these options between two plain ones, which must each arrive once."""

    def send(**options):
        app = make_app(rabbitmq_url)
        publisher = publisher_for(app)
        batch = [record(app, 1), record(app, 2, **options), record(app, 3)]
        refused = publisher.send([publisher.prepare(messages) for messages in batch])
        assert publisher.send([publisher.prepare(record(app, 4))]) == {}
        assert [message.args[0] for message in drain(rabbitmq_url)] == [1, 3, 4]
        assert set(refused) <= {1}
        return refused.get(1)

    return send


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"priority": 7, "eta": FAR, "headers": {"at": FAR, "raw": b"\xff", "deep": [{"a": 1.5}]}},
        {"serializer": "pickle", "compression": "bzip2", "delivery_mode": "transient"},
        {"expiration": 500, "message_id": "m", "timestamp": 5, "user_id": USER, "ignored": object()},
    ],
)
def test_a_consumer_gets_what_kombu_would_send(rabbitmq_url, publisher_for, options):
    app = make_app(rabbitmq_url, broker_transport_options={"confirm_publish": True})
    publisher = publisher_for(app)
    app.tasks["echo"].apply_async(("é",), task_id="a", **options)
    assert publisher.send([publisher.prepare(record(app, "é", task_id="a", **options))]) == {}
    theirs, ours = drain(rabbitmq_url)
    assert (ours.properties, ours.raw.body) == (theirs.properties, theirs.raw.body)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exchange": "missing", "routing_key": "a"}, "no exchange 'missing'"),
        ({"queue": Queue("odd", Exchange("odd", "x-unknown"), "odd")}, "x-unknown"),
        ({"user_id": "someone-else"}, "user_id"),
        ({"headers": {"note": "x" * 200_000}}, "headers are over"),
        ({"headers": {"CC": 1}}, "PRECONDITION_FAILED"),
        ({"headers": {"x" * 300: 1}}, "AMQP cannot carry"),
    ],
)
def test_a_bad_message_is_refused_and_its_neighbours_arrive_once(send_between, options, cause):
    assert cause in send_between(**options)


def test_a_queue_with_other_arguments_is_refused(send_between, channel):
    channel.queue_declare("other", durable=True, auto_delete=False, arguments={"x-message-ttl": 1000})
    assert "x-message-ttl" in send_between(queue="other")


def test_a_nack_is_a_refusal(send_between):
    full = Queue("full", queue_arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    assert "full" in send_between(queue=full)


def test_a_queue_without_priorities_is_used_as_it_is(send_between, channel, rabbitmq_url):
    channel.queue_declare("old", durable=True, auto_delete=False)
    assert send_between(queue=Queue("old", Exchange("new", "topic"), "a", max_priority=9), priority=5) is None
    assert len(drain(rabbitmq_url, "old")) == 1


def test_a_message_to_a_forbidden_exchange_is_refused_alone(rabbitmq_server, rabbitmq_url, publisher_for):
    url = rabbitmq_server.create_user(rabbitmq_url, write=r"^(celery|other|amq\.default)$")
    app = make_app(url, task_queues=[Queue("celery"), Queue("other", Exchange("media", "topic"), "#")])
    publisher = publisher_for(app)
    batch = [record(app, n, queue="other" if n == 25 else "celery") for n in range(50)]
    refused = publisher.send([publisher.prepare(messages) for messages in batch])
    assert list(refused) == [25]
    assert "ACCESS_REFUSED" in refused[25]
    assert [message.args[0] for message in drain(rabbitmq_url)] == [*range(25), *range(26, 50)]


def test_a_user_who_may_only_write_can_publish(rabbitmq_server, rabbitmq_url, publisher_for, channel):
    Queue("celery", Exchange("media", "topic"), "#").declare(channel=channel)
    url = rabbitmq_server.create_user(rabbitmq_url, configure="^$", read="^$", write="^media$")
    app = make_app(url, task_queues=[Queue("celery", Exchange("media", "topic"), "#", no_declare=True)])
    publisher = publisher_for(app)
    assert publisher.send([publisher.prepare(record(app))]) == {}
    assert len(drain(rabbitmq_url)) == 1


def test_a_message_that_closes_the_channel_unforeseen_loses_no_other(rabbitmq_url, publisher_for):
    app = make_app(rabbitmq_url)
    publisher = publisher_for(app)
    batch = [record(app, n, expiration=-1 if n == 2 else None) for n in range(5)]
    assert list(publisher.send([publisher.prepare(messages) for messages in batch])) == [2]
    assert {message.args[0] for message in drain(rabbitmq_url)} == {0, 1, 3, 4}


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({}, "classic"),
        ({"task_default_queue_type": "quorum"}, "quorum"),
        ({"task_queues": [Queue("celery", queue_arguments={"x-queue-type": "quorum"})]}, "quorum"),
    ],
)
def test_a_pool_gets_the_apps_type_of_queue_where_the_default_is_quorum(
    rabbitmq_server, publisher_for, sqlite_url, settings, kind
):
    url = rabbitmq_server.create_vhost(default_queue_type="quorum")
    app = make_app(url, wheel_url=sqlite_url, wheel_pools={"quick": {"tasks": ["echo"]}}, **settings)
    Wheel(app)
    publisher = publisher_for(app)
    assert publisher.send([publisher.prepare(record(app))]) == {}
    (queue,) = rabbitmq_server.api("GET", f"queues/{url.rpartition('/')[2]}")
    assert queue["type"] == kind
    assert len(drain(url, queue["name"])) == 1
    rabbitmq_server.delete_vhost(url)


def test_a_plain_producer_with_priorities_can_declare_a_pools_queue(
    rabbitmq_url, publisher_for, sqlite_url, closing
):
    app = make_app(rabbitmq_url, wheel_url=sqlite_url, wheel_pools={"quick": {"tasks": ["echo"]}})
    Wheel(app)
    publisher, (message,) = publisher_for(app), record(app)
    assert publisher.send([publisher.prepare([message])]) == {}
    closing(make_app(rabbitmq_url, task_queue_max_priority=9)).send_task("echo", queue=message.queue)
    arrived = []
    wait_for(lambda: arrived.extend(drain(rabbitmq_url, message.queue)) or len(arrived) == 2)


def test_a_deleted_queue_or_exchange_is_declared_again(rabbitmq_url, publisher_for, channel):
    app = make_app(rabbitmq_url, task_queues=[Queue("celery", Exchange("media", "topic"), "a")])
    publisher = publisher_for(app)
    encoded_runs = [publisher.prepare(record(app, n)) for n in range(3)]
    publisher.warm(encoded_runs)
    for delete in (lambda: channel.queue_delete("celery"), lambda: channel.exchange_delete("media")):
        delete()
        assert publisher.send(encoded_runs) == {}
        assert [message.args[0] for message in drain(rabbitmq_url)] == [0, 1, 2]


def test_a_stored_message_declares_its_queue_as_the_app_now_does(rabbitmq_url, publisher_for, channel):
    old = record(make_app(rabbitmq_url))
    queue = Queue("celery", Exchange("celery"), "celery", message_ttl=600)
    queue.declare(channel=channel)
    publisher = publisher_for(make_app(rabbitmq_url, task_queues=[queue]))
    assert publisher.send([publisher.prepare(old)]) == {}


def test_an_expiry_beyond_rabbitmqs_limit_is_left_to_the_worker(rabbitmq_url, publisher_for):
    app = make_app(rabbitmq_url)
    publisher = publisher_for(app)
    assert publisher.send([publisher.prepare(record(app, expires=FAR))]) == {}
    (message,) = drain(rabbitmq_url)
    assert message.headers["expires"] == FAR.isoformat()


def test_a_natively_delayed_delivery_is_relayed_straight_to_its_queue(rabbitmq_url, publisher_for, channel):
    queue = Queue("celery", Exchange("tasks", "topic"), "go", queue_arguments={"x-queue-type": "quorum"})
    queue.declare(channel=channel)
    app = make_app(rabbitmq_url, task_queues=[queue])
    with app.connection_for_write() as connection:
        native_delayed_delivery.declare_native_delayed_delivery_exchanges_and_queues(connection, "classic")
        native_delayed_delivery.bind_queue_to_native_delayed_delivery_exchange(connection, queue)
    publisher = publisher_for(app)
    assert publisher.send([publisher.prepare(record(app, 1, countdown=1))]) == {}
    (delivery,) = wait_for(lambda: drain(rabbitmq_url))
    assert "x-death" in delivery.headers
    assert publisher.send([publisher.prepare([Message.from_delivery(delivery.raw, app)])]) == {}
    (relayed,) = drain(rabbitmq_url)
    assert (relayed.id, relayed.raw.delivery_info["routing_key"]) == (delivery.id, "celery")
    assert not [name for name in relayed.headers if "death" in name]


@pytest.mark.soak
def test_queues_are_declared_again_after_an_empty_restart(publisher_for, closing):
    server = closing(RabbitMQ({"max_message_size": 200_000}))
    app = make_app(server.url)
    publisher = publisher_for(app)
    encoded_runs = [publisher.prepare(record(app, argument)) for argument in (1, "x" * 300_000, 2)]
    publisher.warm(encoded_runs)
    server.restart(wipe=True)
    assert list(publisher.send(encoded_runs)) == [1]
    assert [message.args[0] for message in drain(server.url)] == [1, 2]
