"""Real workers that fetch from Redis in batches: what they hold, and what is left when they stop."""

import json
import signal
from base64 import b64decode
from collections import Counter

import pytest
from kombu.common import Broadcast

from tests.support import wait_for
from tests.support.pool_site import SLOW, Site
from tests.support.variants import soaking

FLOOD = 600
BROADCAST = """
from kombu import Queue
from kombu.common import Broadcast
app.conf.task_queues = [Queue("celery"), Broadcast("all")]
"""
# Each of these tasks notes how many messages the workers hold.
COUNTING = """
import redis
client = redis.Redis.from_url(app.conf.broker_url)

@app.task(name="slow.count")
def count():
    record("count", held=client.hlen("unacked"))
"""


@pytest.fixture
def site(project, closing, redis_url):
    return lambda *arguments, **settings: closing(Site(project, redis_url, *arguments, **settings))


def flood(site, task, arguments):
    with site.app.producer_or_acquire() as producer:
        for each in arguments:
            site.app.send_task(task, each, producer=producer)


def labels(payloads):
    return [json.loads(b64decode(payload["body"]))[0][0] for payload in payloads]


def left_in(redis_server):
    """The labels of the waiting messages, and of the unacknowledged ones."""
    client = redis_server.client()
    waiting = [json.loads(raw) for key in client.scan_iter(_type="list") for raw in client.lrange(key, 0, -1)]
    held = [json.loads(entry)[0] for entry in client.hvals("unacked")]
    return labels(waiting), labels(held)


def started(project):
    return [entry["label"] for entry in project.journal("start")]


@pytest.mark.parametrize("pools", [*soaking(SLOW), {}], ids=["pool", "outside"])
def test_a_flood_loses_and_repeats_no_more_than_celery_however_its_workers_end(
    site, redis_server, project, pools
):
    site = site(pools)
    arguments = ("--concurrency=2", "--loglevel=WARNING", "-Q", "slow" if pools else "celery")
    sent = 0
    for ending in (signal.SIGTERM, signal.SIGQUIT, signal.SIGKILL):
        flood(site, "slow.work", ([number] for number in range(sent, sent + FLOOD)))
        sent += FLOOD
        begun = len(started(project))
        worker = project.worker(*arguments, wait=False)
        worker.wait_until(lambda: len(started(project)) > begun + 100, interval=0.005)  # noqa: B023
        if ending == signal.SIGKILL:
            worker.kill()
        else:
            worker.signal(ending)
            worker.wait()

        waiting, held = left_in(redis_server)
        copies = Counter(started(project) + waiting + held)
        # Celery itself drops or repeats a task that is just starting in a slot when it is stopped at once.
        lost, repeated = sent - len(copies), copies.total() - len(copies)
        assert lost + repeated <= {signal.SIGTERM: 0, signal.SIGQUIT: 2, signal.SIGKILL: 4}[ending]
        assert ending == signal.SIGKILL or held == []
    assert redis_server.client().info("commandstats").get("cmdstat_brpop", {"calls": 0})["calls"] < 50


def test_a_flood_goes_on_when_its_connections_break(site, redis_server, project):
    site = site()
    flood(site, "slow.work", ([number] for number in range(FLOOD)))
    worker = project.worker(
        "-Q", "slow", "--pool=threads", "--concurrency=2", "--loglevel=WARNING", wait=False
    )
    worker.wait_until(lambda: len(started(project)) > 100, interval=0.005)
    for kind in ("normal", "pubsub"):
        redis_server.client().client_kill_filter(_type=kind)
    wait_for(lambda: len(set(started(project))) == FLOOD and left_in(redis_server) == ([], []))
    assert len(started(project)) <= FLOOD + 2


def test_a_worker_that_holds_a_message_and_waits_for_more_outlives_its_broker(site, redis_server, project):
    site = site({}, task_acks_late=True)
    worker = project.worker("--concurrency=2")
    site.send("slow.work", "held", held=True)
    site.started(1)
    wait_for(lambda: redis_server.client().info("clients")["blocked_clients"])
    redis_server.kill()
    worker.wait_for_log("Cannot connect to")
    redis_server.start()
    site.send("slow.work", "afterwards")
    worker.wait_until(lambda: "afterwards" in started(project))


@pytest.mark.parametrize(("pool_type", "prefetched"), [("prefork", [1, 2, 3, 4]), ("gevent", [])])
def test_outside_pools_long_tasks_after_quick_ones_are_held_only_up_to_celerys_prefetch(
    site, redis_server, project, pool_type, prefetched
):
    site = site({}, BROADCAST)
    flood(site, "slow.empty", [[]] * 200)
    for number in range(30):
        site.send("slow.work", number, held=True)
    project.worker("--pool", pool_type, "--concurrency=1")
    site.started(1)
    wait_for(lambda: sorted(left_in(redis_server)[1]) == prefetched)

    everyone = Broadcast("all")
    site.send("slow.work", "everyone", queue=everyone, declare=[everyone.exchange])
    site.release(*range(30))
    assert [label for label in site.started(31) if label != "everyone"] == list(range(30))
    assert not any(entry["redelivered"] for entry in project.journal("start"))


@pytest.mark.parametrize(
    ("arguments", "settings", "most"),
    [(["--prefetch-multiplier=4"], {}, 4), ([], {"worker_prefetch_multiplier": 1}, 1)],
)
def test_a_prefetch_that_the_user_chose_is_never_passed(site, project, arguments, settings, most):
    site = site({}, COUNTING, task_acks_late=True, **settings)
    flood(site, "slow.count", [[]] * 100)
    project.worker(*arguments, "--loglevel=WARNING", wait=False)
    assert max(entry["held"] for entry in project.wait_for_journal("count", 100)) <= most + 1


def test_without_ack_emulation_nothing_is_fetched_ahead_that_a_kill_would_lose(site, redis_server, project):
    site = site(broker_transport_options={"ack_emulation": False})
    flood(site, "slow.empty", [[]] * 100)
    for number in range(5):
        site.send("slow.work", number, held=True)
    project.worker("-Q", "slow")
    site.started(1)
    assert site.depth("slow") == 4
    site.release(*range(5))
    assert site.started(5) == list(range(5))
