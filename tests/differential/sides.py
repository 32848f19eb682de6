"""The two sides of a comparison: one project on plain Celery, and the same project with `wheel_url`."""

import json
import re
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from celery import Celery

from celery_wheel import Wheel
from tests.differential.differences import GAVE_BACK
from tests.support import wait_for

ROOT = Path(__file__).parents[2]
WAYS = ("countdown", "countdown_without_wheel", "at_once")
_EVENT_FIELDS = (
    "type",
    "name",
    "args",
    "kwargs",
    "retries",
    "result",
    "exception",
    "expired",
    "terminated",
    "requeue",
    "parent_id",
    "root_id",
    "queue",
)
_UNFINISHED = ["waiting", "sending", "sent", "running"]
_RANDOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|0x[0-9a-f]+|(?<=Job: )\d+")
_READ_RESULTS = """
    import sys

    for id in json.load(sys.stdin):
        meta = app.backend.get_task_meta(id)
        record("result", task_id=id, state=meta["status"], value=repr(meta["result"]), stored=meta.get("name"))
"""


class Events(threading.Thread):
    """Collects the events of one broker, as Flower would."""

    def __init__(self, broker_url):
        super().__init__(daemon=True)
        self.seen, self._is_done = [], False
        self._app = Celery(broker=broker_url, set_as_current=False)
        self._app.conf.event_queue_exclusive = True
        self._listening = threading.Event()

    def __enter__(self):
        self.start()
        assert self._listening.wait(60)
        return self

    def __exit__(self, *_):
        self._is_done = True
        self.join()

    def run(self):
        with self._app.connection() as connection:
            receiver = self._app.events.Receiver(connection, {"*": self.seen.append})
            with receiver.consumer_context(wakeup=False) as (listener, _, _):
                while not self._is_done:
                    with suppress(TimeoutError):
                        listener.drain_events(timeout=0.3)
                    self._listening.set()

    def count(self, type):
        return sum(event["type"] == type for event in self.seen)


class Side:
    """A project whose worker, producers and events are watched. With `wheel_url` it also has a node."""

    def __init__(self, project, events, source="", **settings):
        self.project, self._events, self._settings = project, events, settings
        project.env["PYTHONPATH"] += f":{ROOT}"
        project.write(f"{source}\nimport tests.differential.tasks", **settings)
        self._node = project.beat() if "wheel_url" in settings else None

    def wait_until_ready(self, worker):
        worker.wait_for_log(" ready.")
        if self._node:
            self._node.wait_for_log("owns 256")

    def play(self, way, names):
        """Start a producer that plays these scenarios."""
        return self.project.spawn(sys.executable, "-m", "tests.differential.producer", way, *names, name=way)

    def runs(self, **filters):
        app = Celery("proj", set_as_current=False)
        app.conf.update(self._settings)
        wheel = Wheel(app)
        try:
            return list(wheel.runs.list(limit=1000, **filters))
        finally:
            wheel.context.store.close()

    def finish(self, worker):
        """Stop the worker once nothing is left that could start, and wait for its last event."""
        if self._node:
            # Those that are left show as a mismatch, beside all the others.
            with suppress(AssertionError):
                wait_for(lambda: not self.runs(state=_UNFINISHED), 20, interval=0.5)
        offline = self._events.count("worker-offline")
        assert worker.stop() == 0
        self.wait_for_events("worker-offline", offline + 1)

    def wait_for_events(self, type, count):
        wait_for(lambda: self._events.count(type) >= count, what=f"{count} of {type}")

    def observations(self):
        """For each task id, all that was seen of it."""
        ids = {entry["task_id"] for entry in self.project.journal()} | {
            e.get("uuid") for e in self._events.seen
        }
        ids = {id for id in ids if str(id).startswith(WAYS)}
        ids |= {f"{id.rpartition('.')[0]}.body" for id in ids if ".chord_" in id and id.count(".") == 2}
        self.project.python(_READ_RESULTS, input=json.dumps(sorted(ids)))
        events = (
            {"event": "event", "task_id": event.get("uuid")}
            | {k: event[k] for k in _EVENT_FIELDS if k in event}
            for event in self._events.seen
        )
        seen = defaultdict(list)
        for entry in (*self.project.journal(), *events):
            if entry["task_id"] in ids:
                kept = {key: value for key, value in entry.items() if key not in ("at", "pid", "task_id")}
                seen[entry["task_id"]].append(json.loads(_RANDOM.sub("?", json.dumps(kept))))
        for run in self.runs(state=_UNFINISHED) if self._node else ():
            seen[run.task_id].append({"event": "unfinished run", "state": run.state})
        if any("cannot claim runs" in process.log for process in self.project.processes):
            for entries in seen.values():
                entries.append(GAVE_BACK)
        return seen


def start_workers(sides, *arguments):
    """Start a worker on each side. Returns each side with its worker, once all are ready."""
    arguments = ("--queues=celery,other", "--task-events", *arguments)
    pairs = [(side, side.project.worker(*arguments, wait=False)) for side in sides]
    for side, worker in pairs:
        side.wait_until_ready(worker)
    return pairs
