"""The pool of threads on which users' code runs."""

import sys
import threading

import pytest

from celery_wheel.base.process.threads import ThreadPool
from tests.support import wait_for


@pytest.fixture
def pool():
    """Its jobs are pairs of a key and a function."""
    pool = ThreadPool("test", lambda job: job[1](), lambda job: job[0])
    pool.start()
    yield pool
    pool.stop()


def test_jobs_that_hang_hold_up_only_those_of_their_own_key(pool):
    release, done = threading.Event(), []
    pool.add([(key, release.wait) for key in range(30)])
    pool.add([(0, lambda number=number: done.append(number)) for number in range(3)])
    pool.add([("other", lambda: done.append("other"))])

    wait_for(lambda: done)
    assert (done, pool.held_up(), pool.is_idle) == (["other"], {0: 3}, False)

    release.set()
    wait_for(lambda: pool.is_idle)
    assert done == ["other", 0, 1, 2]


def test_a_job_that_raises_or_exits_is_logged_and_the_next_is_done(pool, caplog):
    done = []
    pool.add([("key", [].pop), ("key", sys.exit), ("key", lambda: done.append(1))])

    wait_for(lambda: done)
    assert [record.exc_info[0] for record in caplog.records] == [IndexError, SystemExit]
