"""Where messages go, with what priority, and what is said of priorities that cannot work."""

import kombu
import pytest
from celery import Celery

from celery_wheel import BrokerError, InvalidError
from celery_wheel.base.priority import PRIORITY_NAMES
from celery_wheel.broker.priority_problems import Use, priority_problems, quorum_fault
from celery_wheel.broker.queues import QueueState, priority_numbers, queue_states
from celery_wheel.broker.routing import install_routing, name_of_priority, named_priority
from celery_wheel.settings import read_settings
from tests.support import Redis, drain, wait_for

POOLS = {"billing": {"tasks": ["billing.*"]}, "reports": {"tasks": ["reports.*"], "priority": "low"}}
HIGH = [Use("schedule 'digest'", "mail.digest", {"priority": "high"})]

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")


@pytest.fixture
def make_app(closing):
    def make(broker_url="redis://", pools=POOLS, **settings):
        app = closing(Celery(broker=broker_url, set_as_current=False))
        app.conf.update(settings, **({"wheel_url": "sqlite://", "wheel_pools": pools} if pools else {}))
        install_routing(app, read_settings(app))
        return app

    return make


def nothing():
    pass


def route(app, name, **options):
    routed = app.amqp.router.route(options, name)
    return routed["queue"].name, name_of_priority(app, routed.get("priority"))


def problems(app, uses=()):
    return priority_problems(app, read_settings(app), uses)


def test_a_task_goes_to_its_pool_unless_the_call_or_the_apps_routes_say_otherwise(make_app):
    app = make_app(task_routes={"billing.own": "own", "billing.rush": {"priority": "high"}})
    assert route(app, "billing.charge") == ("billing", "normal")
    assert route(app, "reports.daily") == ("reports", "low")
    assert route(app, "mail.send") == ("celery", "normal")
    assert route(app, "billing.rush") == ("billing", "high")
    assert route(app, "billing.own") == ("own", None)
    assert route(app, "billing.charge", queue="reports") == ("reports", "low")
    assert route(app, "billing.charge", queue="other", priority="critical") == ("other", "critical")
    assert route(app, "billing.charge", routing_key="key")[0] == "celery"


def test_routing_outlives_a_second_install_and_later_changes_to_the_settings(make_app):
    app = make_app()
    app.conf.task_default_queue = "main"
    assert route(app, "mail.send") == ("main", "normal")
    router = app.amqp.router
    install_routing(app, read_settings(app))
    assert app.amqp.router is router
    app.conf.update(task_routes={"billing.own": "own"})
    assert [route(app, name)[0] for name in ("billing.own", "billing.charge")] == ["own", "billing"]


def test_a_call_outranks_its_task_which_outranks_its_pool(make_app, broker_url):
    app = make_app(broker_url)
    urgent = app.task(name="reports.urgent", priority="high", shared=False)(nothing)
    app.send_task("reports.daily")
    urgent.delay()
    urgent.apply_async(priority="critical")
    app.send_task("reports.daily", priority=3)
    wait_for(lambda: queue_states(app, read_settings(app))[1].depth == 4)
    numbers = priority_numbers(app)
    assert sorted(message.raw.properties["priority"] for message in drain(broker_url, "reports")) == sorted(
        [numbers["low"], numbers["high"], numbers["critical"], 3]
    )
    calls = [("reports.urgent", 0), ("reports.urgent", None), ("reports.daily", None), ("mail.send", None)]
    assert [named_priority(app, read_settings(app), *call) for call in calls] == [0, "high", "low", "normal"]


def test_a_child_inherits_priority_where_the_app_asks_and_its_pool_has_none(make_app, monkeypatch):
    app = make_app(task_inherit_parent_priority=True)
    parent = app.task(name="parent", shared=False)(nothing)
    parent.push_request(delivery_info={"priority": priority_numbers(app)["high"]})
    monkeypatch.setattr(Celery, "current_worker_task", parent)
    assert [route(app, name)[1] for name in ("billing.charge", "reports.daily")] == ["high", "low"]


def test_without_pools_only_a_named_priority_changes_a_message(make_app):
    app, stock = make_app(pools=None), Celery(set_as_current=False)
    for options in ({}, {"priority": None}, {"priority": 5}, {"priority": "5"}, {"queue": "q"}):
        assert app.amqp.router.route(dict(options), "t") == stock.amqp.router.route(dict(options), "t")
    assert route(app, "t", priority="low") == ("celery", "low")
    assert named_priority(app, read_settings(app), "t", None) is None


@pytest.mark.parametrize(
    ("broker", "settings", "task", "warnings"),
    [
        ("redis://", {"pools": None}, "mail.digest", 1),
        ("redis://", {"pools": None, "task_default_priority": 6}, "mail.digest", 0),
        ("redis://", {}, "mail.digest", 0),
        ("amqp://", {}, "mail.digest", 1),
        ("amqp://", {"task_queue_max_priority": 9}, "mail.digest", 0),
        ("amqp://", {}, "billing.charge", 0),
    ],
)
def test_a_sender_warns_once_if_urgency_has_no_effect(make_app, caplog, broker, settings, task, warnings):
    app = make_app(broker, **settings)

    assert route(app, task, priority="high") == route(app, task, priority="high")
    assert caplog.text.count("does not overtake") == warnings


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 0), ({"task_default_priority": 2}, 2), ({"task_default_priority": "normal"}, 3)],
)
def test_on_redis_outside_pools_high_never_ranks_after_a_task_with_no_priority(make_app, settings, expected):
    router = make_app(pools=None, **settings).amqp.router
    numbers = [router.route({"priority": given}, "t")["priority"] for given in ("critical", "high", "low", 3)]
    assert numbers == [0, expected, 9, 3]


def test_an_unknown_priority_is_refused_before_anything_is_sent(make_app, redis_url):
    with pytest.raises(InvalidError, match="Did you mean 'high'"):
        make_app(redis_url).send_task("billing.charge", priority="HIGH")
    assert drain(redis_url, "billing") == []


@pytest.mark.parametrize(
    ("url", "settings", "expected"),
    [
        ("redis://", {}, [0, 3, 6, 9]),
        ("sentinel://", {"broker_transport_options": {"priority_steps": [0, 1, 2, 3]}}, [0, 1, 2, 3]),
        ("amqp://", {}, [9, 7, 4, 0]),
        ("amqp://", {"task_queue_max_priority": 3}, [3, 2, 1, 0]),
    ],
)
def test_names_spread_over_the_levels_that_the_broker_keeps_apart(make_app, url, settings, expected):
    app = make_app(url, **settings)
    assert [name_of_priority(app, number) for number in expected] == list(PRIORITY_NAMES)
    assert name_of_priority(app, None) is None


def test_depth_counts_every_priority_and_a_missing_queue_is_empty(make_app, broker_url):
    app = make_app(broker_url)
    for priority in PRIORITY_NAMES:
        app.send_task("reports.daily", priority=priority)
    consumers = 0 if broker_url.startswith("amqp") else None
    expected = [("billing", "billing", 0), ("reports", "reports", 4), ("default", "celery", 0)]
    wait_for(lambda: queue_states(app, read_settings(app)) == [QueueState(*e, consumers) for e in expected])
    assert problems(app) == []


def test_a_broker_that_is_down_is_an_error_without_its_password(make_app):
    with Redis({"requirepass": "hunter2"}) as redis:
        app = make_app(redis.url)
        redis.kill()
        with pytest.raises(BrokerError) as error:
            queue_states(app, read_settings(app))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (None, "priority has no effect, because it has no x-max-priority. Delete the queue"),
        ({"x-max-priority": 5}, "some named priorities are equal, because its x-max-priority is 5"),
        ({"x-max-priority": 10}, None),
    ],
)
def test_an_existing_rabbitmq_queue_is_used_and_its_limits_are_reported(
    make_app, rabbitmq_url, arguments, expected
):
    with kombu.Connection(rabbitmq_url) as connection:
        kombu.Queue("billing", queue_arguments=arguments)(connection).declare()
    app = make_app(rabbitmq_url)
    app.send_task("billing.charge", priority="high")
    wait_for(lambda: drain(rabbitmq_url, "billing"))
    found = problems(app)
    assert len(found) == bool(expected)
    assert all(
        problem.startswith(f"In queue 'billing', used by pool 'billing', {expected}") for problem in found
    )


def test_a_priority_outside_pools_is_reported_until_its_mend_is_applied(make_app, broker_url):
    mend = "task_queue_max_priority" if broker_url.startswith("amqp") else "task_default_priority"
    assert problems(make_app(broker_url, None)) == []
    (problem,) = problems(make_app(broker_url, None), HIGH)
    assert "schedule 'digest'" in problem
    assert mend in problem
    assert problems(make_app(broker_url, None, **{mend: 6}), HIGH) == []


def test_other_priorities_without_effect_are_reported(make_app, redis_url):
    assert "memory transport has none" in problems(make_app("memory://", None), HIGH)[0]
    assert "pool 'reports' has no effect" in problems(make_app(redis_url, task_default_priority=6))[0]
    few_steps = make_app(redis_url, broker_transport_options={"priority_steps": [0, 9]})
    assert "priority_steps" in problems(few_steps)[0]
    app = make_app(redis_url)
    app.task(name="t", priority="urgent", shared=False)(nothing)
    assert "task 't' cannot be used: 'urgent' is not a priority" in problems(app)[0]


def test_what_quorum_queues_keep_depends_on_the_version(make_app, rabbitmq_url):
    with kombu.Connection(rabbitmq_url) as connection:
        fault = quorum_fault(connection.connection.server_properties["version"])
    found = problems(make_app(rabbitmq_url, {"a": {}}, task_default_queue_type="quorum"))
    assert found == ([f"In queue 'a', used by pool 'a', {fault}"] if fault else [])
    assert quorum_fault("3.13.7").startswith("priority has no effect")
    assert quorum_fault("4.2.0").startswith("'critical' equals 'high'")
    assert quorum_fault("4.10.1") is None
