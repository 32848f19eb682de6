"""A rolling upgrade from the first release, with its real processes and with work in flight."""

import re
import subprocess
import sys
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from celery import Celery
from sqlalchemy import NullPool, create_engine

from celery_wheel import Wheel
from celery_wheel.db.engine import parse_url
from celery_wheel.store import migrations
from tests.support import wait_for

pytestmark = pytest.mark.soak

RELEASED_COMMIT = "d93b7a1"
BURST = 2000
PERIOD_S = 0.5

# Both versions run this, so it uses only what the first release documents.
APP = f"""
import itertools
import celery_wheel
from celery_wheel import Wheel, current_run, every, once

VERSION = "old" if "released" in celery_wheel.__file__.split(os.sep)[-3] else "new"
wheel = Wheel(app)
app.conf.beat_schedule = {{"in code": {{"task": "tick", "schedule": {PERIOD_S}, "args": ["in code"], "missed": "all"}}}}

def start(label):
    run = current_run()
    record("start", label=label, version=VERSION, due_s=run and run.due_at.timestamp())

def expect(*labels):
    record("expected", labels=labels)

@app.task(name="tick")
def tick(name):
    record("tick", name=name, version=VERSION, due_s=current_run().due_at.timestamp())

@app.task(name="note")
def note(label):
    start(label)

@app.task(name="hold")
def hold(label):
    start(label)
    while not os.path.exists("upgraded"):
        time.sleep(0.05)
    return label

@app.task(name="retry_once", bind=True)
def retry_once(self, label, countdown):
    start(f"{{label}}, try {{self.request.retries}}")
    if not self.request.retries:
        raise self.retry(countdown=countdown)

@app.task(name="fail_once")
def fail_once(label):
    has_failed = os.path.exists(label)
    start(f"{{label}}, try {{has_failed:d}}")
    if not has_failed:
        open(label, "w").close()
        raise ValueError("on purpose")

@app.task(name="first")
def first(label):
    start(f"{{label}}, first")
    return label

@app.task(name="shard")
def shard(first):
    start(f"{{first}}, shard {{current_run().shard}}")

@app.task(name="last")
def last(first):
    start(f"{{first}}, last")

def steps(first, **last):
    return {{
        "first": {{"task": first}},
        "shard": {{"task": "shard", "needs": ["first"], "shards": 2}},
        "last": {{"task": "last", "needs": ["first", "shard"], **last}},
    }}

wheel.workflow("quick", steps("first"))

def start_workflow(name, label):
    wheel.workflows.start(name, kwargs={{"label": label}}, key=label)
    expect(f"{{label}}, shard 0", f"{{label}}, shard 1", f"{{label}}, last")

def ask_for_retries(label, after_s):
    wheel.delay(retry_once.s(f"{{label}} retry", after_s))
    wheel.delay(fail_once.s(f"{{label}} failure"), retries=1, backoff=after_s)
    expect(*(f"{{label}} {{kind}}, try {{number}}" for kind in ("retry", "failure") for number in (0, 1)))

def produce():
    for number in itertools.count():
        if os.path.exists(f"stop {{VERSION}} producer"):
            return
        label = f"{{VERSION}} {{number}}"
        wheel.delay(note.s(f"{{label}} delay"), after=1, key=label)
        note.apply_async([f"{{label}} countdown"], countdown=2)
        wheel.delay(note.s("cancelled"), after=600, key=f"{{label}} cancelled")
        assert wheel.cancel(key=f"{{label}} cancelled")
        expect(f"{{label}} delay", f"{{label}} countdown")
        if number % 4 == 0:
            start_workflow("quick", f"{{label}} workflow")
            expect(f"{{label}} workflow, first")
            ask_for_retries(label, 1.5)
        time.sleep(0.25)

def put_burst(name, after_s):
    at = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=after_s)
    labels = [f"{{name}} {{number}}" for number in range({BURST})]
    wheel.schedules.put_many({{label: {{"task": "note", "schedule": once(at), "args": [label]}} for label in labels}})
    expect(*labels)
    print(at.timestamp())
"""
IN_FLIGHT = f"""
wheel.schedules.put("at run time", "tick", every(seconds={PERIOD_S}), args=["at run time"], missed="all")
wheel.schedules.put("one at a time", "tick", every(seconds={PERIOD_S}), args=["one at a time"], overlap="skip")
wheel.delay(hold.s("running"))
wheel.delay(note.s("waiting"), after=15)
wheel.delay(note.s("tomorrow"), after="1d", key="tomorrow")
ask_for_retries("long", 15)
wheel.workflows.put("held", steps("hold"))
start_workflow("held", "held workflow")
wheel.workflows.put("slow", steps("first", wait=15))
start_workflow("slow", "slow workflow")
expect("running", "waiting", "held workflow", "slow workflow, first")
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder that holds the first release's package."""
    folder = tmp_path_factory.mktemp("released")
    export = ["git", "archive", RELEASED_COMMIT, "celery_wheel"]
    archive = subprocess.run(export, cwd=Path(__file__).parents[3], check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


class Deployment:
    """The node, the worker and the producer of one version."""

    def __init__(self, project, version, *path):
        self._project, self._version = project, version
        self._env = {"PYTHONPATH": ":".join(map(str, (project.folder, *path)))}
        self.node = project.beat(env=self._env)
        self.worker = project.worker(
            "--concurrency=4", f"--hostname={version}@test", env=self._env, wait=False
        )

    def start_producer(self):
        command = sys.executable, "-c", "import proj; proj.produce()"
        self.producer = self._project.spawn(*command, name="producer", env=self._env)

    def stop_producer(self):
        (self._project.folder / f"stop {self._version} producer").touch()
        assert self.producer.wait() == 0

    def drain_worker(self):
        """A released worker that is stopped while it is busy can give back a few tasks that it has begun."""
        self.python(f"""
            names = ["{self._version}@test"]
            app.control.cancel_consumer("celery", destination=names, reply=True, timeout=60)
            inspect = app.control.inspect(names, timeout=60)
            while any(inspect.reserved().values()) or any(inspect.active().values()):
                time.sleep(0.1)
        """)

    def python(self, source):
        return self._project.python(source, env=self._env).stdout


@pytest.mark.parametrize(
    ("kind", "has_zookeeper"), [("sqlite", False), ("mariadb", True), ("postgresql", True)]
)
def test_nothing_is_lost_or_started_twice(request, project, released, redis_url, kind, has_zookeeper):
    url = request.getfixturevalue(f"{kind}_url")
    zookeeper = request.getfixturevalue("zookeeper_hosts") if has_zookeeper else None
    project.write(
        APP, wheel_url=url, broker_url=redis_url, wheel_zookeeper=zookeeper, wheel_delay_threshold=1
    )

    def started():
        return Counter(entry["label"] for entry in project.journal("start"))

    def expected():
        return {label for entry in project.journal("expected") for label in entry["labels"]}

    def wait_until_started(labels):
        def check():
            assert sorted(labels - started().keys()) == []
            return True

        wait_for(check, 120, ignore=AssertionError, interval=0.5)

    old = Deployment(project, "old", released)
    old.node.wait_for_log("owns 256")
    old.python(IN_FLIGHT)
    old.start_producer()
    wait_until_started(
        {"running", "held workflow", "long retry, try 0", "long failure, try 0", "old 0 delay"}
    )

    assert version_of_tables(url) == "0001"
    new = Deployment(project, "new")
    new.start_producer()
    wait_until_started({"new 0 workflow, last"})
    new.worker.wait_for_log(" ready.")
    new.node.wait_for_log("This node owns" if has_zookeeper else "are now the stored ones")
    assert version_of_tables(url) == migrations.HEAD
    (project.folder / "upgraded").touch()
    old.python("put_burst('both', 8)")
    wait_until_started(expected())

    # The old node hands over while the next burst is being prepared, and the old worker leaves in the midst of it.
    due_s = float(new.python("put_burst('handed over', 8)"))
    old.stop_producer()
    wait_for(lambda: time.time() > due_s - 3)
    assert old.node.stop() == 0
    wait_for(lambda: any(label.startswith("handed over") for label in started()))
    old.drain_worker()
    assert old.worker.stop() == 0
    new.stop_producer()
    wait_until_started(expected())

    app = Celery("proj", set_as_current=False)
    app.conf.wheel_url = url
    wheel = Wheel(app)
    request.addfinalizer(wheel.context.store.close)
    check_schedules(project, wheel)
    check_store(wheel)
    assert [label for label, count in started().items() if count > 1] == []
    assert started().keys() == expected()
    starts = project.journal("start")
    assert [entry for entry in starts if entry["at"] < (entry["due_s"] or 0)] == []
    assert {entry["version"] for entry in starts if entry["label"].startswith("both")} == {"old", "new"}
    assert new.worker.stop() == new.node.stop() == 0
    logs = [old.worker.log, old.node.log, new.worker.log, new.node.log]
    errors = re.findall(r".*(?:ERROR|CRITICAL)/.*", "".join(logs))
    assert [line for line in errors if "on purpose" not in line] == []


def version_of_tables(url):
    with create_engine(parse_url(url), poolclass=NullPool).connect() as connection:
        return migrations.stored_version(connection)


def check_schedules(project, wheel):
    """Each goes on firing, with no occurrence twice. Those that may miss none have no gap. Then pauses them."""

    def due_s(name):
        return sorted(entry["due_s"] for entry in project.journal("tick") if entry["name"] == name)

    def has_no_gap(name):
        assert {round(later - earlier, 3) for earlier, later in pairwise(due_s(name))} == {PERIOD_S}
        return True

    now_s = time.time()
    for name in ("in code", "at run time", "one at a time"):
        wait_for(lambda name=name: due_s(name)[-1] > now_s)
        wheel.schedules.pause(name)
        assert max(Counter(due_s(name)).values()) == 1
    for name in ("in code", "at run time"):
        wait_for(lambda name=name: has_no_gap(name), ignore=AssertionError)


def check_store(wheel):
    """All that has run is recorded as a success, whichever versions stored, sent and ran it."""
    assert wheel.cancel(key="tomorrow")

    def check():
        for state in ("waiting", "sending", "sent", "running", "failed", "lost", "untracked"):
            assert list(wheel.runs.list(state=state)) == []
        for state in ("running", "failed"):
            assert list(wheel.workflows.list_runs(state=state)) == []
        return True

    wait_for(check, ignore=AssertionError, interval=0.5)
