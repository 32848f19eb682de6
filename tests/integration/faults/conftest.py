"""Nodes with their real threads, in this process, against real servers."""

import logging
import time
from itertools import pairwise

import pytest
from celery import Celery

from celery_wheel import WheelScheduler
from tests.support import PASSWORD, wait_for
from tests.support.nodes import Links

PERIOD_S = 0.25
ENTRIES = {
    f"entry {number}": {"task": "tick", "schedule": PERIOD_S, "args": [number], "missed": "all"}
    for number in range(6)
}


class Host(Links):
    node = None

    def start(self, entries=ENTRIES, scheduler=WheelScheduler, **settings):
        self.app = Celery("faults", set_as_current=False)
        self.app.conf.update(
            {
                **self.settings,
                "beat_schedule": entries,
                "wheel_session_timeout": 2,
                "result_expires": None,
                **settings,
            }
        )
        self.node = scheduler(self.app).node
        self.node.start()
        return self

    def __exit__(self, *_):
        self.heal()
        if self.node:
            self.node.stop()
        super().__exit__()

    @property
    def partitions(self):
        return len(self.node.per_database[0].ownership.held.epochs)

    @property
    def database(self):
        return self.node.store.databases[0]

    def wait_until_it_owns(self, count=256):
        wait_for(lambda: self.partitions == count and self.is_ready())
        return self

    def wait_until_unready(self, cause):
        wait_for(lambda: (answer := self.get("/ready"))[0] == 503 and cause in answer[1], what=repr(cause))


@pytest.fixture
def host(closing, caplog):
    """Makes a `Host`. Whatever befalls it, no password may reach the log."""
    caplog.set_level(logging.INFO)
    yield lambda database_url, broker_url, zookeeper=None: closing(
        Host([database_url], broker_url, zookeeper)
    )
    formatter = logging.Formatter()
    assert not [line for line in map(formatter.format, caplog.get_records("call")) if PASSWORD in line]


@pytest.fixture
def unbroken():
    """Waits until each entry has come for a time later than now, with no gap, none early and none under two ids."""

    def wait(watcher):
        now_s = time.time()

        def check():
            messages = list(watcher.messages)
            for entry in ENTRIES.values():
                due = sorted({message.due_at for message in messages if message.args == entry["args"]})
                assert max(due, default=0) > now_s
                assert {round(later - earlier, 3) for earlier, later in pairwise(due)} == {PERIOD_S}
            return messages

        messages = wait_for(check, ignore=AssertionError, interval=0.2)
        assert not [message for message in messages if message.arrived_at < message.due_at]
        assert len({message.id for message in messages}) == len({(*one.args, one.due_at) for one in messages})
        return messages

    return wait
