"""The batched intake on Redis, beside what kombu itself does with the same queues."""

import random
import socket
from contextlib import suppress
from datetime import datetime, timezone

import pytest
from kombu import Connection, Consumer, Exchange, Queue
from kombu.utils.scheduling import round_robin_cycle

from celery_wheel.compat.intake.gate import Ask
from celery_wheel.compat.intake.redis_gate import RedisGate, allows_scripts
from celery_wheel.compat.intake.redis_pipeline import Pipeline
from tests.support import PASSWORD, wait_for
from tests.support.servers.brokers import Sentinel

QUEUES = ("c", 'b","","é', "a")
MANY_OPTIONS = {
    "global_keyprefix": "shop:",
    "sep": "|",
    "priority_steps": [0, 1, 5],
    "unacked_key": "held",
    "unacked_index_key": "held_index",
    "max_connections": 1,
    "health_check_interval": 1,
    "retry_on_timeout": True,
    "socket_timeout": 30,
    "socket_keepalive": True,
}


class Reversing(round_robin_cycle):
    def rotate(self, last_used):
        self.items.reverse()


class Taker:
    """A consumer of `queues`, with a gate unless it is plain."""

    def __init__(self, url, options=None, queues=QUEUES, plain=False, pipeline=None):
        self.connection = Connection(url, transport_options=options or {})
        self.channel, self.messages = self.connection.default_channel, []
        queues = [Queue(queue) if isinstance(queue, str) else queue for queue in queues]
        consumer = Consumer(self.channel, queues, on_message=self.messages.append)
        self.gate = None if plain else RedisGate(consumer, (), pipeline or Pipeline(), flushes_later=False)
        consumer.consume()
        # Before kombu 5.7, the first order is that of a set.
        self.channel._queue_cycle.update([queue.name for queue in queues])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.gate:
            self.gate.close()
        with suppress(*self.connection.connection_errors):
            self.channel.client.connection and self.channel.client.connection.disconnect()
            self.channel._in_poll = None
            self.connection.release()

    def send(self, body, queue="a", **options):
        self.connection.Producer().publish(body, routing_key=queue, **options)

    def take(self, count):
        """Take messages as a worker's loop would, and return them."""
        first = len(self.messages)

        def has_enough():
            if self.gate:
                self.gate.admit([Ask(None, first + count - len(self.messages))])
            if len(self.messages) < first + count:
                with suppress(socket.timeout):
                    self.connection.drain_events(timeout=0.1)
            return len(self.messages) >= first + count

        wait_for(has_enough, interval=0)
        return self.messages[first:]


@pytest.fixture
def taker(closing, redis_url):
    return lambda *arguments, url=redis_url, **options: closing(Taker(url, *arguments, **options))


def bodies(messages):
    return [message.decode() for message in messages]


def lists(client):
    return {key: client.lrange(key, 0, -1) for key in client.scan_iter(_type="list")}


@pytest.mark.parametrize(
    "options",
    [
        {},
        MANY_OPTIONS,
        {"ack_emulation": False},
        {"body_encoding": None},
        {"queue_order_strategy": "priority"},
        {"queue_order_strategy": "sorted"},
        {"queue_order_strategy": Reversing},
    ],
    ids=lambda options: ",".join(options)[:30],
)
def test_batches_come_in_kombus_order_and_go_back_unchanged(taker, redis_server, options):
    client, orders = redis_server.client(), []
    for plain in (True, False):
        one, chance = taker(options, plain=plain), random.Random(0)
        for number in range(60):
            one.send(number, chance.choice(QUEUES), priority=chance.randrange(10))
        before = lists(client)
        messages = [message for count in (1, 7, 30, 22) for message in one.take(count)]
        orders.append(bodies(messages))
        if plain:
            for message in messages:
                message.ack()
    assert orders[0] == orders[1]

    one.gate.give_back(messages)
    assert lists(client) == before
    for message in one.take(60):
        message.ack()
    one.gate.close()
    assert [key for key in client.scan_iter() if b"_kombu.binding" not in key] == []


def test_it_works_through_sentinel(taker, redis_server, closing):
    options = {"master_name": Sentinel.master_name, "sentinel_kwargs": {"password": PASSWORD}}
    one = taker({**options, "global_keyprefix": "shop:"}, url=closing(Sentinel(redis_server)).url)
    for number in range(3):
        one.send(number)
    first, *rest = one.take(3)
    first.ack()
    one.gate.give_back(rest)
    assert bodies(one.take(2)) == [1, 2]
    assert redis_server.client().hlen("shop:unacked") == 2
    assert "cmdstat_brpop" not in redis_server.client().info("commandstats")


@pytest.mark.parametrize("options", [{}, MANY_OPTIONS], ids=["default", "many"])
def test_a_plain_worker_restores_what_a_dead_one_held_and_then_it_is_not_given_back_too(taker, options):
    dead, moment = taker(options), datetime(2030, 1, 1, tzinfo=timezone.utc)
    dead.send("low", priority=9, headers={"at": moment})
    dead.send("high")
    held = dead.take(2)
    assert held[1].headers["at"] == moment

    plain = taker({**options, "visibility_timeout": -1, "max_connections": 10}, plain=True)
    plain.channel.qos.restore_visible()
    dead.gate.give_back(held)
    assert plain.channel._size("a") == 2
    assert [(one.decode(), one.delivery_info["redelivered"]) for one in plain.take(2)] == [
        ("high", True),
        ("low", True),
    ]


def test_a_message_goes_back_to_its_own_queue_whatever_happens_to_its_copy_in_another(taker):
    topic = Exchange("events", "topic")
    work, audit = (taker(queues=[Queue(name, topic, "#")]) for name in ("work", "audit"))
    for number in range(3):
        work.send(number, "order.paid", exchange=topic)
    held = work.take(3)
    audit.take(1)[0].ack()
    work.gate.give_back(held[:2])
    held[2].requeue()
    assert work.channel._size("audit") == 2
    assert bodies(work.take(3)) == [0, 1, 2]


def test_a_batch_whose_reply_was_lost_goes_back(taker, redis_server, monkeypatch):
    one = taker(pipeline=(pipeline := Pipeline()))
    for number in range(5):
        one.send(number, priority=number)
    before, read = lists(redis_server.client()), pipeline._connection.read_response

    def lose_the_batch(*arguments, **options):
        reply = read(*arguments, **options)
        if isinstance(reply, list):
            raise ConnectionResetError
        return reply

    monkeypatch.setattr(pipeline._connection, "read_response", lose_the_batch)
    one.gate.admit([Ask(None, 4)])
    assert (one.messages, lists(redis_server.client())) == ([], before)


def test_what_could_not_be_sent_is_sent_on_the_next_connection(taker, redis_server, proxy):
    link, pipeline, client = proxy(redis_server.url), Pipeline(), redis_server.client()
    one = taker(url=link.url, pipeline=pipeline)
    for number in range(3):
        one.send(number)
    begun, *held = one.take(3)
    link.cut()
    begun.ack()
    one.gate.give_back(held)
    one.gate.close()
    assert client.hlen("unacked") == 3

    assert bodies(taker(pipeline=pipeline).take(2)) == [1, 2]
    assert (client.hlen("unacked"), client.llen("a")) == (2, 0)


def test_a_full_redis_is_still_drained_a_megabyte_at_a_time(taker, redis_server):
    one, client = taker(), redis_server.client()
    for _ in range(10):
        one.send("x" * 300_000)
    client.config_set("maxmemory", 1)
    one.gate.admit([Ask(None, 10)])
    assert len(one.messages) == 3
    one.gate.give_back(one.messages)
    assert client.llen("a") == 10


def test_an_item_that_is_no_message_harms_only_itself(taker, redis_server, caplog):
    one = taker()
    one.send(1)
    redis_server.client().lpush("a", "junk")
    one.send(2)
    assert bodies(one.take(2)) == [1, 2]
    wait_for(lambda: redis_server.client().hlen("unacked") == 2)
    assert "junk" in caplog.text


def test_a_user_who_may_not_run_scripts_is_recognised(taker, redis_server):
    channel = taker(plain=True).channel
    assert allows_scripts(channel)
    redis_server.client().execute_command("ACL", "SETUSER", "default", "-@scripting")
    assert not allows_scripts(channel)
