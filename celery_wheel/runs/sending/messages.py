"""Makes a run's messages ready for the broker, with the headers by which a worker claims them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from celery_wheel.base.instants import to_datetime
from celery_wheel.broker.links.link import EncodedMessages
from celery_wheel.broker.message import Message
from celery_wheel.broker.publisher import Publisher
from celery_wheel.runs.building import stored_message
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import DUE_HEADER, GROUP_HEADER, PART_HEADER, RUN_HEADER
from celery_wheel.runs.rules.tickets import origin_header


class PackedRun(NamedTuple):
    """A run and its encoded messages. `task_id` and `queue` are those of its first task, if it has one."""

    run: RunRecord
    encoded: EncodedMessages
    task_id: str | None
    queue: str | None
    # It is one task message with the run's ticket, so a worker will claim the run and report its end.
    is_claimable: bool


def pack(
    publisher: Publisher,
    run: RunRecord,
    messages: Sequence[Message],
    origin: str | None,
    tracked: bool = True,
) -> PackedRun:
    """Pack what Celery built for a run. Of several tasks, each is a part that a worker tracks by itself."""
    marked = list(messages)
    tasks = [index for index, message in enumerate(marked) if message.is_task]
    is_claimable = tracked and len(tasks) == 1
    for number, index in enumerate(tasks if tracked else ()):
        header = {RUN_HEADER: run.ticket} if is_claimable else {PART_HEADER: run.part_id(f"message {number}")}
        if run.group is not None and not is_claimable:
            header[GROUP_HEADER] = run.group
        marked[index] = marked[index].with_headers(**header, **origin_header(origin))
    task_id, queue = (marked[tasks[0]].task_id, marked[tasks[0]].queue) if tasks else (None, None)
    return PackedRun(run, publisher.prepare(marked), task_id, queue, is_claimable)


def pack_stored(publisher: Publisher, run: RunRecord, origin: str | None, now_us: int) -> PackedRun:
    """Pack a run whose finished message is stored with it, as a delay's is. None of the app's code is called."""
    headers = {DUE_HEADER: due_header(run.due_us), RUN_HEADER: run.ticket, **origin_header(origin)}
    message = stored_message(run, now_us).with_headers(**headers)
    return PackedRun(run, publisher.prepare([message]), message.task_id, message.queue, True)


@lru_cache(maxsize=256)
def due_header(due_us: int) -> str:
    """Return the value of `DUE_HEADER`."""
    return to_datetime(due_us).isoformat()
