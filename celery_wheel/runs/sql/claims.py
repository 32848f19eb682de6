"""A worker takes a run, so that no other copy of its message can."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, func, or_, select

from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.sql import nodes, workers
from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import HELD_BY_LIMIT
from celery_wheel.runs.rules.tickets import Answer, Circumstances, Claim, Ticket, Verdict, judge
from celery_wheel.runs.sql import rows
from celery_wheel.runs.sql.moves import MoveStatement, save
from celery_wheel.store.schema import CAN_BE_SENT, pruned_parts, runs, schedules

_TURN_CHECK_US = SECOND_US

# Says whether a run's limits let it start, and counts the start or gives it a place in line.
AskLimits = Callable[[Claim, RunRecord], bool]

LOCKED = Verdict(Answer.ASK_AGAIN, "is locked by another transaction")

_TAKEN: dict[str, Any] = {
    **dict.fromkeys(("next_check_us", "pending", "finished_us", "redelivered", "held_by")),
    "worker": bindparam("by"),
    "acks_late": bindparam("late"),
    "started_us": bindparam("now_us"),
    # The node records these only a moment after it has sent the run, and leaves a claimed one alone.
    "sent_us": func.coalesce(runs.c.sent_us, bindparam("now_us")),
    "queue": func.coalesce(runs.c.queue, bindparam("from_queue")),
}
# Runs about which `judge` would have nothing to say.
_TAKE_PLAIN = MoveStatement(
    Move.CLAIM,
    runs.c.attempt == 0,
    runs.c.deaths == 0,
    runs.c.exclusive.is_not(True),
    or_(runs.c.start_by_us.is_(None), runs.c.start_by_us >= bindparam("now_us")),
    skip_locked=True,
    **_TAKEN,
)
_LOCK_FREE_IDS = using(select(runs.c.id), runs).where(rows.IS_LISTED).with_for_update(skip_locked=True)
_SENDABLE = using(select(runs.c.id), runs).where(rows.IS_LISTED, CAN_BE_SENT)


def take_plain(
    connection: Connection, database: Database, claims: Sequence[Claim], worker: str
) -> list[Claim]:
    """Win the usual claims with one statement. Returns those that `settle` must judge, whether won or not."""
    rest, alike = list[Claim](), defaultdict[tuple[bool, str | None], list[Claim]](list)
    for claim in claims:
        is_plain = claim.ticket.attempt == 0 and claim.part is None and not claim.is_copy
        (alike[claim.acks_late, claim.queue] if is_plain else rest).append(claim)
    for (acks_late, queue), some in alike.items():
        values = {"by": worker, "late": acks_late, "from_queue": queue, "now_us": database.clock.now_us()}
        trace_ids = {one.ticket.id: one.trace_id for one in some if one.trace_id}
        if _TAKE_PLAIN.apply(
            connection, database, [one.ticket.id for one in some], trace_ids, **values
        ) < len(some):
            rest += some
    return rest


def settle(
    connection: Connection,
    database: Database,
    claims: Sequence[Claim],
    worker: str,
    ask_limits: AskLimits | None = None,
) -> list[Verdict]:
    """Judge claims and make their moves, in a transaction. A run that another transaction has locked must wait.

    What follows from a move is left to the caller: ending the run for `MISS`, and reopening it for `RECLAIM`.
    """
    now_us, ids = database.clock.now_us(), {claim.ticket.id for claim in claims}
    add_parts(connection, database, [claim.part for claim in claims if claim.part], None)
    before = {run.id: run for run in rows.by_ids(connection, database, rows.LOCK_IF_FREE, ids)}
    locked = set(rows.read(connection, database, ids - before.keys()))
    found, verdicts = dict(before), []
    turns = _Turns(connection, database, before.values())
    # Most locks on a schedule are gone in a moment. After that, the run waits in the store.
    locked |= {one.ticket.id for one in claims if one.ticket.id in turns.unknown and not one.has_waited}
    for claim in claims:
        run, around = found.get(claim.ticket.id), Circumstances(now_us, worker)
        if run and run.state == "running" and (run.worker != worker or claim.is_copy):
            around = around._replace(
                holder_is_alive=workers.is_alive(connection, database, run.worker, now_us)
            )
            around = around._replace(can_be_resent=_can_be_resent(connection, database, run))
        elif run and (obstacle := turns.obstacle(run)):
            can_be_resent = _can_be_resent(connection, database, run)
            around = around._replace(obstacle=obstacle, can_be_resent=can_be_resent)
        verdict = LOCKED if claim.ticket.id in locked else judge(claim, run, around)
        if (
            run
            and ask_limits
            and verdict.answer is Answer.START
            and verdict.move
            and not ask_limits(claim, run)
        ):
            verdict = Verdict(Answer.WAIT_IN_STORE, "must wait for a limit", verdict.move)
        if run:
            found[run.id] = _after(run, claim, verdict, around)
            turns.note(found[run.id])
            if run.state == "running" and verdict.answer is Answer.DROP and not claim.mark:
                # Should that have been the holder's own message after all, a node finds the run missing.
                workers.note_possible_loss(connection, database, now_us)
        verdicts.append(verdict)
    save(connection, [(before[id], run) for id, run in found.items() if run is not before[id]])
    return verdicts


def _after(run: RunRecord, claim: Claim, verdict: Verdict, around: Circumstances) -> RunRecord:
    """Return the run as a verdict leaves it."""
    move, now_us, attempt = verdict.move, around.now_us, claim.ticket.attempt
    if move is Move.DEFER:
        return run._replace(state=move.target, next_check_us=now_us + _TURN_CHECK_US)
    if move and verdict.answer in (Answer.START, Answer.WAIT_IN_STORE):
        taken: dict[str, Any] = dict.fromkeys(_TAKEN) | {
            "worker": around.worker,
            "acks_late": claim.acks_late,
            "trace_id": claim.trace_id,
        }
        taken |= {"started_us": now_us, "sent_us": run.sent_us or now_us, "queue": run.queue or claim.queue}
        if move is Move.CLAIM_RETRY:
            taken |= {"attempt": attempt, "own_retry_attempt": attempt, "start_by_us": None}
        if verdict.answer is Answer.WAIT_IN_STORE:
            taken |= {
                "worker": None,
                "started_us": None,
                "acks_late": run.acks_late,
                "held_by": HELD_BY_LIMIT,
            }
            return run._replace(state=Move.DEFER.target, **taken)
        return run._replace(state=move.target, **taken)
    if verdict.answer is Answer.DROP and claim.mark and (run.state, run.attempt) == ("running", attempt):
        return run._replace(redelivered=True)
    return run


class _Turns:
    """Tells which runs may not start yet, because their schedule forbids an overlap.

    A node holds back the runs of a schedule that forbids overlap, but cannot know what the broker will bring back.
    """

    def __init__(self, connection: Connection, database: Database, asked: Collection[RunRecord]) -> None:
        # For each such schedule, the due time of each of its runs that is executing. Shards share theirs.
        self._running: dict[str | None, dict[str, int]] = defaultdict(dict)
        # The runs whose turn cannot be judged, since another transaction has locked their schedule.
        self.unknown: set[str] = set()
        if names := sorted({run.schedule for run in asked if run.exclusive and run.schedule}):
            # The schedule's row makes workers take turns at asking. A user's edit may hold it for any time.
            named = using(select(schedules.c.name), schedules)
            named = named.where(database.rows_of(schedules), schedules.c.name.in_(names))
            free = set(connection.scalars(named.with_for_update(skip_locked=True)))
            locked = set(connection.scalars(named)) - free if len(free) < len(names) else set()
            self.unknown = {run.id for run in asked if run.exclusive and run.schedule in locked}
            query = using(select(*runs.c["id", "schedule", "due_us"]), runs, "state")
            query = query.where(runs.c.state == "running", database.rows_of(runs), runs.c.schedule.in_(names))
            for id, name, due_us in connection.execute(query):
                self._running[name][id] = due_us

    def obstacle(self, run: RunRecord) -> str | None:
        if run.id in self.unknown:
            return "must wait for an edit of its schedule"
        if run.exclusive and any(due_us != run.due_us for due_us in self._running[run.schedule].values()):
            return "must wait for another run of its schedule"
        return None

    def note(self, run: RunRecord) -> None:
        if run.exclusive and run.state == "running":
            self._running[run.schedule][run.id] = run.due_us


def _can_be_resent(connection: Connection, database: Database, run: RunRecord) -> bool:
    has_node = nodes.any_alive_lately(connection, database)
    return has_node and bool(connection.scalar(_SENDABLE, {"ids": [run.id], "space": database.namespace}))


def held_by(connection: Connection, database: Database, worker: str) -> list[Ticket]:
    """Return the attempts that the store has as running on a worker."""
    query = using(select(runs.c.id, runs.c.attempt), runs, "state")
    query = query.where(runs.c.state == "running", database.rows_of(runs), runs.c.worker == worker)
    return [Ticket(id, attempt) for id, attempt in connection.execute(query)]


def lock_what_is_free(connection: Connection, database: Database, ids: set[str]) -> set[str]:
    """Lock these runs without waiting. Returns the ids of those that another transaction has locked."""
    free = set(connection.scalars(_LOCK_FREE_IDS, {"ids": sorted(ids), "space": database.namespace}))
    return set(rows.read(connection, database, ids - free))


def add_parts(
    connection: Connection, database: Database, parts: Sequence[RunRecord], next_check_us: int | None
) -> None:
    """Give rows to messages that came from the broker, unless they have had one."""
    if parts:
        query = select(pruned_parts.c.id).where(pruned_parts.c.id.in_([one.id for one in parts]))
        pruned = set(connection.scalars(query))
        new = [one for one in parts if one.id not in pruned]
        shared = {"state": "waiting", "next_check_us": next_check_us, "is_part": True, "error": None}
        rows.insert(connection, database, new, database.clock.now_us(), strict=False, **shared)


def keep_messages(connection: Connection, messages: Sequence[tuple[Ticket, bytes]]) -> None:
    """Store, for these attempts of some locked runs, the message that is to be sent again as it came."""
    kept = [
        {"id": one.id, "retry_attempt": one.attempt, "retry_message": message} for one, message in messages
    ]
    update_rows(connection, runs, kept)


def hold_retry(connection: Connection, database: Database, ticket: Ticket, retry: RunRecord) -> None:
    """Keep a task's own retry as its run's next attempt. A copy, or a cancelled run's retry, is dropped."""
    run = rows.read(connection, database, [ticket.id], lock=True).get(ticket.id)
    if run and (ticket.overtakes(run) or (ticket.attempt == run.attempt and run.state in Move.DEFER.sources)):
        attempts: dict[str, Any] = dict.fromkeys(
            ("attempt", "retry_attempt", "own_retry_attempt"), ticket.attempt
        )
        cleared: dict[str, Any] = dict.fromkeys(
            ("worker", "sent_us", "started_us", "finished_us", "start_by_us", "trace_id")
        )
        held = run._replace(state=Move.HOLD_RETRY.target, next_check_us=retry.due_us, **attempts, **cleared)
        save(connection, [(run, held._replace(retry_message=retry.message))])
