"""Every transport option that kombu documents for Redis, and every way of reaching it."""

import re

import pytest
from kombu.transport import redis as transport

from celery_wheel.broker.queues import asking, queue_depth
from tests.support import PASSWORD, Redis, drain, free_port, wait_for
from tests.support.recording import make_app, record

OPTIONS = {
    "ack_emulation": False,
    "body_encoding": None,
    "client_name": "scheduler",
    "deadletter_queue": "dead",
    "fanout_patterns": False,
    "fanout_prefix": "/events.",
    "global_keyprefix": "{app}:",
    "health_check_interval": 1,
    "max_connections": 1,
    "polling_interval": 2,
    "priority_steps": list(range(10)),
    "queue_order_strategy": "priority",
    "reauth_check_interval": 1,
    "retry_on_timeout": True,
    "sentinel_fanout_compat": True,
    "sep": ":",
    "socket_connect_timeout": 30,
    "socket_keepalive": True,
    "socket_keepalive_options": {},
    "socket_timeout": 30,
    "unacked_index_key": "held_index",
    "unacked_key": "held",
    "unacked_mutex_expire": 5,
    "unacked_mutex_key": "held_mutex",
    "unacked_restore_interval": 1,
    "unacked_restore_limit": 1,
    "unacked_restore_throttle": 1,
    "visibility_timeout": 5,
}


def test_no_option_of_kombus_is_left_out_here():
    documented = re.findall(r"^\* ``([a-z_]+)``", transport.__doc__, re.MULTILINE)
    assert {*documented, *transport.Channel.from_transport_options} <= set(OPTIONS)


def test_with_each_option_messages_go_where_celerys_own_go(redis_server, publisher_for, subtests):
    client = redis_server.client()
    listener = client.pubsub(ignore_subscribe_messages=True)
    listener.psubscribe("*")
    wait_for(client.pubsub_numpat)
    together = {name: value for name, value in OPTIONS.items() if name != "body_encoding"}
    for options in [*({name: value} for name, value in OPTIONS.items()), together]:
        with subtests.test(options=list(options)):
            client.flushall()
            app = make_app(redis_server.url, broker_transport_options=options, task_send_sent_event=True)
            publisher = publisher_for(app)
            app.tasks["echo"].apply_async((1,), task_id="a", priority=4)
            keys = set(client.keys())
            assert publisher.send([publisher.prepare(record(app, 1, task_id="a", priority=4))]) == {}
            publisher.ping()
            assert set(client.keys()) == keys
            with asking(app) as connection:
                assert queue_depth(connection, "celery") == 2
            theirs, ours = drain(redis_server.url, **options)
            assert (ours.raw.body, ours.headers) == (theirs.raw.body, theirs.headers)
            assert ours.properties | {"delivery_tag": 0} == theirs.properties | {"delivery_tag": 0}
            assert wait_for(listener.get_message)["channel"] == wait_for(listener.get_message)["channel"]


@pytest.mark.parametrize("way", ["socket", "tls", "user"])
def test_redis_is_reached_by_unix_socket_over_tls_and_as_a_limited_user(
    way, closing, publisher_for, certificate
):
    (cert, key), tls_port = certificate, free_port()
    server = Redis(
        {"tls-port": tls_port, "tls-cert-file": cert, "tls-key-file": key, "tls-auth-clients": "no"}
    )
    server.config["unixsocket"] = path = server.folder / "socket"
    rules = ["on", f">{PASSWORD}", "~celery*", "~_kombu*", "+@all", "-@dangerous"]
    closing(server).client().execute_command("ACL SETUSER", "app", *rules)
    urls = {
        "socket": f"redis+socket://{path}",
        "tls": f"rediss://{server.host}:{tls_port}?ssl_cert_reqs=required&ssl_ca_certs={cert}",
        "user": server.url.replace("//", f"//app:{PASSWORD}@"),
    }
    app = make_app(urls[way])
    publisher = publisher_for(app)
    refused = publisher.send([publisher.prepare(record(app, queue=name)) for name in ("other", "celery")])
    assert list(refused) == ([0] if way == "user" else [])
    assert len(drain(server.url)) == 1
