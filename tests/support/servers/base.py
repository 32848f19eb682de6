"""What every private server can do."""

import os
import shutil
import signal
import tempfile
import uuid
from pathlib import Path

from tests.support.ports import HOST, free_port, is_listening
from tests.support.processes import Process
from tests.support.reaper import run_folder

USER = "wheel"
# Distinctive, so that a test can search a log or a page for it.
PASSWORD = "pw-not-for-logs"


def program(name, *folders):
    """Find a program in `folders` or on PATH."""
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"]))
    if found is None:
        raise RuntimeError(f"{name} is not installed. Run scripts/test, which installs the servers.")
    return found


def unique_name():
    return f"test_{uuid.uuid4().hex[:12]}"


class Server:
    """A server with its own port and folder. As a context manager it is started, and then destroyed.

    `config` adds to or overrides the server's own settings, under their own names. `durable` leaves the
    server's defaults for syncing and memory, which benchmarks need and tests do not.
    """

    host = HOST
    stop_signal = signal.SIGTERM
    # What the client library raises while the server is still starting.
    not_ready = (OSError,)

    def __init__(self, config=None, *, durable=False):
        self.config = dict(config or {})
        self.durable = durable
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"{type(self).__name__.lower()}-", dir=run_folder()))
        self.data = self.folder / "data"
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def __getstate__(self):
        # Another process may use the server, but only the one that started it controls it.
        return {key: None if isinstance(value, Process) else value for key, value in vars(self).items()}

    @property
    def running(self):
        return self.process is not None and self.process.running

    def start(self):
        """Start it, on the same port and data as before, and wait until it serves."""
        self.launch()
        self.wait_until_ready()
        return self

    def launch(self):
        if self.running:
            return
        if not self.data.exists():
            self._initialize()
        self.process = self._spawn()

    def wait_until_ready(self):
        what = f"{type(self).__name__} to serve (its log is {self.process.log_path})"
        self.process.wait_until(self._is_ready, 240, what=what, ignore=self.not_ready)

    def stop(self):
        """Shut it down cleanly."""
        if self.running:
            self.thaw()
            self.process.signal(self.stop_signal)
            self.process.wait(120)
        self.kill()

    def kill(self):
        if self.process is not None:
            self.process.kill()

    def wipe(self):
        """Kill it and delete its data."""
        self.kill()
        shutil.rmtree(self.data, ignore_errors=True)

    def restart(self, wipe=False):
        if wipe:
            self.wipe()
        self.stop()
        return self.start()

    def freeze(self):
        self.process.freeze()

    def thaw(self):
        self.process.thaw()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _run(self, *command, **options):
        return Process(command, self.folder / "server.log", cwd=self.folder, **options)

    def _run_to_end(self, *command, **options):
        process = self._run(*command, **options)
        if process.wait(240):
            raise RuntimeError(f"{command[0]} failed:\n{process.tail()}")
        process.kill()

    def _initialize(self):
        self.data.mkdir()

    def _spawn(self):
        raise NotImplementedError

    def _is_ready(self):
        return is_listening(self.port)
