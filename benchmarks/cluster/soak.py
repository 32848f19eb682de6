"""Half an hour of schedules, edits and delays: whether memory, connections and tables stay flat."""

import time
from statistics import mean

import psutil
from sqlalchemy import make_url

from tests.support import MariaDB

APP = """
from celery_wheel import Wheel, cron, every

wheel = Wheel(app)

@app.task
def work(number): ...

@wheel.periodic(every(seconds=1))
def churn():
    number = int(time.time())
    wheel.schedules.put(f"brief {number}", work, every(seconds=2), args=[number])
    if brief := wheel.schedules.list(prefix="brief ", limit=20)[:-10]:
        for schedule in brief:
            wheel.schedules.delete(schedule.name)
    wheel.delay(work.s(number), after=5, key=f"kept {number}")
    wheel.delay(work.s(number), after=60, key=f"cancelled {number}")
    wheel.cancel(key=f"cancelled {number - 1}")
    work.apply_async([number], countdown=6)

for number in range(20):
    wheel.periodic(every(seconds=1), name=f"steady {number}", args=[number])(work)
for number in range(300):
    wheel.periodic(cron("* * * * *"), name=f"burst {number}", args=[number])(work)
"""


def run(bench):
    duration_s, history_s = bench.size(1800, quick=12), bench.size(60, quick=1)
    url, server = bench.database("mariadb"), bench.server(MariaDB)
    project = bench.project()
    settings = {"wheel_url": url, "wheel_zookeeper": bench.zookeeper(), "wheel_history": history_s}
    project.write(APP, broker_url=bench.broker("redis"), **settings)
    worker = project.worker("--loglevel=INFO", "--concurrency=2")
    node = project.beat().wait_for_log("owns 256")
    name = make_url(url).database

    def count(query):
        return int(server.execute(query)[0][0])

    def megabytes(*processes):
        return sum(process.memory_info().rss for process in processes) / 1e6

    gauges = {
        ("a node's memory", "MB"): lambda: megabytes(psutil.Process(node.pid)),
        ("a worker's memory, with its children", "MB"): lambda: megabytes(
            psutil.Process(worker.pid), *worker.children()
        ),
        ("database connections", "connections"): lambda: count(
            f"SELECT COUNT(*) FROM information_schema.processlist WHERE db = '{name}'"
        ),
        ("stored runs", "rows"): lambda: count(f"SELECT COUNT(*) FROM {name}.celery_wheel_runs"),
    }
    samples = []
    for _ in range(240):
        time.sleep(duration_s / 240)
        samples.append([gauge() for gauge in gauges.values()])

    # Each is a mean over a sixth of the time. The first sixth is left out, while the history fills.
    for (work, unit), values in zip(gauges, zip(*samples, strict=True), strict=True):
        bench.record(f"{work}: second sixth", mean(values[40:80]), unit)
        bench.record(f"{work}: last sixth", mean(values[200:]), unit, target="flat")
    bench.record("tasks run", worker.log.count(" succeeded in "), "tasks")
    bench.record("errors logged", (node.log + worker.log).count(": ERROR/"), "errors", target="0")
