"""A client of the store that also stands in for a node and a worker, one step at a time."""

from contextlib import closing as closed

import pytest
from sqlalchemy import select

from celery_wheel import Wheel
from celery_wheel.broker.message import Message
from celery_wheel.cluster.rules.nodes import NodeStatus, StoredNode
from celery_wheel.cluster.sql import nodes
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.runs.sql import firing
from celery_wheel.schedules import turns
from celery_wheel.store import schema
from celery_wheel.workflows.sql import lifecycle
from tests.support.fleet import claim
from tests.support.recording import make_app


class Client(Wheel):
    def __init__(self, url, broker_url="memory://", **settings):
        super().__init__(make_app(broker_url, wheel_url=url, **settings))
        self.echo = self.app.tasks["echo"]
        self.database = self.context.store.databases[0]

    def in_store(self, work, *args):
        return self.database.transact(lambda connection: work(connection, self.database, *args))

    def message(self, run):
        query = select(schema.runs.c.message).where(schema.runs.c.id == run.id)
        return Message.from_bytes(self.database.execute(lambda connection: connection.scalar(query)))

    def show_a_live_node(self):
        now_us = self.database.now_us()
        self.in_store(nodes.heartbeat, StoredNode("node", now_us, now_us, now_us, now_us, 0, NodeStatus()))

    def commit(self, *runs):
        """Take those of the runs that a node would, if they fell due now. Returns their ids."""

        def take(connection, database):
            now_us = database.now_us()
            due = firing.lock_due_runs(connection, database, [run.id for run in runs], now_us + 2_000_000)
            taken = turns.admit(connection, database, due, now_us)
            firing.commit(connection, database, [run.id for run in taken], now_us + 10**9)
            lifecycle.launch(connection, database, [(run, now_us) for run in taken], now_us)
            return [run.id for run in taken]

        return self.in_store(take)

    def claim(self, run):
        return claim(self.database, Ticket(run.id, self.runs.get(run.id).attempt))

    def end(self, run, outcome="succeeded"):
        now_us = self.database.now_us()
        ending = Ending(run.id, outcome, now_us, None, self.runs.get(run.id).attempt, "w")
        self.in_store(lifecycle.end, [ending], now_us)

    def work(self, run, outcome="succeeded"):
        assert self.claim(run)
        self.end(run, outcome)

    def state(self, run):
        return self.runs.get(run.id).state


@pytest.fixture
def client(closing):
    def make(*args, **settings):
        made = Client(*args, **settings)
        closing(closed(made.context.store))
        return made

    return make


@pytest.fixture
def wheel(database_url, client):
    return client(database_url)


@pytest.fixture
def local(sqlite_url, client):
    return client(sqlite_url)
