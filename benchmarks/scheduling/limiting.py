"""Three ways to limit one task: `wheel_limits`, a Redis lock or counter with `retry`, and a DBOS queue.

Each takes a `rate` a second, or else runs one task at a time for each key. Its task notes its start and its end.
"""

import json
import sys
import time

from celery import Celery

from tests.support import wait_for

# The recipe's countdown and DBOS's polling are both a second by custom, which would make them far slower here.
RETRY_S = POLL_S = 0.1

_WORK = """
def work(key, length_s):
    began_s = time.time()
    if length_s:
        time.sleep(length_s)
    record("ran", key=key, began=began_s)
"""
_OURS = """
app.task(name="work")(work)
app.task(name="other")(work)
"""
_RECIPE = """
import redis

shared = redis.Redis.from_url(app.conf.broker_url)

@app.task(name="work", bind=True, max_retries=None)
def limited(task, key, length_s):
    if {rate}:
        second = f"starts:{{int(time.time())}}"
        if shared.pipeline().incr(second).expire(second, 2).execute()[0] > {rate}:
            raise task.retry(countdown=1)
        return work(key, length_s)
    lock = shared.lock(f"lock:{{key}}", timeout=60)
    if not lock.acquire(blocking=False):
        raise task.retry(countdown={retry_s})
    try:
        work(key, length_s)
    finally:
        lock.release()
"""
_DBOS = """
from dbos import DBOS, SetEnqueueOptions

def launch(listens):
    DBOS(config={{"name": "bench", "system_database_url": {url!r}, "log_level": "ERROR",
                 "application_version": "1", "executor_id": str(os.getpid())}})
    workflow = DBOS.workflow()(work)
    DBOS.listen_queues(["limited"] if listens else [])
    DBOS.launch()
    return DBOS.register_queue("limited", polling_interval_sec={poll_s}, **{options!r}), workflow

def send(calls):
    queue, workflow = launch(False)
    for key, length_s in calls:
        with SetEnqueueOptions(queue_partition_key=None if {rate} else str(key)):
            queue.enqueue(workflow, key, length_s)
    os._exit(0)

def serve():
    launch(True)
    record("ready")
    time.sleep(3600)
"""
_READY = """
from celery.signals import worker_ready

worker_ready.connect(lambda **_: record("ready"), weak=False)
"""


class _Side:
    def start(self, workers):
        """Start workers, and return the time at which the last was ready."""
        self.workers = [self._start_one() for _ in range(workers)]
        return self.project.wait_for_journal("ready", workers, timeout=120)[-1]["at"]

    def ran(self, count, until_s):
        """Wait until so many tasks have run or until that time, and return them in the order of their starts."""
        path = self.project.folder / "journal.jsonl"
        wait_for(
            lambda: time.time() > until_s or path.read_bytes().count(b'"ran"') >= count, 600, interval=0.5
        )
        return sorted(self.project.journal("ran"), key=lambda one: one["began"])


class _OnCelery(_Side):
    def __init__(self, bench, source, broker="redis", **settings):
        self.settings = {"broker_url": bench.broker(broker), **settings}
        self.project = bench.project().write(_WORK + _READY + source, **self.settings)
        self.plain = Celery("proj", broker=self.settings["broker_url"], set_as_current=False)

    def send(self, calls, task="work"):
        with self.plain.producer_or_acquire() as producer:
            for call in calls:
                self.plain.send_task(task, call, producer=producer)

    def _start_one(self):
        return self.project.worker("--concurrency=2", "--loglevel=WARNING", wait=False)


class Ours(_OnCelery):
    """The tasks come from a producer without `Wheel(app)`, so workers must move what waits to the store."""

    def __init__(self, bench, rate=None, database="mariadb", broker="redis", **more):
        limit = {"rate": rate} if rate else {"concurrency": 1, "per": "key"}
        settings = {"wheel_url": bench.database(database), "wheel_limits": {"it": {"tasks": "work"} | limit}}
        super().__init__(bench, _OURS, broker, **settings | more)
        self.project.run("wheel", "schedules", "list")


class Recipe(_OnCelery):
    def __init__(self, bench, rate=None):
        super().__init__(bench, _RECIPE.format(rate=rate, retry_s=RETRY_S))


class Dbos(_Side):
    def __init__(self, bench, rate=None):
        options = {"limiter": {"limit": rate, "period": 1}} if rate else {"partition_concurrency": 1}
        source = _DBOS.format(url=bench.database("postgresql"), poll_s=POLL_S, options=options, rate=rate)
        self.project = bench.project().write(_WORK + source)

    def send(self, calls):
        (self.project.folder / "calls.json").write_text(json.dumps(calls))
        self.project.python("send(json.load(open('calls.json')))", timeout=600)

    def _start_one(self):
        return self.project.spawn(sys.executable, "-c", "from proj import *; serve()")
