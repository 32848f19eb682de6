"""An app with one empty task, as a client with `Wheel(app)` and as a plain one."""

import time

from celery import Celery

from celery_wheel import Wheel

SOURCE = """
    if os.environ.get("PLAIN"):
        app.conf.wheel_url = None

    @app.task(name="empty")
    def empty(number=0):
        pass

    @app.task(name="mark")
    def mark():
        record("mark")
"""


def empty(number=0):
    pass


class Site:
    def __init__(self, bench, database="mariadb", broker="redis"):
        self.broker_url, wheel_url = bench.broker(broker), bench.database(database)
        self.project = bench.project().write(SOURCE, broker_url=self.broker_url, wheel_url=wheel_url)
        self.plain, self.app = (
            Celery("proj", broker=self.broker_url, set_as_current=False) for _ in range(2)
        )
        self.app.conf.wheel_url = wheel_url
        self.wheel = Wheel(self.app)
        self.plain_empty, self.empty = (
            app.task(empty, name="empty", shared=False, lazy=False) for app in (self.plain, self.app)
        )

    def start_node(self):
        return self.project.start("beat", "--scheduler=wheel", "--loglevel=WARNING")

    def start_worker(self, *arguments, plain=False):
        env = {"PLAIN": "1"} if plain else None
        return self.project.worker("--concurrency=2", "--loglevel=WARNING", *arguments, wait=False, env=env)


def rate_of(count, work):
    began_s = time.perf_counter()
    work()
    return count / (time.perf_counter() - began_s)
