"""Keeps one worker running for each pool."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from celery_wheel.pools.launcher import DRAIN, QUIT
from celery_wheel.pools.rules.commands import STEADY_AFTER_S, restart_delay_s

_POLL_S = 0.05
_KILL_AFTER_QUIT_S = 10.0
_LONGEST_LINE_BYTES = 1 << 20
_output = threading.Lock()


class WorkerProcess:
    """One pool's worker, through all its restarts. Its command must run `celery` by `pools.launcher`."""

    def __init__(self, label: str, command: Sequence[str]) -> None:
        self._label = label.encode()
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at_s = 0.0
        self._early_exits = 0

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def check(self, now_s: float, restart: bool) -> None:
        """Notice that the worker has exited, or start it if its time has come."""
        if self._process is None:
            if restart and now_s >= self._start_at_s:
                self._start(now_s)
        elif (code := self._process.poll()) is not None:
            self._clean_up(self._process)
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            self._ended(ending, now_s, restart)

    def send(self, order: bytes) -> None:
        """Send `DRAIN` or `QUIT` to the worker's launcher."""
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                os.write(self._process.stdin.fileno(), order)

    def kill(self) -> None:
        """Kill the worker and its children."""
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _start(self, now_s: float) -> None:
        self._start_at_s = now_s
        try:
            # In a session of its own it misses the terminal's Ctrl-C, which would come as a second order.
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            self._ended(f"could not be started ({error})", now_s, restart=True)
            return
        self._print(f"Started the worker as process {self._process.pid}.".encode())
        self._relay = threading.Thread(target=self._copy, args=(self._process.stdout,), daemon=True)
        self._relay.start()

    def _clean_up(self, process: "subprocess.Popen[bytes]") -> None:
        """End what it left behind: its process group, and through the pipe whatever is in a container."""
        self.kill()
        if process.stdin:
            process.stdin.close()
        self._relay.join(timeout=1)
        self._process = None

    def _ended(self, how: str, now_s: float, restart: bool) -> None:
        if now_s - self._start_at_s >= STEADY_AFTER_S:
            self._early_exits = 0
        delay_s = restart_delay_s(self._early_exits)
        self._early_exits += 1
        self._start_at_s = now_s + delay_s
        again = f" It starts again in {delay_s:g} s." if restart else ""
        self._print(f"The worker {how}.{again}".encode())

    def _copy(self, lines: IO[bytes]) -> None:
        with lines:
            for line in iter(partial(lines.readline, _LONGEST_LINE_BYTES), b""):
                self._print(line.removesuffix(b"\n"))

    def _print(self, line: bytes) -> None:
        # Work goes on when nobody reads the log.
        with _output, suppress(OSError):
            sys.stdout.buffer.write(b"%s | %s\n" % (self._label, line))
            sys.stdout.buffer.flush()


def supervise(commands: Mapping[str, Sequence[str]]) -> None:
    """Run each pool's command until a signal. One lets running tasks finish; two, or SIGQUIT, stop them."""
    width = max(map(len, commands))
    children = [WorkerProcess(name.ljust(width), command) for name, command in commands.items()]
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        # nohup asks for a hang-up to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _frame: signals.append(received))

    told, told_at_s = None, 0.0
    while not signals or any(child.is_running for child in children):
        now_s = time.monotonic()
        order = QUIT if len(signals) > 1 or signal.SIGQUIT in signals else DRAIN if signals else None
        for child in children:
            if order and order != told:
                child.send(order)
                told_at_s = now_s
            elif order == QUIT and now_s - told_at_s > _KILL_AFTER_QUIT_S:
                child.kill()
            child.check(now_s, restart=order is None)
        told = order
        time.sleep(_POLL_S)
