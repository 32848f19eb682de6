"""A store under a clock that the test moves, with a node's and a worker's parts worked by hand."""

import time
from contextlib import closing as closed

import pytest

from celery_wheel import Wheel, signals
from celery_wheel.base.durations import duration_us
from celery_wheel.cluster.rules.workers import StoredWorker, WorkerStatus
from celery_wheel.cluster.sql import workers
from celery_wheel.node.maintenance.history import HistoryPruner
from celery_wheel.node.maintenance.survey import Surveyor
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.runs.sql import firing
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.testing.sandbox import StoppedClock
from celery_wheel.workflows.sql import lifecycle
from tests.support.fleet import claim
from tests.support.recording import make_app

_SEND = MoveStatement(Move.SEND, next_check_us=None)


class Stage(Wheel):
    def __init__(self, url, **settings):
        super().__init__(make_app(wheel_url=url, **settings))
        self.clock = self.context.clock = StoppedClock(int(time.time()) * 1_000_000)
        self.echo = self.app.tasks["echo"]
        self.database = self.context.store.databases[0]

    def wait(self, duration):
        self.clock.at_us += duration_us(duration)

    def in_store(self, work, *args, **keywords):
        return self.database.transact(lambda connection: work(connection, self.database, *args, **keywords))

    def show_a_worker(self, **status):
        self.in_store(workers.heartbeat, StoredWorker("w", 0, 0, 2**62, WorkerStatus(**status)))

    def send(self, *runs, queue="celery"):
        ids = [run.id for run in runs]
        self.in_store(firing.commit, ids, self.clock.at_us)
        self.in_store(_SEND.apply, ids, sent_us=self.clock.at_us, queue=queue)

    def start(self, run):
        assert claim(self.database, Ticket(run.id, self.runs.get(run.id).attempt))

    def end(self, run, outcome="succeeded", error=None):
        ending = Ending(run.id, outcome, self.clock.at_us, error, self.runs.get(run.id).attempt, "w")
        self.in_store(lifecycle.end, [ending], self.clock.at_us)

    def work(self, run, outcome="succeeded", error=None, takes=0):
        self.start(run)
        self.wait(takes)
        self.end(run, outcome, error)
        return run

    def fail_many(self, count):
        """Fail so many new delays at once, as runs that cannot be sent do."""
        self.delay_many([self.echo.s()] * count)
        while ids := [run.id for run in self.runs.list(state="waiting", limit=1000)]:
            self.in_store(lifecycle.end_runs, ids, "failed", self.clock.at_us, "KeyError: 1")

    def survey(self):
        """Look once as a node does, and return the id and the limit of each `run_overdue`."""
        heard = []

        def receiver(run, limit, **_):
            heard.append((run.id, limit))

        signals.run_overdue.connect(receiver)
        try:
            Surveyor(self.context, self.database, 5, lambda task, send: send(), lambda: True).run()
        finally:
            signals.run_overdue.disconnect(receiver)
        return heard

    def prune(self):
        HistoryPruner(self.database, self.context.settings).run()

    def concern(self, kind):
        """The text of the concerns of this kind, or None."""
        return " ".join(one.text for one in self.overview.concerns() if one.kind == kind) or None


@pytest.fixture
def stage(closing):
    def make(url, **settings):
        made = Stage(url, **settings)
        closing(closed(made.context.store))
        return made

    return make


@pytest.fixture
def wheel(database_url, stage):
    return stage(database_url)


@pytest.fixture
def local(sqlite_url, stage):
    return stage(sqlite_url)
