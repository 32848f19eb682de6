"""Sees to it that no process and no file outlives the run that made it, however that run ends.

A run has a folder, in which each process it starts is noted. This file, run as a program, waits for the
run's end of a pipe to close, which happens even on SIGKILL, and then clears up.
"""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

_VARIABLE = "WHEEL_TEST_RUN_FOLDER"


def run_folder():
    """The folder of this run. Child processes, such as xdist's workers, inherit it."""
    if _VARIABLE not in os.environ:
        folder = tempfile.mkdtemp(prefix="wheel-run-")
        os.chmod(folder, 0o711)  # Under root, PostgreSQL runs as another user, who must pass through.
        command = [sys.executable, "-I", __file__, folder]
        reaper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        atexit.register(_finish, reaper, os.getpid())
        os.environ[_VARIABLE] = folder
    return Path(os.environ[_VARIABLE])


def note(pid):
    """Have the group that `pid` leads, and its descendants, killed when the run ends."""
    (run_folder() / f"{pid}.pid").write_text(repr(psutil.Process(pid).create_time()))


def forget(pid):
    (run_folder() / f"{pid}.pid").unlink(missing_ok=True)


def family(pid):
    """The process, its descendants, and the orphans that are left in its session."""
    members = {}
    for candidate in psutil.pids():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
            if candidate not in members and os.getsid(candidate) == pid:
                process = psutil.Process(candidate)
                members.update({each.pid: each for each in [process, *process.children(recursive=True)]})
    return list(members.values())


def signal_each(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def is_alive(process):
    try:
        # A killed process looks dead before its other threads have let go of its ports and locks.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False


def _finish(reaper, owner_pid):
    if os.getpid() == owner_pid:  # A fork inherits the exit handlers.
        reaper.communicate(b"\n")


def _was_reused(pid, created):
    try:
        return abs(psutil.Process(pid).create_time() - created) > 2
    except psutil.NoSuchProcess:
        return False


def _reap(folder):
    sys.stdin.readline()
    for noted in folder.glob("*.pid"):
        pid = int(noted.stem)
        if not _was_reused(pid, float(noted.read_text() or 0)):
            signal_each(family(pid), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(Path(sys.argv[1]))
