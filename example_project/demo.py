"""Starts a beat node, the pools and Flower for the example, in a folder that is removed afterwards."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from celery_wheel.pools.status import live_workers


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start(stack: ExitStack, *arguments: str) -> None:
    command = [sys.executable, "-m", "celery", "--quiet", "-A", "video.app", *arguments]
    # In a session of its own, so that Ctrl-C reaches only this process, which stops the others in order.
    process = subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True)
    stack.callback(stop, process)


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(15)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def wait_for_workers() -> None:
    """Otherwise the first tasks would show how long a worker takes to start."""
    from video.app import app, wheel

    until_s = time.monotonic() + 30
    while len(live_workers(wheel.context)) < len(app.conf.wheel_pools) and time.monotonic() < until_s:
        time.sleep(0.1)


def main() -> None:
    endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    with ExitStack() as stack:
        for ending in endings:
            signal.signal(ending, signal.default_int_handler)
        data, port = stack.enter_context(tempfile.TemporaryDirectory(prefix="video-")), free_port()
        os.environ.update(VIDEO_DATA=data, C_FORCE_ROOT="1", FLOWER_UNAUTHENTICATED_API="true")
        os.environ["PYTHONWARNINGS"] = "ignore"
        print(f"Flower: http://127.0.0.1:{port}/wheel")
        print("Lateness includes the file broker's polling. Ctrl-C ends the demo.\n", flush=True)
        with suppress(KeyboardInterrupt):
            start(stack, "wheel", "pools", "--loglevel=ERROR")
            start(stack, "flower", "--address=127.0.0.1", f"--port={port}", "--logging=error")
            wait_for_workers()
            start(stack, "beat", "--loglevel=ERROR")
            _, status = os.wait()
            sys.exit(f"A part of the demo ended with status {os.waitstatus_to_exitcode(status)}.")
        for ending in endings:
            signal.signal(ending, signal.SIG_IGN)
        print("\nStopping.", flush=True)


if __name__ == "__main__":
    main()
