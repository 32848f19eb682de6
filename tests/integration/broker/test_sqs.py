"""Amazon SQS, played by moto's server on loopback."""

from uuid import uuid4

import psutil
import pytest

from celery_wheel.base.errors import BrokerError, ConfigError
from celery_wheel.broker.checks import check_broker_at_start
from celery_wheel.broker.links.link import Postponed
from celery_wheel.broker.queues import asking, queue_depth
from celery_wheel.context import Context
from tests.support import wait_for
from tests.support.fleet import Fleet
from tests.support.recording import make_app, record
from tests.support.servers.brokers import Sqs

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def sqs():
    with pytest.MonkeyPatch.context() as patch, Sqs() as server:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def queue():
    return uuid4().hex


def app_of(url, queue, settings=(), **options):
    options = {**Sqs.transport_options, **options}
    return make_app(url, task_default_queue=queue, broker_transport_options=options, **dict(settings))


def send_all(publisher, encoded_runs):
    """Offers what was postponed again, as a node does, and returns the refusals."""
    waiting, refused = dict(enumerate(encoded_runs)), {}
    while waiting:
        unsent = {list(waiting)[place]: why for place, why in publisher.send(list(waiting.values())).items()}
        waiting = {index: encoded_runs[index] for index, why in unsent.items() if isinstance(why, Postponed)}
        refused |= {index: why for index, why in unsent.items() if index not in waiting}
    return refused


@pytest.mark.parametrize("suffix", ["", ".fifo"])
def test_sqs_gets_what_celery_would_send(sqs, queue, publisher_for, suffix):
    app = app_of(sqs.url, queue + suffix)
    publisher = publisher_for(app)
    options = {"task_id": "a", "MessageGroupId": "tenant"} if suffix else {"task_id": "a"}
    app.tasks["echo"].apply_async(("é",), **options)
    assert publisher.send([publisher.prepare(record(app, "é", **options))]) == {}
    theirs, ours = sqs.take(queue + suffix)
    for envelope in (theirs, ours):
        del envelope["properties"]["delivery_tag"]
    assert ours == theirs


@pytest.mark.parametrize(
    ("padding", "options", "cause"),
    [
        (1_100_000, {}, "must be shorter"),
        (0, {"queue": "unknown"}, "predefined_queues"),
        (0, {"message_attributes": {"colour": "red"}}, "ParamValidationError"),
    ],
)
def test_a_refused_message_affects_only_itself(sqs, queue, publisher_for, padding, options, cause):
    app = app_of(sqs.url, queue, predefined_queues={queue: {"url": sqs.create_queue(queue)}})
    publisher = publisher_for(app)
    batch = [record(app, task_id="a"), record(app, "x" * padding, **options), record(app, task_id="b")]
    refused = send_all(publisher, [publisher.prepare(messages) for messages in batch])
    assert list(refused) == [1]
    assert cause in refused[1]
    assert [envelope["headers"]["id"] for envelope in sqs.take(queue)] == ["a", "b"]


def test_an_outage_is_the_brokers_fault_and_the_same_messages_go_later(sqs, queue, publisher_for, proxy):
    link = proxy(sqs.url)
    app = app_of(link.url, queue)
    publisher = publisher_for(app)
    encoded_runs = [publisher.prepare(record(app))] * 2
    publisher.warm(encoded_runs)
    link.cut()
    with pytest.raises(BrokerError, match=str(link.port)):
        publisher.send(encoded_runs)
    link.heal()
    assert send_all(publisher, encoded_runs) == {}
    assert len(sqs.take(queue)) == 2


def test_asking_after_a_queue_does_not_create_it(sqs, queue):
    with asking(app_of(sqs.url, queue)) as connection:
        assert queue_depth(connection, queue) == 0
    assert not sqs.client().list_queues(QueueNamePrefix=queue).get("QueueUrls")


def test_a_pool_without_a_predefined_queue_is_refused_at_the_start(sqs, queue, sqlite_url):
    settings = {"wheel_url": sqlite_url, "wheel_pools": {"reports": {"tasks": ["reports.*"]}}}
    app = app_of(sqs.url, queue, settings, predefined_queues={queue: {"url": sqs.create_queue(queue)}})
    with pytest.raises(ConfigError, match=r"add it there as '\S*reports'"):
        check_broker_at_start(app, Context.of(app).settings)


def test_schedules_and_delays_run_once_beside_one_that_is_too_large(sqs, queue, project, sqlite_url):
    source = """
        from celery_wheel import Wheel
        wheel = Wheel(app)

        @app.task(name="note")
        def note(what, padding=""):
            record(what)
    """
    project.write(
        source,
        broker_url=sqs.url,
        broker_transport_options=Sqs.transport_options | {"wait_time_seconds": 1, "polling_interval": 0.1},
        task_default_queue=queue,
        wheel_url=sqlite_url,
        beat_schedule={"tick": {"task": "note", "schedule": 1, "args": ["tick"]}},
    )
    project.python("""
        for number in range(5):
            wheel.delay(note.s("delay", "x" * 800_000 * (number == 2)), after=0)
    """)
    project.worker()
    node = project.beat()
    project.wait_for_journal("delay", 4)
    project.wait_for_journal("tick", 3)
    wait_for(lambda: "must be shorter" in node.log_path.read_text())
    assert len(project.journal("delay")) == 4


@pytest.fixture
def fleet_on(sqs, queue, project, closing):
    def make(wheel_url, suffix="", **settings):
        polling = {"wait_time_seconds": 1, "polling_interval": 0.1, "visibility_timeout": 10}
        settings |= {"broker_transport_options": Sqs.transport_options | polling}
        return closing(Fleet(project, wheel_url, sqs.url, task_default_queue=queue + suffix, **settings))

    return make


def left_in(sqs, queue):
    """How many messages wait, or are held by a worker."""
    client = sqs.client()
    url = client.get_queue_url(QueueName=queue)["QueueUrl"]
    found = client.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
    return int(found["ApproximateNumberOfMessages"]) + int(found["ApproximateNumberOfMessagesNotVisible"])


@pytest.mark.parametrize(("pool", "suffix"), [("prefork", ""), ("threads", ""), ("prefork", ".fifo")])
def test_a_worker_tracks_runs_retries_countdowns_and_workflows(
    sqs, queue, fleet_on, project, sqlite_url, pool, suffix
):
    fleet = fleet_on(sqlite_url, suffix)
    worker = fleet.start(f"--pool={pool}", "--concurrency=2")
    echoes = [fleet.delay("echo", number) for number in range(20)]
    failing, retrying = fleet.delay("fail", retries=1, backoff=0), fleet.delay("retry", 1, 2)
    tomorrow = fleet.plain.send_task("echo", ["tomorrow"], countdown=86_400)
    step = {"task": "echo", "external": True}
    steps = {"first": {**step, "args": [20]}, "second": {**step, "args": [21], "needs": ["first"]}}
    fleet.wheel.workflows.put("pair", steps)
    flow = fleet.wheel.workflows.start("pair")

    assert {fleet.wait(run.id, "succeeded").attempt for run in echoes} == {0}
    assert fleet.wait(failing.id, "failed").attempt == 1
    assert fleet.wait(retrying.id, "succeeded").attempt == 2
    fleet.wait(tomorrow.id, "waiting")
    wait_for(lambda: fleet.wheel.workflows.get_run(flow.id).state == "succeeded")
    wait_for(lambda: left_in(sqs, queue + suffix) == 0)
    assert worker.stop() == 0
    assert sorted(fleet.echoed()) == list(range(22))
    assert "Traceback" not in fleet.node.log
    assert "will try again" not in worker.log + fleet.node.log


def test_a_task_starts_once_past_the_visibility_timeout_and_one_that_is_cancelled_stops(
    sqs, queue, fleet_on, project, sqlite_url
):
    fleet = fleet_on(sqlite_url)
    worker = fleet.start("--concurrency=3")
    long, stopped = fleet.delay("held_late", "long"), fleet.delay("held", "stopped")
    wait_for(lambda: fleet.began("long") and fleet.began("stopped"))
    assert fleet.wheel.cancel(stopped.id, force=True)
    (pid,) = (entry["pid"] for entry in project.journal("began") if entry["label"] == "stopped")
    wait_for(lambda: not psutil.pid_exists(pid))
    worker.wait_for_log("is not run, because its run is running")

    fleet.release("long")

    assert fleet.wait(long.id, "succeeded").attempt == 0
    wait_for(lambda: left_in(sqs, queue) == 0)
    assert (fleet.began("long"), fleet.began("stopped")) == (1, 1)


def test_a_task_that_stops_every_heartbeat_is_started_once(fleet_on, project, sqlite_url):
    source = """
    @app.task(name="blocking", acks_late=True)
    def blocking(seconds):
        record("blocking")
        __import__("ctypes").PyDLL(None).sleep(seconds)  # It keeps the GIL.
    """
    fleet = fleet_on(sqlite_url, source=source)
    fleet.start("--pool=threads")
    run = fleet.delay("blocking", 6)
    project.wait_for_journal("blocking")
    project.worker()

    assert fleet.wait(run.id, "succeeded").attempt == 0
    assert len(project.journal("blocking")) == 1
    assert "counts as dead" not in fleet.node.log


def test_when_a_worker_dies_only_what_sqs_no_longer_has_is_lost(sqs, queue, fleet_on, project, sqlite_url):
    fleet = fleet_on(sqlite_url, wheel_heartbeat_interval=0.2)
    doomed = fleet.start("--concurrency=2")
    early, late = fleet.delay("held", "early"), fleet.delay("held_late", "late")
    project.wait_for_journal("began", 2)
    prefetched = fleet.delay("echo", "prefetched")
    doomed.wait_until(lambda: doomed.log.count("] received") == 3 and left_in(sqs, queue) == 2)

    doomed.kill()
    fleet.release("late")
    project.worker()

    assert "died" in fleet.wait(early.id, "lost").error
    for run in (late, prefetched):
        fleet.wait(run.id, "succeeded")
    assert (fleet.began("early"), fleet.began("late"), fleet.echoed()) == (1, 2, ["prefetched"])


def test_a_worker_without_its_database_leaves_runs_to_others(fleet_on, project, proxy, mariadb_url):
    fleet, link = fleet_on(mariadb_url), proxy(mariadb_url)
    link.cut()
    broken = fleet.start(env={"OTHER_WHEEL_URL": link.url})
    runs = [fleet.delay("echo", number) for number in range(10)]
    broken.wait_for_log("leaves their messages to others")

    project.worker()

    for run in runs:
        fleet.wait(run.id, "succeeded")
    assert sorted(fleet.echoed()) == list(range(10))
    assert "Traceback" not in broken.log


def test_a_pools_worker_keeps_a_limit_and_gives_back_what_it_holds_when_it_stops(
    fleet_on, project, sqlite_url
):
    pool = uuid4().hex
    fleet = fleet_on(
        sqlite_url,
        wheel_pools={pool: {"tasks": ["held", "echo"], "concurrency": 2}},
        wheel_limits={"one": {"tasks": "held", "concurrency": 1}},
    )
    worker = fleet.start("-Q", pool, "--concurrency=2")
    runs = [fleet.delay("held", "limited") for _ in range(2)]
    wait_for(lambda: fleet.began("limited") and fleet.wheel.limits.get("one").waiting == 1)
    fleet.release("limited")
    runs += [fleet.delay("echo", number) for number in range(40)]
    project.wait_for_journal("echo", 3)

    assert worker.stop() == 0
    project.worker("-Q", pool)

    for run in runs:
        fleet.wait(run.id, "succeeded")
    assert (fleet.began("limited"), sorted(fleet.echoed())) == (2, list(range(40)))
    assert "Traceback" not in worker.log
