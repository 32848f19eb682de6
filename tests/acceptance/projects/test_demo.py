"""The example project, as `scripts/demo` runs it, and `celery wheel status` on it."""

import json
import re
import signal
import sys
from pathlib import Path

import psutil

from tests.support import wait_for

EXAMPLE = Path(__file__).parents[3] / "example_project"


def test_the_demo_shows_tasks_firing_and_ends_cleanly_on_ctrl_c(project, tmp_path):
    demo = project.spawn(sys.executable, EXAMPLE / "demo.py", env={"TMPDIR": str(tmp_path)})
    demo.wait_for_log("Rotated the keys").wait_for_log("Pushed 'trending'")
    (data,) = tmp_path.glob("video-*")
    env = {"VIDEO_DATA": str(data), "PYTHONPATH": str(EXAMPLE)}

    def status_with_every_worker():
        status = json.loads(project.run("wheel", "status", "--json", module="video.app", env=env).stdout)
        return all(pool["slots"] for pool in status["pools"]) and status

    status = wait_for(status_with_every_worker)
    table = project.run("wheel", "status", module="video.app", env=env).stdout
    parts = demo.children()
    demo.signal(signal.SIGINT)

    assert demo.wait() == 0
    assert re.search(r"Rotated the keys of the live streams +\d+ ms late", demo.log)
    assert "Traceback" not in demo.log
    assert not data.exists()
    wait_for(
        lambda: not [part for part in parts if part.is_running() and part.status() != psutil.STATUS_ZOMBIE]
    )

    (node,) = status["nodes"]
    assert (status["leader"], node["partitions"]) == (node["id"], 256)
    assert {pool["name"]: pool["slots"] for pool in status["pools"]} == {
        "broadcasts": 1,
        "bulk": 2,
        "default": 1,
    }
    assert "trending" in [one["schedule"] for one in status["next"]]
    assert re.search(rf"{re.escape(node['id'])} +leader +256", table)


def test_status_says_what_is_missing(project, sqlite_url):
    project.write(broker_url="memory://")
    unset = project.run("wheel", "status", check=False)
    project.write(broker_url="memory://", wheel_url=sqlite_url)

    assert (unset.returncode, "wheel_url is not set" in unset.stderr) == (1, True)
    assert not list(project.folder.glob("celerybeat-schedule*"))
    assert "No node is alive" in project.run("wheel", "status").stdout
