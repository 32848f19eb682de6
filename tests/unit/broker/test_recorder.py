import json
import threading
import time
from functools import wraps
from uuid import uuid4

import pytest
from celery import Celery, Task, chain, chord, group, signals
from celery.contrib.django.task import DjangoTask
from kombu import Exchange, Producer, Queue

from celery_wheel.broker.observers import building_is_observed
from celery_wheel.broker.recorder import Recorder, is_recording
from tests.support import drain, free_port
from tests.support.recording import make_app, record


@pytest.fixture
def app():
    return make_app(task_default_queue=uuid4().hex, result_backend="cache+memory://")


def sent(app):
    return drain("memory://", app.conf.task_default_queue)


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_recording_needs_neither_broker_nor_result_backend(scheme):
    nowhere = f"127.0.0.1:{free_port()}"
    app = make_app(f"{scheme}://{nowhere}", result_backend=f"redis://{nowhere}", task_send_sent_event=True)
    assert [message.is_task for message in record(app, countdown=5)] == [True, False]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda s: s(1), ["echo"]),
        (lambda s: chain(s(1), s(2)), ["echo"]),
        (lambda s: group(s(1), s(2)), ["echo"] * 2),
        (lambda s: group(s(1) | s(2), s(3)), ["echo"] * 2),
        (lambda s: chord([s(1), s(2)], s()), ["echo"] * 2),
        (lambda s: chain(group(s(1), s(2)), s(), s()), ["echo"] * 2),
    ],
)
def test_a_canvas_is_recorded_and_not_sent(app, make, names):
    recorder = Recorder(app, follow_results=False)
    with recorder.record() as messages:
        make(app.tasks["echo"].s).apply_async(producer=recorder.producer)
    assert [message.task_name for message in messages] == names
    assert sent(app) == []


def test_sends_without_the_producer_go_out_directly(app):
    echo, recorder = app.tasks["echo"], Recorder(app, follow_results=False)
    with recorder.record() as messages:
        (echo.s(0) | echo.s()).apply_async(producer=recorder.producer)
        echo.delay(1)
        (echo.s(2) | echo.s()).delay()
        other = threading.Thread(target=echo.delay, args=[3])
        other.start()
        other.join()
    assert len(messages) == 1
    assert [message.args for message in sent(app)] == [[1], [2], [3]]


def test_the_head_of_a_chain_is_known_to_be_recorded(app):
    echo, recorder, seen = app.tasks["echo"], Recorder(app, follow_results=False), []
    send_task = app.send_task
    app.send_task = lambda *a, **k: seen.append(is_recording(k["producer"])) or send_task(*a, **k)
    with recorder.record():
        echo.apply_async(producer=recorder.producer)
        (echo.s() | echo.s()).apply_async(producer=recorder.producer)
        echo.delay()
    assert seen == [True, True, False]


def test_blocks_nest_and_the_producer_is_useless_outside_them(app):
    recorder = Recorder(app, follow_results=False)
    with recorder.record() as outer:
        with recorder.record() as inner:
            app.send_task("inner", producer=recorder.producer)
        app.send_task("outer", producer=recorder.producer)
    assert [message.task_name for message in inner + outer] == ["inner", "outer"]
    with pytest.raises(RuntimeError, match="outside"):
        app.send_task("lost", producer=recorder.producer)


def test_a_held_message_avoids_the_delay_queues_of_quorum_apps():
    queue = Queue("celery", Exchange("tasks", "topic"), "go", queue_arguments={"x-queue-type": "quorum"})
    app = make_app("amqp://", task_queues=[queue])
    (held,), (native,) = record(app, countdown=0.5, held=True), record(app, countdown=60)
    assert (held.address.exchange, held.address.routing_key, held.queue) == ("tasks", "go", "celery")
    assert held.eta_us
    assert native.address.exchange == "celery_delayed_27"


def wrapping(function, transparent=False):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    if transparent:
        wrapper.wheel_transparent = True
    return wrapper


@pytest.fixture
def unobserved(app, monkeypatch):
    """Undoes what other tests' tracers have left behind in this process."""
    for owner, name in ((Task, "apply_async"), (Celery, "send_task"), (Producer, "publish")):
        method = getattr(owner, name)
        while hasattr(method, "__wrapped__"):
            method = method.__wrapped__
        monkeypatch.setattr(owner, name, method)
    record(app)
    assert not building_is_observed(app, "echo")
    return app


@pytest.mark.parametrize("signal", [signals.before_task_publish, signals.after_task_publish])
def test_a_receiver_observes_only_the_tasks_that_it_listens_for(unobserved, signal):
    def receiver(**_):
        pass

    signal.connect(receiver, sender="echo")
    try:
        assert building_is_observed(unobserved, "echo")
        assert not building_is_observed(unobserved, "other")
    finally:
        signal.disconnect(receiver, sender="echo")
    assert not building_is_observed(unobserved, "echo")


@pytest.mark.parametrize(
    ("owner", "name"), [(Task, "apply_async"), (Celery, "send_task"), (Producer, "publish")]
)
@pytest.mark.parametrize("patch", [wrapping, lambda function: lambda *a, **k: function(*a, **k)])
def test_a_patch_observes(unobserved, monkeypatch, owner, name, patch):
    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
    assert building_is_observed(unobserved, "echo")


def test_our_wrapper_is_looked_through_and_hides_no_observer(unobserved):
    app, original = unobserved, unobserved.send_task
    app.send_task = ours = wrapping(original, transparent=True)
    assert not building_is_observed(app, "echo")
    app.send_task = wrapping(wrapping(original), transparent=True)
    assert building_is_observed(app, "echo")
    app.send_task = wraps(ours)(eval("lambda *a, **k: None", {"__name__": "tracer"}))
    assert building_is_observed(app, "echo")


def test_our_stand_in_on_the_app_hides_no_patch_of_its_class(unobserved, monkeypatch):
    unobserved.send_task = wrapping(unobserved.send_task, transparent=True)
    monkeypatch.setattr(Celery, "send_task", wrapping(Celery.send_task))
    assert building_is_observed(unobserved, "echo")


def test_an_override_observes_but_djangos_task_class_does_not(unobserved):
    class Audited(Task):
        def apply_async(self, *args, **kwargs):
            return super().apply_async(*args, **kwargs)

    def body():
        pass

    for base in (Audited, DjangoTask):
        unobserved.task(name=base.__name__, base=base, shared=False, lazy=False)(body)
    assert building_is_observed(unobserved, "Audited")
    assert not building_is_observed(unobserved, "DjangoTask")


def test_a_sent_event_can_be_built_ahead_and_is_dated_for_its_sending(unobserved):
    unobserved.conf.task_send_sent_event = True
    recorder, before_s = Recorder(unobserved, follow_results=False), time.time()

    with recorder.record(ahead_s=600) as messages:
        unobserved.send_task("echo", producer=recorder.producer)

    assert not building_is_observed(unobserved, "echo")
    assert before_s <= json.loads(messages[1].body)["timestamp"] - 600 <= time.time()
