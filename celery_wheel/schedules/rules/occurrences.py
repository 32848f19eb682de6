"""The runs of an occurrence."""

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.ids import partition_of, run_id
from celery_wheel.calendars import Custom, Every, upcoming
from celery_wheel.runs.rules.states import Sendable
from celery_wheel.schedules.rules.definition import Definition
from celery_wheel.schedules.rules.policy import read_policy
from celery_wheel.schedules.rules.stored import StoredSchedule

MOST_BACKFILLED = 100_000
BACKFILL_PACE_US = 10_000


def runs_of(definition: Definition, due_us: int, origin: str) -> list[Sendable]:
    """One run for each shard. Their ids are the same whenever the origin, which is usually the store's id, is."""
    name, task, _, policy, call, rank, needs_code = definition
    partition = partition_of(name)
    shards = read_policy(policy).shards
    return [
        Sendable(
            run_id(due_us, partition, f"{origin}\n{name}\n{shard}"),
            *(partition, rank, 0, due_us, name, shard, task, policy, call, needs_code, None),
        )
        for shard in (range(shards) if shards else (None,))
    ]


def runs_by_hand(definition: Definition, due_us: int, origin: str) -> list[Sendable]:
    """A person asked for these, so no deadline applies."""
    policy = read_policy(definition.policy)
    if policy.deadline is not None:
        definition = definition._replace(policy=policy.model_copy(update={"deadline": None}).to_text())
    return runs_of(definition, due_us, origin)


def backfill_runs(
    stored: StoredSchedule, start_us: int, end_us: int, now_us: int, store_id: str
) -> list[tuple[list[Sendable], int]]:
    """The runs of each past occurrence in a range, with the time to send them."""
    calendar, progress = stored.timetable.calendar, stored.progress
    if end_us < start_us:
        raise InvalidError("The end of the range is before its start.", "end")
    if isinstance(calendar, Custom):
        raise InvalidError("A custom schedule cannot be asked about the past. Trigger it instead.", "name")
    end_us = min(end_us, now_us)
    if progress.due_us is not None and stored.standing(now_us)[1] is not None:
        # From there on, the schedule's own policy decides.
        end_us = min(end_us, progress.due_us - 1)
    anchor_us = progress.due_us or progress.last_us or stored.created_us
    if isinstance(calendar, Every):
        anchor_us += (start_us - 1 - anchor_us) // calendar.period_us * calendar.period_us
    first_us = calendar.next_after(start_us - 1, anchor_us)
    if first_us is None or first_us > end_us:
        return []
    count = calendar.last_until(first_us, end_us)[1]
    if (total := count * (stored.timetable.policy.shards or 1)) > MOST_BACKFILLED:
        raise InvalidError(
            f"That range holds {total:,} runs, and the limit is {MOST_BACKFILLED:,}. Split it.", "end"
        )
    return [
        (runs_by_hand(stored.definition, due_us, store_id), now_us + index * BACKFILL_PACE_US)
        for index, due_us in enumerate([first_us, *upcoming(calendar, first_us, count - 1)])
    ]
