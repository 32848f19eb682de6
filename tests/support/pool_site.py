"""A project whose tasks can be held and released, for tests of how workers take tasks."""

from celery import Celery

from celery_wheel import Wheel
from celery_wheel.broker.queues import queue_depth
from tests.support import wait_for

SLOW = {"slow": {"tasks": ["slow.*"], "concurrency": 1}}

TASKS = """
from celery.worker.control import inspect_command

def work(task, label, until=None):
    request = task.request
    record("start", label=label, worker=request.hostname, priority=request.delivery_info["priority"],
           redelivered=request.delivery_info["redelivered"])
    while until and not os.path.exists(until):
        time.sleep(0.01)
    record("end", label=label)

for name in ("slow.work", "fast.work", "other.work"):
    app.task(name=name, bind=True)(work)
app.task(name="slow.late", bind=True, acks_late=True)(work)
app.task(name="slow.limited", bind=True, rate_limit="1/h")(work)

@app.task(name="slow.empty")
def empty():
    pass

@app.task(name="slow.retry", bind=True)
def retry(task):
    work(task, task.request.retries)
    if not task.request.retries:
        raise task.retry(countdown=0)

@inspect_command()
def standing(state):
    worker = state.consumer.controller
    from celery_wheel.compat.slots import slots
    member = worker.wheel_member
    return [member.name, slots(worker), member.load.reason is not None, member.recent_wait_s()]
"""


class Site:
    """A project with pools, and a producer for it in this process."""

    def __init__(self, project, broker_url, pools=SLOW, source="", **settings):
        settings |= {"broker_url": broker_url, "wheel_pools": pools}
        settings["wheel_url"] = f"sqlite:///{project.folder / 'wheel.sqlite3'}"
        self.project = project.write(TASKS + source, **settings)
        self.app, self.plain = Celery(set_as_current=False), Celery(set_as_current=False)
        self.app.conf.update(settings)
        self.plain.conf.update(settings)
        Wheel(self.app)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.app.close()
        self.plain.close()

    def send(self, task, label, held=False, **options):
        """A held task runs until it is released."""
        self.app.send_task(task, [label, f"release-{label}" if held else None], **options)

    def release(self, *labels):
        for label in labels:
            (self.project.folder / f"release-{label}").touch()

    def started(self, count):
        return [entry["label"] for entry in self.project.wait_for_journal("start", count)]

    def depth(self, queue):
        with self.app.connection_for_write() as connection:
            return queue_depth(connection, queue)

    def standing(self):
        replies = wait_for(lambda: self.app.control.broadcast("standing", reply=True, limit=1, timeout=5))
        return next(iter(replies[0].values()))

    def supervisor(self, *arguments):
        return self.project.start("wheel", "pools", "--loglevel=info", *arguments)
