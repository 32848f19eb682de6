"""What holds on every broker."""

import time
from datetime import datetime, timedelta, timezone
from uuid import uuid4

import pytest
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_wheel.base.errors import BrokerError, InvalidError
from celery_wheel.broker.links.link import Postponed
from celery_wheel.broker.message import Message
from tests.support import PASSWORD, USER, Redis, drain, free_port, wait_for
from tests.support.recording import make_app, record

TOPIC = Exchange("media", "topic")


def encode(publisher, app, numbers, **options):
    return [publisher.prepare(record(app, number, **options)) for number in numbers]


def numbers_in(url, queue="celery", **options):
    return [message.args[0] for message in drain(url, queue, **options)]


def test_a_burst_arrives_whole_and_in_order(broker_url, publisher_for):
    app = make_app(broker_url)
    publisher = publisher_for(app)
    (message,) = record(app)
    burst = [publisher.prepare([message.with_headers(number=number)]) for number in range(1100)]
    publisher.warm(burst)
    assert drain(broker_url) == []
    assert publisher.send(burst) == {}
    assert [message.headers["number"] for message in drain(broker_url)] == list(range(1100))


def test_a_large_body_arrives(broker_url, publisher_for):
    app = make_app(broker_url)
    publisher = publisher_for(app)
    assert publisher.send(encode(publisher, app, [1, "é" * 500_000, 2])) == {}
    assert numbers_in(broker_url) == [1, "é" * 500_000, 2]


def test_the_time_to_live_counts_from_sending(broker_url, publisher_for, monkeypatch):
    app = make_app(broker_url)
    publisher = publisher_for(app)
    prepared = encode(publisher, app, [1], expires=7200)
    later_ns = time.time_ns() + 3600 * 10**9
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: later_ns)
        publisher.send(prepared)
    (message,) = drain(broker_url)
    assert 3_500_000 < int(message.properties["expiration"]) <= 3_600_001


def test_an_unroutable_message_is_refused_alone(broker_url, publisher_for):
    app = make_app(broker_url, task_queues=[Queue("celery", TOPIC, "video.*")], task_send_sent_event=True)
    publisher = publisher_for(app)
    keys = ["video.a", "audio.a", "video.b", "audio.a"]
    refused = publisher.send([publisher.prepare(record(app, key, routing_key=key)) for key in keys])
    assert list(refused) == [1, 3]
    assert "'audio.a': no queue is bound" in refused[1]
    assert numbers_in(broker_url) == ["video.a", "video.b"]


def test_a_broadcast_reaches_every_listener(broker_url, publisher_for, watch):
    app = make_app(broker_url, task_queues=[Broadcast("all")], task_routes={"echo": {"queue": "all"}})
    watchers = [watch(broker_url, Broadcast("all", routing_key="celery")) for _ in range(2)]
    publisher = publisher_for(app)

    def heard_by_all():
        assert publisher.send(encode(publisher, app, [7])) == {}
        return all(watcher.messages for watcher in watchers)

    # On Redis a watcher subscribes a moment after it has started.
    wait_for(heard_by_all)
    assert [watcher.messages[0].args for watcher in watchers] == [[7], [7]]


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"serializer": "pickle"}, {"priority": 6}])
@pytest.mark.parametrize("protocol", [1, 2])
def test_a_delivery_is_relayed_unchanged(broker_url, publisher_for, options, protocol):
    app = make_app(broker_url, task_protocol=protocol)
    eta = datetime.now(timezone.utc) + timedelta(days=1)
    result = app.tasks["echo"].apply_async(
        ["é"], eta=eta, headers={"at": eta.replace(microsecond=0)}, **options
    )
    (first,) = wait_for(lambda: drain(broker_url))
    first.raw.accept = {first.raw.content_type}
    message = Message.from_bytes(Message.from_delivery(first.raw, app).to_bytes())
    assert (message.task_id, message.queue) == (result.id, "celery")
    assert message.eta_us == pytest.approx(eta.timestamp() * 1e6, abs=1)
    publisher = publisher_for(app)
    assert publisher.send([publisher.prepare([message])]) == {}
    (second,) = drain(broker_url)
    assert second.raw.body == first.raw.body
    assert second.properties | {"delivery_tag": 0} == first.properties | {"delivery_tag": 0}
    assert second.headers == first.headers


def test_a_delivery_returns_only_to_the_queue_that_it_came_from(broker_url, publisher_for):
    app = make_app(broker_url, task_queues=[Queue("celery", TOPIC, "video.*"), Queue("audit", TOPIC, "#")])
    publisher = publisher_for(app)
    publisher.warm(encode(publisher, app, [0], queue="audit"))
    app.send_task("echo", [1], routing_key="video.a")
    (delivery,) = wait_for(lambda: drain(broker_url))
    with pytest.raises(InvalidError, match="exactly one"):
        Message.from_delivery(delivery.raw, app)
    app.amqp.queues.select(["celery"])
    publisher.send([publisher.prepare([Message.from_delivery(delivery.raw, app)])])
    assert (numbers_in(broker_url), numbers_in(broker_url, "audit")) == ([1], [1])


@pytest.mark.parametrize("fault", ["cut", "freeze"])
def test_a_failed_broker_raises_and_the_same_messages_go_later(broker_url, publisher_for, proxy, fault):
    link = proxy(broker_url)
    app = make_app(link.url, broker_connection_timeout=0.4)
    publisher = publisher_for(app, timeout_s=0.4)
    prepared = encode(publisher, app, [1, 2])
    # A healthy broker on a busy machine can take longer than that.
    wait_for(lambda: publisher.warm(prepared) is None, ignore=BrokerError)
    getattr(link, fault)()
    for call in (lambda: publisher.send(prepared), publisher.ping):
        with pytest.raises(BrokerError, match=str(link.port)) as caught:
            call()
        assert PASSWORD not in str(caught.value)
    link.cut()
    link.heal()
    wait_for(lambda: publisher.send(prepared) == {}, ignore=BrokerError)
    assert numbers_in(broker_url)[-2:] == [1, 2]


def test_a_connection_dropped_while_idle_costs_no_error(broker_url, publisher_for, proxy):
    link = proxy(broker_url)
    app = make_app(link.url)
    publisher = publisher_for(app)
    publisher.ping()
    link.cut()
    link.heal()
    assert publisher.send(encode(publisher, app, [1])) == {}
    assert numbers_in(broker_url) == [1]


def test_the_next_failover_url_is_tried(broker_url, publisher_for):
    app = make_app(f"{broker_url.partition(':')[0]}://127.0.0.1:{free_port()};{broker_url}")
    publisher = publisher_for(app)
    assert publisher.send(encode(publisher, app, [1])) == {}
    assert numbers_in(broker_url) == [1]


def test_a_wrong_password_is_not_repeated(rabbitmq_url, publisher_for, closing):
    redis = closing(Redis({"requirepass": PASSWORD}))
    for url in (redis.url, rabbitmq_url):
        with pytest.raises(BrokerError) as caught:
            publisher_for(make_app(url.replace(PASSWORD, f"not-{USER}s"))).ping()
        assert f"not-{USER}s" not in str(caught.value)
        assert caught.value.__cause__ is None


@pytest.mark.parametrize("url", ["memory://", "filesystem://"])
def test_other_transports_get_what_celery_would_send(url, publisher_for, tmp_path):
    folders = {
        "data_folder_in": tmp_path,
        "data_folder_out": tmp_path,
        "control_folder": tmp_path / "control",
    }
    options = {name: str(folder) for name, folder in folders.items()}
    queue = uuid4().hex
    app = make_app(url, broker_transport_options=options, task_default_queue=queue, task_compression="zlib")
    publisher = publisher_for(app)
    publisher.ping()
    app.tasks["echo"].apply_async((1,), task_id="a", priority=3)
    assert publisher.send(encode(publisher, app, [1], task_id="a", priority=3)) == {}
    theirs, ours = drain(url, queue, **options)
    assert ours.args == theirs.args
    assert ours.headers == theirs.headers
    assert ours.properties | {"delivery_tag": 0} == theirs.properties | {"delivery_tag": 0}


@pytest.mark.parametrize("scheme", ["sentinel", "redis", "amqp"])
def test_no_password_of_a_list_of_urls_is_shown(scheme, publisher_for):
    urls = ";".join(f"{scheme}://:{PASSWORD}{n}@127.0.0.1:{free_port()}" for n in range(2))
    with pytest.raises(BrokerError) as caught:
        publisher_for(make_app(urls, broker_transport_options={"master_name": "main"})).ping()
    assert PASSWORD not in str(caught.value)


def test_another_transport_that_fails_midway_is_not_sent_the_first_messages_again(publisher_for, closing):
    server, queue = closing(Redis()), "celery"
    # With this option Redis is served as any other transport is.
    app = make_app(server.url, broker_transport_options={"body_encoding": None})
    publisher = publisher_for(app)
    first, second, third = encode(publisher, app, [1, 2, 3])

    class Fatal(list):
        def __iter__(self):
            if server.running and server.client().llen(queue):
                server.kill()
            return super().__iter__()

    unsent = publisher.send([first, second._replace(messages=Fatal(second.messages)), third])
    assert {index: type(reason) for index, reason in unsent.items()} == {1: Postponed, 2: Postponed}
    with pytest.raises(BrokerError):
        publisher.send([second, third])
