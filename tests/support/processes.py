"""A child process that can be watched, signalled, frozen and killed."""

import functools
import signal
import subprocess
from pathlib import Path

import psutil

from tests.support import reaper
from tests.support.waiting import wait_for


class Process:
    """Runs `command` in a session of its own, with all its output appended to `log_path`."""

    def __init__(self, command, log_path, **popen_options):
        self.command = [str(part) for part in command]
        self.log_path = Path(log_path)
        with self.log_path.open("ab") as log:
            self._popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen_options,
            )
        self.pid = self._popen.pid
        self._killed = False
        reaper.note(self.pid)

    @property
    def running(self):
        return self._popen.poll() is None

    @property
    def returncode(self):
        return self._popen.poll()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def tail(self, lines=80):
        return "\n".join(self.log.splitlines()[-lines:])

    def children(self):
        """All its descendants, as `psutil.Process`."""
        return psutil.Process(self.pid).children(recursive=True)

    def wait_until(self, condition, timeout=120, **options):
        """`wait_for` that gives up at once if the process ends."""
        __tracebackhide__ = True

        @functools.wraps(condition)  # So that a failure shows its source.
        def check():
            running = self.running
            try:
                result = condition()
            except options.get("ignore", ()):
                if running:
                    raise
                result = None
            if not result and not running:
                raise RuntimeError(f"{' '.join(self.command)} exited with {self.returncode}:\n{self.tail()}")
            return result

        wait_for(check, timeout, **options)
        return self

    def wait_for_log(self, text, timeout=120):
        __tracebackhide__ = True
        return self.wait_until(lambda: text in self.log, timeout, what=f"{text!r} in {self.log_path}")

    def wait(self, timeout=60):
        """Wait for it to end, and return its exit code."""
        return self._popen.wait(timeout)

    def signal(self, number):
        """Signal the process alone, not its children."""
        self._popen.send_signal(number)

    def stop(self, timeout=60):
        """Ask it to end with SIGTERM, and return its exit code."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self):
        """SIGKILL it with all that it started, as if the host had lost power."""
        if self._killed:
            return
        members = reaper.family(self.pid)
        # Stopped first, so that none sees another die and reacts.
        reaper.signal_each(members, signal.SIGSTOP)
        members = {*members, *reaper.family(self.pid)}
        reaper.signal_each(members, signal.SIGKILL)
        self.wait()
        wait_for(lambda: not any(map(reaper.is_alive, members)), interval=0.01)
        reaper.forget(self.pid)
        self._killed = True

    def freeze(self):
        """Stop it and its children where they stand, with their connections open."""
        reaper.signal_each(reaper.family(self.pid), signal.SIGSTOP)

    def thaw(self):
        reaper.signal_each(reaper.family(self.pid), signal.SIGCONT)
