"""Storing delayed runs."""

from typing import NamedTuple

LARGEST_MESSAGE_BYTES = 1_000_000


class NewRun(NamedTuple):
    """It has a finished `message`, or the `call` from which a node builds several."""

    id: str
    partition: int
    rank: int
    due_us: int
    task: str
    task_id: str | None
    queue: str | None
    message: bytes | None
    call: str | None = None
    policy: str = "{}"
    key: str | None = None
    schedule: str | None = None
    attempt: int = 0
    live: bool = False


NEW_COLUMNS = (*NewRun._fields, "namespace", "state", "created_us", "pending", "look_us")
