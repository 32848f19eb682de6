"""Amazon SQS, played by moto's server on loopback."""

from uuid import uuid4

import pytest

from celery_wheel.base.errors import BrokerError, ConfigError
from celery_wheel.broker.checks import check_broker_at_start
from celery_wheel.broker.links.link import Postponed
from celery_wheel.broker.queues import asking, queue_depth
from celery_wheel.context import Context
from tests.support import wait_for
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
