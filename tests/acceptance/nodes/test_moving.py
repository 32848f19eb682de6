"""`celery wheel migrate --to`, between two spells of real nodes and workers."""

import signal
from collections import Counter
from datetime import datetime
from itertools import pairwise

import pytest

APP = """
from celery_wheel import Wheel, every
from celery_wheel.cluster.moving.move import StoreMove

wheel = Wheel(app)

@app.task(name="note", bind=True)
def note(task, what, results=None):
    record(what, due=task.request.headers["wheel_due_at"])

for name in "abcd":
    wheel.periodic(every(seconds=1), name=name, args=[name], missed="all")(note)

if fatal := os.environ.get("DIE_IN"):
    setattr(StoreMove, fatal, lambda *_: os.kill(os.getpid(), 9))
"""
WAITING = """
for number in range(20):
    wheel.delay(note.s("delay"), after=0, key=str(number))
wheel.workflows.put("flow", {"one": {"task": "note"}, "two": {"task": "note", "needs": ["one"]}})
for number in range(5):
    wheel.workflows.start("flow", {"what": "step"})
"""


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_work_goes_on_unbroken_after_a_move_that_was_killed_twice(
    project, mariadb_server, redis_url, zookeeper_hosts
):
    one, two = (mariadb_server.create_database() for _ in range(2))
    settings = {"broker_url": redis_url, "wheel_zookeeper": zookeeper_hosts}
    move = ("wheel", "migrate", f"--to={two}", f"--to={one}")
    project.write(APP, wheel_url=one, **settings)
    node, worker = project.beat(), project.worker()
    project.wait_for_journal("d", 2, timeout=120)
    assert "Stop every node and worker" in project.run(*move, check=False).stderr
    node.stop()
    worker.stop()
    project.python(WAITING)

    for stage in ("_copy", "_switch"):
        assert project.run(*move, check=False, env={"DIE_IN": stage}).returncode == -signal.SIGKILL
    project.run(*move)
    project.write(APP, wheel_url=[two, one], **settings)
    before = len(project.journal("d"))
    project.beat()
    project.worker()

    assert len(project.wait_for_journal("delay", 20, timeout=120)) == 20
    assert len(project.wait_for_journal("step", 10, timeout=120)) == 10
    for name in "abcd":
        due_s = sorted(
            datetime.fromisoformat(entry["due"]).timestamp()
            for entry in project.wait_for_journal(name, before + 30, timeout=120)
        )
        # The latest may yet be overtaken by some that are on their way.
        assert {round(later - earlier) for earlier, later in pairwise(due_s[: before + 10])} == {1}
    assert set(Counter(entry["task_id"] for entry in project.journal()).values()) == {1}
