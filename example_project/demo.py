"""Starts a beat node, a worker and Flower for the example, in a folder that is removed afterwards."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start(stack: ExitStack, data: str, *arguments: str) -> None:
    environment = {
        **os.environ,
        "VIDEO_DATA": data,
        "C_FORCE_ROOT": "1",
        "FLOWER_UNAUTHENTICATED_API": "true",
    }
    command = [sys.executable, "-W", "ignore", "-m", "celery", "--quiet", "-A", "video.app", *arguments]
    # In a session of its own, so that Ctrl-C reaches only this process, which stops the others in order.
    process = subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, start_new_session=True)
    stack.callback(stop, process)


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(15)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    with ExitStack() as stack:
        for ending in endings:
            signal.signal(ending, signal.default_int_handler)
        data, port = stack.enter_context(tempfile.TemporaryDirectory(prefix="video-")), free_port()
        print(f"Flower: http://127.0.0.1:{port}/wheel")
        print("Lateness includes the file broker's polling. Ctrl-C ends the demo.\n", flush=True)
        with suppress(KeyboardInterrupt):
            start(
                stack,
                data,
                "worker",
                "--concurrency=3",
                "--without-mingle",
                "--without-gossip",
                "--loglevel=ERROR",
            )
            start(stack, data, "flower", "--address=127.0.0.1", f"--port={port}", "--logging=error")
            start(stack, data, "beat", "--loglevel=ERROR")
            _, status = os.wait()
            sys.exit(f"A part of the demo ended with status {os.waitstatus_to_exitcode(status)}.")
        for ending in endings:
            signal.signal(ending, signal.SIG_IGN)
        print("\nStopping.", flush=True)


if __name__ == "__main__":
    main()
