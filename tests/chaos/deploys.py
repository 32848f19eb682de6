"""Warm restarts under load, on plain Celery or with `wheel_url`. Judged by the log that the tasks keep."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing

from celery import Celery, chain
from sqlalchemy import NullPool, create_engine

from celery_wheel import Wheel
from tests.support import PATIENT_CALLS, Proxy, wait_for

# Beside these runs one that loses its database now and then.
WORKERS = (
    ("--concurrency=4",),
    ("--concurrency=2", "--max-tasks-per-child=25"),
    ("--autoscale=4,1",),
)
STEPS = 3
_OUTAGE_S = 2.5
_QUIET_S = 30

_APP = """
from celery import signals

app.conf.wheel_url = os.environ.get("STORE") or None

def work(name, seconds=0):
    time.sleep(seconds)
    record("ended", name=name)

app.task(name="early")(work)
app.task(name="late", acks_late=True)(work)

@app.task(name="step")
def step(flow, step):
    record("ended", name=f"{flow}.{step}")

@signals.worker_ready.connect
def say_so(**_):
    with open(os.environ["PLACE"] + ".new", "w") as file:
        file.write(str(os.getpid()))
    os.replace(os.environ["PLACE"] + ".new", os.environ["PLACE"])
"""
# Starts a new worker whenever the last has exited. Forking spares each the second that its imports would take.
_SUPERVISOR = """
import gc, os, sys
import celery.__main__, celery.apps.worker, celery.bin.celery, celery.concurrency.prefork, kombu.transport.redis
if os.environ.get("STORE"):
    import alembic.command, celery_wheel.contrib.http, celery_wheel.db.store, celery_wheel.worker.plugin, pymysql
gc.freeze()
while os.fork():
    if status := os.wait()[1]:
        print("A worker exited with status", status)
celery.__main__.main()
"""


class _Place:
    """Where one worker after another runs."""

    def __init__(self, project, number, kind, store):
        self._ready = project.folder / f"place{number}"
        options = ("--loglevel=WARNING", "--without-mingle", "--without-gossip", f"--hostname=w{number}@test")
        command = (sys.executable, "-c", _SUPERVISOR, "-A", "proj", "worker", *options, *kind)
        env = {"STORE": store or "", "PLACE": self._ready.name}
        self.process = project.spawn(*command, name="workers", env=env)

    def is_ready(self):
        return self._ready.exists()

    def restart(self):
        pid = int(self._ready.read_text())
        self._ready.unlink()
        os.kill(pid, signal.SIGTERM)


def deploys(project, broker_url, wheel_url, *, restarts, tasks):
    """Returns the counts. With no `wheel_url` the same work goes to plain Celery, with chains for workflows."""
    project.write(_APP, broker_url=broker_url, wheel_heartbeat_interval=1)
    with ExitStack() as stack:
        app = stack.enter_context(Celery("proj", broker=broker_url, set_as_current=False))
        link = wheel = None
        if wheel_url:
            app.conf.update(PATIENT_CALLS, wheel_url=wheel_url)
            link = stack.enter_context(Proxy(wheel_url))
            wheel = Wheel(app)
            stack.enter_context(closing(wheel.context.store))
            wheel.workflows.put("line", {str(n): _step(n) for n in range(STEPS)})
            project.beat("--loglevel=WARNING", env={"STORE": wheel_url})
        # A worker sleeps through most of its shutdown, so a long run is quicker with more of them.
        kinds = WORKERS * (1 if restarts < 50 else 3)
        places = [_Place(project, number, kind, wheel_url) for number, kind in enumerate(kinds)]
        places.append(_Place(project, len(kinds), ["--concurrency=2"], link and link.url))
        for place in places:
            place.process.wait_until(place.is_ready, interval=0.01)
        expected, journal, outage = set(), project.folder / "journal.jsonl", threading.Timer(0, int)
        for number in range(restarts):
            place = wait_for(lambda: next(filter(_Place.is_ready, places), None), interval=0.01)
            places.append(places.pop(places.index(place)))
            size = journal.stat().st_size
            expected |= _send(app, wheel, number, tasks // restarts)
            wait_for(lambda size=size: journal.stat().st_size > size, interval=0.005)
            place.restart()
            if link and number % 10 == 1 and not outage.is_alive():
                link.cut()
                outage = threading.Timer(_OUTAGE_S, link.heal)
                outage.start()
        wait_for(lambda: not outage.is_alive())
        _wait_until_quiet(journal, len(expected))
        states = _states(wheel_url) if wheel_url else Counter()
        for place in places:
            place.process.kill()
    ends = Counter(entry["name"] for entry in project.journal("ended"))
    return {
        "expected": len(expected),
        "lost": len(expected - ends.keys()),
        "finished twice": sum(count > 1 for count in ends.values()),
        "tracebacks": sum(place.process.log.count("Traceback") for place in places),
        "unclean exits": sum(place.process.log.count("A worker exited with status") for place in places),
        "not shown as succeeded at the first attempt": states.total(),
        **states,
    }


def _step(number):
    needs = [str(number - 1)] if number else []
    return {"task": "step", "kwargs": {"step": number}, "needs": needs, "external": True}


def _send(app, wheel, batch, count):
    """Sends tasks, of which a few are long enough to get in the way of others, and two workflows."""
    names, flows = [f"{batch}:{n}" for n in range(count)], [f"{batch}:flow{n}" for n in range(2)]
    calls = [
        app.signature("late" if n % 3 == 0 else "early", (name, 0.4 if n % 250 == 20 else 0))
        for n, name in enumerate(names)
    ]
    if wheel:
        wheel.delay_many(calls[::2])
        wheel.delay_many(calls[1::2], retries=1, backoff=0)
        for flow in flows:
            wheel.workflows.start("line", {"flow": flow})
    else:
        with app.producer_or_acquire() as producer:
            for call in calls:
                app.send_task(call.task, call.args, producer=producer)
        for flow in flows:
            chain(*(app.signature("step", (flow, n), immutable=True) for n in range(STEPS)), app=app).delay()
    return {*names, *(f"{flow}.{n}" for flow in flows for n in range(STEPS))}


def _wait_until_quiet(journal, count):
    """Until that many tasks have ended, or none has for a long time."""
    ended, progress_s = 0, time.monotonic()
    while time.monotonic() - progress_s < (_QUIET_S if ended < count else 2):
        time.sleep(0.25)
        if (now := journal.read_bytes().count(b"\n")) > ended:
            ended, progress_s = now, time.monotonic()


def _states(wheel_url):
    """Counts the runs and workflow runs that the store does not show as succeeded, and the repeated attempts."""
    query = """
        SELECT CONCAT('runs ', state), COUNT(*) FROM celery_wheel_runs WHERE state <> 'succeeded' GROUP BY state
        UNION ALL SELECT CONCAT('workflows ', state), COUNT(*) FROM celery_wheel_workflow_runs
        WHERE state <> 'succeeded' GROUP BY state
        UNION ALL SELECT 'runs retried', COUNT(*) FROM celery_wheel_runs WHERE attempt > 0
    """

    def read():
        with create_engine(wheel_url, poolclass=NullPool).connect() as connection:
            return +Counter(dict(connection.exec_driver_sql(query).all()))

    until_s = time.monotonic() + _QUIET_S
    while (found := read()) and time.monotonic() < until_s:
        time.sleep(0.5)
    return found
