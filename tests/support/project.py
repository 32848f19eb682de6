"""A user's Celery project in a folder, and the real processes that run it."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.ports import HOST, free_port, is_listening
from tests.support.processes import Process
from tests.support.waiting import wait_for

_PREAMBLE = '''\
import datetime, json, os, time

from celery import Celery, current_task

app = Celery({module!r})
app.conf.update({settings!r})


def record(event, **fields):
    """Append to the journal, in one write so that processes never mix their lines."""
    task_id = current_task.request.id if current_task else None
    entry = dict(event=event, at=time.time(), pid=os.getpid(), task_id=task_id) | fields
    with open({journal!r}, "ab", buffering=0) as journal:
        journal.write(json.dumps(entry, default=str).encode() + b"\\n")


'''


class Project:
    """Commands run in `folder`, on the module `proj` unless given another `module`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.processes = []
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("CELERY_")}
        self.env |= {"PYTHONUNBUFFERED": "1", "C_FORCE_ROOT": "1", "PYTHONPATH": str(self.folder)}
        # Without cached bytecode each process would spend seconds compiling its libraries.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self._journal = self.folder / "journal.jsonl"
        self._journal.touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def write(self, source="", *, module="proj", **settings):
        """Write an app with these settings, then `source`, which may use `app` and `record(event, ...)`."""
        # Or a test that runs at 04:00 would meet a message of celery.backend_cleanup.
        settings = {"result_expires": None, **settings} if settings else {}
        preamble = _PREAMBLE.format(module=module, settings=settings, journal=str(self._journal))
        (self.folder / f"{module}.py").write_text(preamble + textwrap.dedent(source))
        # Python would take a file rewritten within the second, at the same size, for the one it has cached.
        for cached in self.folder.glob(f"__pycache__/{module}.*.pyc"):
            cached.unlink()
        return self

    def start(self, *arguments, module="proj", env=None):
        """Start `celery -A module ...`, without waiting for it."""
        return self.spawn(*_celery(module, arguments), name=arguments[0], env=env)

    def spawn(self, *command, name="process", env=None):
        """Start any command."""
        log_path = self.folder / f"{name}-{len(self.processes) + 1}.log"
        self.processes.append(Process(command, log_path, cwd=self.folder, env=self.env | (env or {})))
        return self.processes[-1]

    def beat(self, *arguments, scheduler="wheel", **options):
        """Start a beat, without waiting for it. With `scheduler=None` the app's settings choose the class."""
        chosen = ["--scheduler", scheduler] if scheduler else []
        return self.start("beat", "--loglevel=INFO", *chosen, *arguments, **options)

    def worker(self, *arguments, wait=True, **options):
        """Start a worker, by default prefork with one child, and wait until it is ready."""
        name = f"worker{len(self.processes) + 1}@test"
        defaults = ["--loglevel=INFO", "--concurrency=1", f"--hostname={name}", "--without-mingle"]
        process = self.start("worker", *defaults, "--without-gossip", *arguments, **options)
        return process.wait_for_log(" ready.") if wait else process

    def flower(self, *arguments, **options):
        """Start Flower and wait until it listens. The process has a `url`."""
        port = free_port()
        process = self.start("flower", f"--address={HOST}", f"--port={port}", *arguments, **options)
        process.url = f"http://{HOST}:{port}"
        return process.wait_until(lambda: is_listening(port), what="Flower to listen")

    def run(self, *arguments, module="proj", **options):
        """Run `celery -A module ...` to its end, and return the `CompletedProcess`."""
        __tracebackhide__ = True
        return self.execute(*_celery(module, arguments), **options)

    def python(self, source, *, module="proj", **options):
        """Run `source` in a new process, after `from module import *`, and return the `CompletedProcess`."""
        __tracebackhide__ = True
        program = f"from {module} import *\n{textwrap.dedent(source)}"
        return self.execute(sys.executable, "-c", program, **options)

    def execute(self, *command, check=True, env=None, input="", timeout=120):
        """Run any command to its end. Unless `check` is false it must succeed."""
        __tracebackhide__ = True
        done = subprocess.run(
            [str(part) for part in command],
            cwd=self.folder,
            env=self.env | (env or {}),
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if check and done.returncode:
            raise AssertionError(f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def journal(self, event=None):
        """The entries, oldest first: dicts of `event`, `at`, `pid`, `task_id` and the given fields."""
        # What follows the last newline is still being written.
        entries = map(json.loads, self._journal.read_text().split("\n")[:-1])
        return [entry for entry in entries if event in (None, entry["event"])]

    def wait_for_journal(self, event=None, count=1, timeout=60):
        """Wait until `count` such entries are recorded, and return all that are."""
        __tracebackhide__ = True
        try:
            wait_for(lambda: len(self.journal(event)) >= count, timeout)
        except AssertionError:
            message = f"Waited {timeout} s for {count} of {event!r}; the journal ends {self.journal()[-20:]}"
            raise AssertionError(message) from None
        return self.journal(event)

    def close(self):
        for process in self.processes:
            process.kill()


def _celery(module, arguments):
    return [sys.executable, "-m", "celery", "-A", module, *arguments]
