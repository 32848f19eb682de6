"""A user's program, which plays scenarios side by side: `python -m tests.differential.producer WAY NAME...`."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from proj import app, record

from tests.differential import scenarios
from tests.differential.tasks import COUNTDOWN_S

_PATIENCE_S = 120


class Journal(threading.Thread):
    """The entries that the project's processes have written so far."""

    def __init__(self):
        super().__init__(daemon=True)
        self.entries, self.grown = {}, threading.Condition()

    def run(self):
        with open("journal.jsonl") as file:
            rest = ""
            while True:
                *lines, rest = (rest + file.read()).split("\n")
                with self.grown:
                    for entry in map(json.loads, lines):
                        self.entries.setdefault(entry["task_id"], []).append(
                            entry.get("name", entry["event"])
                        )
                    if lines:
                        self.grown.notify_all()
                time.sleep(0.1)


class Case:
    """One scenario, sent in one way. The ids of its tasks begin with its own, so they match on both sides."""

    def __init__(self, way, name, journal):
        self.id, self._journal = f"{way}.{name}", journal
        self.countdown = {} if way == "at_once" else {"countdown": COUNTDOWN_S}

    def signature(self, task, *args, part="", **options):
        return app.signature(task, args, task_id=self.id + part, **options)

    def send(self, task, *args, part="", **options):
        return self.signature(task, *args, part=part).apply_async(**self.countdown | options)

    def wait(self, name="task_postrun", count=1, part=""):
        """Wait until the journal has this many entries of a signal or an event for the task."""
        id, journal = self.id + part, self._journal
        with journal.grown:
            if not journal.grown.wait_for(
                lambda: journal.entries.get(id, []).count(name) >= count, _PATIENCE_S
            ):
                raise TimeoutError(f"Waited for {count} of {name}, and saw {journal.entries.get(id)}.")

    def until(self, condition):
        given_up_s = time.monotonic() + _PATIENCE_S
        while not (answer := condition()):
            if time.monotonic() > given_up_s:
                raise TimeoutError("A condition never came true.")
            time.sleep(0.3)
        return answer

    def wait_for_result(self, part=""):
        self.until(lambda: app.backend.get_state(self.id + part) in app.backend.READY_STATES)

    def wait_until_held(self, part=""):
        """Wait until `inspect` shows the task, as it does once a worker or the store holds it."""
        id, inspect = self.id + part, app.control.inspect(limit=1, timeout=10)
        return self.until(lambda: next(iter((inspect.query_task(id) or {0: {}}).values())).get(id))

    def release(self):
        Path(f"{self.id}.released").touch()

    def note(self, **observed):
        record("noted", task_id=self.id, **observed)


def play(way, name, journal):
    case = Case(way, name, journal)
    app.set_current()
    try:
        getattr(scenarios, name)(case)
    except Exception as error:
        record("broken", task_id=case.id, error=repr(error))
    case.note(played=True)


def main(way, *names):
    if way != "countdown_without_wheel" and app.conf.get("wheel_url"):
        from celery_wheel import Wheel

        Wheel(app)
    app.finalize()
    # celery-once and Celery would import it from two threads, in orders that Python refuses as a deadlock.
    import_module("redis.lock")
    journal = Journal()
    journal.start()
    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(lambda name: play(way, name, journal), names))


if __name__ == "__main__":
    main(*sys.argv[1:])
