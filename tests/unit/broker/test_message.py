from datetime import datetime, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pytest
from kombu import Exchange, Queue, binding
from kombu.exceptions import EncodeError

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_us
from celery_wheel.broker.message import Message
from tests.support.recording import make_app, record

NOON = datetime(2040, 1, 1, 12, tzinfo=timezone(timedelta(hours=2)))
HOUR_US = 3_600_000_000


@pytest.mark.parametrize("protocol", [1, 2])
def test_a_stored_message_says_what_it_is_without_its_body(protocol):
    options = {
        "task_id": "a",
        "queue": "mail",
        "priority": 3,
        "eta": NOON,
        "expires": NOON + timedelta(hours=1),
    }
    (built,) = record(make_app(task_protocol=protocol), **options)
    message = Message.from_bytes(built.to_bytes())
    assert message == built
    assert (message.task_id, message.task_name, message.queue, message.priority) == ("a", "echo", "mail", 3)
    assert (message.eta_us, message.expires_us) == (to_us(NOON), to_us(NOON) + HOUR_US)
    assert message.is_task


def test_the_first_stored_format_stays_readable():
    stored = bytes.fromhex(
        "31482cc0d5cf678b06db929b989903b40d6b5a04cb1191848c75142c81c627825c"
        "9d0ab404481bea281881920fc47b894a206f237b30092812cd150b0005e92585"
    )
    message = Message.from_bytes(stored)
    assert message[3:] == (b"[\n]", "application/json", "utf-8", 3, 9, "a", "echo", 1, 2)
    assert (message.queue, message.headers, message.properties) == ("mail", {"id": "a"}, {"reply_to": "b"})


def test_typed_headers_and_binary_bodies_survive_storing():
    headers = {"at": NOON, "raw": b"\xff\n", "id2": uuid4(), "sum": Decimal("1.5"), "né\n": [{"a": None}]}
    (built,) = record(make_app(), b"\n\x00", headers=headers, serializer="pickle", compression="zlib")
    message = Message.from_bytes(built.to_bytes())
    assert headers.items() <= message.headers.items()
    assert message.body == built.body


def test_a_queue_is_stored_with_its_arguments_and_bindings():
    topic = Exchange("media", "topic", durable=False)
    queue = Queue("q", [binding(topic, "a.*"), binding(topic, "b.#")], max_priority=4, durable=False)
    (message,) = record(make_app(), queue=queue)
    (stored,) = Message.from_bytes(message.to_bytes()).address.declare
    assert (stored.name, stored.max_priority, stored.durable) == ("q", 4, False)
    assert sorted(each.routing_key for each in stored.bindings) == ["a.*", "b.#"]
    assert all(each.exchange.as_dict() == topic.as_dict() for each in stored.bindings)


@pytest.mark.parametrize(
    "spoil",
    [lambda b: b[:-1], lambda b: b"2" + b[1:], lambda b: b[:40] + bytes([b[40] ^ 1]) + b[41:], lambda b: b""],
)
def test_a_damaged_or_newer_message_is_refused(spoil):
    (message,) = record(make_app())
    with pytest.raises(InvalidError, match="damaged"):
        Message.from_bytes(spoil(message.to_bytes()))


@pytest.mark.parametrize(
    ("url", "options", "named"),
    [
        ("memory://", {"headers": {"tenant": object()}}, "header 'tenant'"),
        ("memory://", {"colour": {1, 2}}, "option 'colour'"),
        ("memory://", {"priority": "soon"}, "priority"),
        ("memory://", {"eta": "tomorrow"}, "eta"),
        ("amqp://", {"headers": {"tenant": uuid4()}}, "'tenant'"),
        ("amqp://", {"priority": 256}, "priorities"),
    ],
)
def test_what_the_broker_cannot_carry_is_refused_when_recorded(url, options, named):
    with pytest.raises(InvalidError, match=named):
        record(make_app(url), **options)


def test_unserializable_arguments_raise_both_our_error_and_kombus():
    with pytest.raises(InvalidError, match="arguments") as caught:
        record(make_app(), object())
    assert isinstance(caught.value, EncodeError)


@pytest.mark.parametrize("protocol", [1, 2])
@pytest.mark.parametrize(
    "extra", [{"a": 'x"\né'}, {"a": 1, "b": NOON}, {"new": "1", "old": "2"}, {"inner": 1}]
)
def test_headers_are_added_or_replaced_in_a_copy(protocol, extra):
    for headers in (None, {"old": {"inner": 0}}):
        (message,) = record(make_app(task_protocol=protocol), headers=headers)
        changed = message.with_headers(**extra)
        assert changed.headers == message.headers | extra != message.headers
        assert changed.headers_json.count(b'"old"') <= 1


def test_retiming_moves_only_what_was_asked():
    (message,) = record(make_app(), eta=NOON, expires=NOON)
    both, one = message.retimed(HOUR_US), message.retimed(HOUR_US, eta=False)
    assert both.headers["eta"] == both.headers["expires"] == "2040-01-01T13:00:00+02:00"
    assert both.eta_us == both.expires_us == one.expires_us == to_us(NOON) + HOUR_US
    assert (one.eta_us, one.headers["eta"]) == (message.eta_us, NOON.isoformat())


def test_protocol_1_cannot_be_retimed_unless_it_has_no_times():
    app = make_app(task_protocol=1)
    (plain,), (expiring,) = record(app), record(app, expires=30)
    assert plain.can_retime
    assert plain.retimed(5) is plain
    assert not expiring.can_retime
    with pytest.raises(InvalidError, match="task_protocol 1"):
        expiring.retimed(5)


def test_a_time_without_a_zone_is_read_as_workers_read_it():
    (message,) = record(make_app(timezone="Asia/Tokyo"), eta="2040-01-01T10:00:00")
    assert message.eta_us == to_us(NOON)


def test_the_time_to_live_is_rounded_up_and_never_negative():
    message = record(make_app())[0]._replace(expires_us=2000)
    assert [message.ttl_ms_at(now_us) for now_us in (0, 999, 1000, 2000, 9000)] == [2, 2, 1, 0, 0]


def test_repr_shows_no_arguments():
    (message,) = record(make_app(), "secret", task_id="a")
    assert repr(message) == "<Message echo[a] to queue 'celery'>"
