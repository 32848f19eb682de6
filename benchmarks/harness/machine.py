"""What the figures were measured on."""

import os
import platform
import re
import subprocess
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path

import psutil

_LIBRARIES = ("celery-wheel", "celery", "kombu", "celery-redbeat", "django-celery-beat", "sqlalchemy")
_SERVERS = ("mariadb-server", "postgresql-??", "rabbitmq-server", "redis-server", "zookeeper")


def describe():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    memory_gib = psutil.virtual_memory().total / 2**30
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "hardware": f"{len(os.sched_getaffinity(0))} cores of {cpu}, {memory_gib:.0f} GiB",
        "load before the run": f"{os.getloadavg()[0]:.2f}",
        "python": platform.python_version(),
        "libraries": ", ".join(f"{name} {version(name)}" for name in _LIBRARIES),
        "servers": _server_versions(),
    }


def _server_versions():
    command = ["dpkg-query", "--show", "--showformat=${Package} ${source:Upstream-Version}\n", *_SERVERS]
    try:
        return ", ".join(subprocess.run(command, capture_output=True, text=True).stdout.splitlines())
    except FileNotFoundError:
        return "unknown"
