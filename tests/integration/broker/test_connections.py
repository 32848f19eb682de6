import pytest
from kombu import Connection

from celery_wheel.broker.connections import is_same_broker
from tests.support import free_port


@pytest.mark.parametrize("urls", ["{by_name}", "{dead};{by_name}"])
def test_a_connection_that_has_been_used_still_leads_to_the_same_broker(rabbitmq_url, closing, urls):
    by_name = rabbitmq_url.replace("127.0.0.1", "localhost")
    unused = Connection(urls.format(by_name=by_name, dead=f"amqp://127.0.0.1:{free_port()}"))
    used = closing(unused.clone()).ensure_connection(max_retries=2, interval_start=0, interval_step=0)
    assert (used.hostname, used.port) != (unused.hostname, unused.port)
    assert is_same_broker(used, unused)


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ("amqp://someone@127.0.0.1:5672//", True),
        ("amqp://", True),
        ("amqp://localhost/other", False),
        ("amqp://localhost:5673", False),
        ("amqp://127.0.0.2", False),
        ("redis://localhost:5672", False),
    ],
)
def test_brokers_differ_by_kind_host_port_and_virtual_host(other, is_same):
    assert is_same_broker(Connection("amqp://localhost"), Connection(other)) is is_same
