"""A Redis with `maxmemory`."""

import pytest

from celery_wheel.broker.links.link import Postponed
from tests.support import Redis, drain
from tests.support.recording import make_app, record

LIMIT = 30 << 20
LARGE = "x" * 100_000


@pytest.fixture
def server(closing):
    return closing(Redis({"maxmemory": LIMIT}))


@pytest.fixture
def app(server):
    return make_app(server.url)


def test_a_burst_stops_short_of_the_limit_and_goes_on_in_order_as_room_is_made(server, app, publisher_for):
    publisher, arrived, rounds = publisher_for(app), [], 0
    waiting = [publisher.prepare(record(app, number, LARGE)) for number in range(300)]
    while waiting:
        unsent = publisher.send(waiting)
        assert all(isinstance(reason, Postponed) for reason in unsent.values())
        waiting, rounds = [waiting[index] for index in sorted(unsent)], rounds + 1
        arrived += [message.args[0] for message in drain(server.url)]
    assert arrived == list(range(300))
    assert 1 < rounds < 5
    assert server.client().info("memory")["used_memory_peak"] < 0.85 * LIMIT


def test_a_queue_without_workers_holds_up_no_other(server, app, publisher_for, caplog):
    publisher = publisher_for(app)
    stuck = [publisher.prepare(record(app, LARGE, queue="stuck"))] * 300
    unsent = publisher.send([*stuck, publisher.prepare(record(app, LARGE))])
    assert max(unsent) == 299
    assert len(drain(server.url)) == 1
    assert "near its maxmemory" in caplog.text


def test_a_redis_that_is_full_of_a_cache_still_gets_messages(server, app, publisher_for):
    client, publisher = server.client(), publisher_for(app)
    client.config_set("maxmemory-policy", "volatile-lru")
    for number in range(350):
        client.set(f"cache{number}", LARGE, ex=600)
    assert client.info("stats")["evicted_keys"]
    assert publisher.send([publisher.prepare(record(app))] * 100) == {}
    assert len(drain(server.url)) == 100


def test_a_message_that_could_never_fit_is_refused_alone(server, app, publisher_for):
    publisher = publisher_for(app)
    unsent = publisher.send([publisher.prepare(record(app, each)) for each in (1, LARGE * 100, 2)])
    assert list(unsent) == [1]
    assert "more than half of Redis's maxmemory" in unsent[1]
    assert not isinstance(unsent[1], Postponed)
    assert [message.args for message in drain(server.url)] == [[1], [2]]


def test_where_memory_cannot_be_measured_only_what_redis_rejected_is_postponed(server, app, publisher_for):
    server.client().execute_command("ACL SETUSER", "default", "-info")
    publisher = publisher_for(app)
    unsent = publisher.send([publisher.prepare(record(app, number, LARGE)) for number in range(300)])
    assert {type(reason) for reason in unsent.values()} == {Postponed}
    assert [message.args[0] for message in drain(server.url)] == sorted(set(range(300)) - set(unsent))


@pytest.mark.soak
def test_a_worker_lives_through_a_burst_that_is_larger_than_redis(server, project, sqlite_url):
    source = """
        @app.task(name="slow")
        def slow(number, padding):
            time.sleep(0.02)
            record("ran", number=number)
    """
    project.write(source, broker_url=server.url, wheel_url=sqlite_url, task_ignore_result=True)
    project.python(f"""
        from celery_wheel import Wheel
        wheel = Wheel(app)
        for number in range(300):
            wheel.delay(slow.s(number, "x" * {len(LARGE)}), after=0)
    """)
    worker = project.worker()
    project.beat()
    assert sorted(entry["number"] for entry in project.wait_for_journal("ran", 300, 120)) == list(range(300))
    assert worker.running
    assert "errorstat_OOM" not in server.client().info("errorstats")
