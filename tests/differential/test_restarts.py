"""Tasks in flight fare the same with `wheel_url` as on plain Celery when a worker stops or a broker reroutes them."""

import signal

import pytest

from tests.differential.differences import assert_alike
from tests.differential.sides import start_workers
from tests.support import wait_for

pytestmark = pytest.mark.soak

DEAD_LETTERING = """
from kombu import Exchange, Queue

def queue(name, then, **arguments):
    dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": then}
    return Queue(name, Exchange(name), name, queue_arguments=dead | arguments)

app.conf.task_queues = [queue("celery", "pause"), queue("pause", "celery", **{"x-message-ttl": 500})]
"""


def send(side, *calls):
    """Each call is an id, a task and its arguments. Later ones fall due later."""
    side.project.python(f"""
        if app.conf.get("wheel_url"):
            __import__("celery_wheel").Wheel(app)
        for n, (id, task, *args) in enumerate({calls!r}):
            app.tasks[task].apply_async(args, task_id=f"countdown.{{id}}", countdown=6 + n / 2)
    """)


def wait_for_signal(side, name, id, count=1):
    def sent():
        return [
            e
            for e in side.project.journal("signal")
            if (e["name"], e["task_id"]) == (name, f"countdown.{id}")
        ]

    wait_for(lambda: len(sent()) >= count, 90, what=f"{count} of {name} for {id}")


def release(side, *ids):
    for id in ids:
        (side.project.folder / f"countdown.{id}.released").touch()


def without_deliveries(observations):
    """How often a task that has not begun is fetched and given back depends on the moment."""
    for entries in observations.values():
        entries[:] = [
            e for e in entries if e.get("type", e.get("name")) not in ("task_received", "task-received")
        ]
    return observations


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGQUIT], ids=["warm", "cold"])
def test_a_shutdown_with_running_and_prefetched_tasks(sides, broker, ending):
    both = sides(broker)
    running = start_workers(both, "--concurrency=2")
    for side in both:
        send(side, ("early", "hold"), ("late", "hold_late"), ("behind", "echo"), ("behind_late", "echo_late"))
    for side, worker in running:
        side.project.wait_for_journal("holding", 2)
        wait_for_signal(side, "task_received", "behind_late")
        worker.signal(ending)
        if ending == signal.SIGTERM:
            worker.wait_for_log("Warm shutdown")
            release(side, "early", "late")
    for side, worker in running:
        worker.wait()
        release(side, "early", "late")

    for side, worker in start_workers(both, "--concurrency=2"):
        for id in ("late", "behind", "behind_late"):
            wait_for_signal(side, "task_postrun", id)
        side.finish(worker)

    assert_alike(*(without_deliveries(side.observations()) for side in both))


def test_a_killed_worker_whose_messages_the_broker_delivers_again(sides):
    both = sides("rabbitmq")
    running = start_workers(both, "--concurrency=2")
    for side in both:
        send(side, ("early", "hold"), ("late", "hold_late"), ("behind", "echo"))
    for side, worker in running:
        side.wait_for_events("task-started", 2)
        wait_for_signal(side, "task_received", "behind")
        worker.kill()
        release(side, "early", "late")

    for side, worker in start_workers(both, "--concurrency=2"):
        for id in ("late", "behind"):
            wait_for_signal(side, "task_postrun", id)
        side.finish(worker)

    assert_alike(*(without_deliveries(side.observations()) for side in both))


def test_a_rejected_message_that_is_dead_lettered_back(sides):
    both = sides("rabbitmq", DEAD_LETTERING)
    running = start_workers(both)
    for side in both:
        side.project.python("app.amqp.queues['pause'](app.connection()).declare()")
        send(side, ("rejected", "reject_late", False))

    for side, worker in running:
        wait_for_signal(side, "task_postrun", "rejected", count=2)
        side.finish(worker)

    seen = [side.observations() for side in both]
    for observations in seen:
        for entry in observations["countdown.rejected"]:
            entry.get("headers", {}).pop("x-death", None)  # It holds the time of day.
    assert_alike(*seen)
