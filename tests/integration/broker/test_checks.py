"""What `wheel check` and a starting node say about the broker."""

from urllib.parse import urlsplit

import pytest
from kombu import Exchange, Queue

from celery_wheel.base.errors import ConfigError
from celery_wheel.broker.checks import broker_problems, check_broker_at_start
from celery_wheel.context import Context
from tests.support import PASSWORD, Redis, drain, free_port
from tests.support.recording import make_app, record

CELERYS_NAMES = r"^(celery|celeryev.*|.*celery\.pidbox|amq\.default)$"
POOLS = {"reports": {"tasks": ["reports.*"]}}


def pooled_app(url, sqlite_url):
    return make_app(url, wheel_url=sqlite_url, wheel_pools=POOLS)


def check_start(app):
    return check_broker_at_start(app, Context.of(app).settings)


def problems_of(app):
    return broker_problems(app, Context.of(app).settings)


@pytest.mark.parametrize(
    ("url", "mend"), [("sentinel://127.0.0.1:1", "master_name"), ("pigeon://", "No such transport: pigeon")]
)
def test_settings_that_cannot_work_are_refused(url, mend):
    with pytest.raises(ConfigError, match=mend):
        check_start(make_app(url))


def test_a_broker_that_is_down_does_not_stop_a_start(sqlite_url):
    assert check_start(pooled_app(f"amqp://127.0.0.1:{free_port()}", sqlite_url)) is None


def test_a_sound_broker_has_no_problems(broker_url, sqlite_url):
    assert problems_of(pooled_app(broker_url, sqlite_url)) == []


@pytest.mark.parametrize(
    ("config", "level", "mend"),
    [
        ({"maxmemory": "30mb", "maxmemory-policy": "allkeys-lru"}, "warning", "noeviction"),
        ({"replicaof": "127.0.0.1 0"}, "error", "Name the master"),
        ({"user": "default on nopass ~* &* +@all -info"}, "warning", "+info"),
    ],
)
def test_a_redis_that_would_lose_or_refuse_messages_is_named(closing, config, level, mend):
    (problem,) = problems_of(make_app(closing(Redis(config)).url))
    assert problem.level == level
    assert mend in problem.text


@pytest.mark.parametrize(
    ("denied", "named"),
    [
        ({}, None),
        ({"configure": "^media$"}, "configure right on the queue 'celery'"),
        ({"configure": "^celery$"}, "configure right on the exchange 'media'"),
        ({"write": "^celery$"}, "write right on the exchange 'media'"),
        ({"read": "^celery$"}, "read right on the exchange 'media'"),
    ],
)
def test_a_missing_right_is_named_exactly_when_sending_fails(
    rabbitmq_server, rabbitmq_url, publisher_for, denied, named
):
    url = rabbitmq_server.create_user(rabbitmq_url, **denied)
    app = make_app(url, task_queues=[Queue("celery", Exchange("media", "topic"), "#")])
    problems = problems_of(app)
    vhost = urlsplit(url).path
    assert rabbitmq_server.api("GET", f"queues{vhost}") == []
    assert "media" not in [exchange["name"] for exchange in rabbitmq_server.api("GET", f"exchanges{vhost}")]
    assert [named in problem.text for problem in problems] == ([True] if named else [])
    publisher = publisher_for(app)
    assert bool(publisher.send([publisher.prepare(record(app))])) == bool(named)
    assert problems_of(app) == problems
    assert len(drain(rabbitmq_url)) == (0 if named else 1)


def test_a_user_with_only_celerys_names_works_until_there_is_a_pool(
    rabbitmq_server, rabbitmq_url, sqlite_url, publisher_for
):
    rights = dict.fromkeys(("configure", "write", "read"), CELERYS_NAMES)
    app = make_app(url := rabbitmq_server.create_user(rabbitmq_url, **rights))
    publisher = publisher_for(app)
    assert problems_of(app) == []
    assert publisher.send([publisher.prepare(record(app))]) == {}
    with pytest.raises(ConfigError, match=r"configure right on the queue '\S*reports'") as caught:
        check_start(pooled_app(url, sqlite_url))
    assert PASSWORD not in str(caught.value)
