"""The runs of an occurrence."""

from itertools import takewhile

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.ids import partition_of, run_id
from celery_wheel.base.instants import SECOND_US
from celery_wheel.calendars import Custom, Every
from celery_wheel.calendars.base import occurrences_after
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.schedules.rules.timetable import read_timetable

MOST_BACKFILLED = 100_000
BACKFILL_PACE_US = 10_000


def runs_of(stored: StoredSchedule, due_us: int, origin: str) -> list[RunRecord]:
    """Return the run of an occurrence, or one for each shard.

    Their ids are the same whenever the origin is, which is usually the store's id.
    """
    name, task, calendar_text, policy_text, call, rank, needs_code = stored.definition
    timetable = read_timetable(calendar_text, policy_text, None)
    partition, policy = partition_of(name), timetable.policy
    start_by_us = due_us + round((policy.deadline + policy.jitter) * SECOND_US) if policy.deadline else None
    return [
        RunRecord(
            id=run_id(due_us, partition, f"{origin}\n{name}\n{shard}"),
            partition=partition,
            rank=rank,
            attempt=0,
            due_us=due_us,
            schedule=name,
            shard=shard,
            task=task,
            policy=policy_text,
            call=call,
            needs_code=needs_code,
            group=stored.group,
            start_by_us=start_by_us,
            exclusive=timetable.watches_previous or None,
        )
        for shard in (range(policy.shards) if policy.shards else (None,))
    ]


def runs_by_hand(stored: StoredSchedule, due_us: int, origin: str, send_us: int) -> list[RunRecord]:
    """Return runs that wait until `send_us`. A person asked for them, so no deadline applies."""
    policy = read_policy(stored.definition.policy)
    if policy.deadline is not None:
        text = policy.model_copy(update={"deadline": None}).to_text()
        stored = stored._replace(definition=stored.definition._replace(policy=text))
    return [run._replace(next_check_us=send_us) for run in runs_of(stored, due_us, origin)]


def backfill_runs(
    stored: StoredSchedule, start_us: int, end_us: int, now_us: int, store_id: str
) -> list[RunRecord]:
    """Return the runs of the past occurrences in a range, paced and within the schedule's own start and end."""
    timetable, progress = stored.timetable, stored.progress
    calendar = timetable.calendar
    if end_us < start_us:
        raise InvalidError("The end of the range is before its start.", "end")
    if isinstance(calendar, Custom):
        raise InvalidError("A custom schedule cannot be asked about the past. Trigger it instead.", "name")
    start_us = max(start_us, timetable.start_us or start_us)
    end_us = min(end_us, timetable.end_us or end_us, now_us)
    if progress.due_us is not None and stored.state_and_next_check(now_us)[1] is not None:
        # From there on, the schedule's own policy decides.
        end_us = min(end_us, progress.due_us - 1)
    anchor_us = progress.due_us or progress.last_us or timetable.start_us or stored.created_us
    if isinstance(calendar.base, Every):
        anchor_us += (start_us - 1 - anchor_us) // calendar.base.period_us * calendar.base.period_us
    first_us = calendar.next_after(start_us - 1, anchor_us)
    if first_us is None or first_us > end_us:
        return []
    count = calendar.last_until(first_us, end_us)[1]
    if (total := count * (timetable.policy.shards or 1)) > MOST_BACKFILLED:
        raise InvalidError(
            f"That range holds {total:,} runs, and the limit is {MOST_BACKFILLED:,}. Split it.", "end"
        )
    # The count may be an estimate.
    occurrences = takewhile(lambda due_us: due_us <= end_us, occurrences_after(calendar, first_us, first_us))
    return [
        run
        for index, due_us in enumerate([first_us, *occurrences])
        for run in runs_by_hand(stored, due_us, store_id, now_us + index * BACKFILL_PACE_US)
    ]
