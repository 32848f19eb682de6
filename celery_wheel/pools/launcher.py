"""Runs the `celery` command for as long as its standard input stays open.

A pipe reaches through any sandbox or container, which a signal does not, and it closes however the process
at the other end dies.
"""

import _thread
import os
import signal

# For `python -c`. With `-m`, this package would import Celery before gevent has patched the standard library.
PROGRAM = (
    "from importlib.util import find_spec; "
    "exec(open(find_spec('celery_wheel').submodule_search_locations[0] + '/pools/launcher.py').read())"
)
DRAIN = b"d"
QUIT = b"q"


def _listen(pipe: int, nowhere: int) -> None:
    told = False
    while order := os.read(pipe, 1):
        told = True
        os.kill(os.getpid(), signal.SIGQUIT if order == QUIT else signal.SIGTERM)
    # Nobody reads the output any more, and a failed write would cut the drain short.
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    if not told:
        os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    """Run `celery`, and turn each order on standard input into the signal that Celery expects."""
    pipe, nowhere = os.dup(0), os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    _thread.start_new_thread(_listen, (pipe, nowhere))

    from celery.__main__ import main as celery

    celery()


if __name__ == "__main__":
    main()
