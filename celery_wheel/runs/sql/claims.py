"""A worker takes a run, so that no other copy of its message can."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, func, select, update

from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import chunks, insert_many, using
from celery_wheel.db.statements.expanded import IS_LISTED, on_ids
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.rules.tickets import CLAIMABLE, Ticket
from celery_wheel.runs.sql.delays import NEW_COLUMNS, NewRun
from celery_wheel.store.schema import pruned_parts, runs

CANCELLED = "is cancelled"

_BY_ID = (runs.c.id.in_(bindparam("ids")), runs.c.namespace == bindparam("space"))
_READ = using(select(*runs.c["id", "state", "attempt", "worker", "replayed_attempt"]), runs).where(*_BY_ID)
_TAKE = (
    using(update(runs), runs)
    .where(IS_LISTED, runs.c.namespace == bindparam("space"))
    .values(state="running", next_check_us=None, pending=None, finished_us=None)
    .values(attempt=bindparam("of_attempt"), worker=bindparam("by"), acks_late=bindparam("late"))
    # The node records these only a moment after it has sent the run, and leaves a claimed one alone.
    .values(
        started_us=bindparam("now_us"),
        sent_us=func.coalesce(runs.c.sent_us, bindparam("now_us")),
        queue=func.coalesce(runs.c.queue, bindparam("from_queue")),
    )
)
_TAKE_IF_FREE = _TAKE.where(runs.c.attempt == bindparam("of_attempt"), runs.c.state.in_(CLAIMABLE))


class Claim(NamedTuple):
    ticket: Ticket
    acks_late: bool
    queue: str | None
    # The row to make, for a part.
    part: NewRun | None = None


class Holder(NamedTuple):
    state: RunState
    attempt: int
    worker: str | None
    replayed_attempt: int | None = None


def take_free(
    connection: Connection, database: Database, claims: Sequence[Claim], worker: str
) -> list[Claim]:
    """The usual case, in one statement. Returns the claims that `settle` must decide, won or not."""
    rest, alike = list[Claim](), defaultdict[object, list[Claim]](list)
    for claim in claims:
        if claim.part is None:
            alike[claim.ticket.attempt, claim.acks_late, claim.queue].append(claim)
        else:
            rest.append(claim)
    for some in alike.values():
        ids = [claim.ticket.id for claim in some]
        if on_ids(connection, _TAKE_IF_FREE, ids, _values(database, some[0], worker)).rowcount < len(ids):
            rest += some
    return rest


def settle(
    connection: Connection, database: Database, claims: Sequence[Claim], worker: str
) -> dict[Ticket, str]:
    """Why each refused claim was refused. It can be repeated after a failure whose outcome is unknown."""
    add_parts(connection, database, [claim.part for claim in claims if claim.part], None)
    found = holders(connection, database, [claim.ticket.id for claim in claims], lock=True)
    refusals = {}
    for claim in claims:
        ticket = claim.ticket
        if (holder := found.get(ticket.id)) is None:
            refusals[ticket] = "has been pruned, or belongs to another wheel_url or wheel_namespace"
        elif ticket.admits(holder.state, holder.attempt):
            on_ids(connection, _TAKE, [ticket.id], _values(database, claim, worker))
            found[ticket.id] = Holder("running", ticket.attempt, worker)
        elif holder[:3] != ("running", ticket.attempt, worker):
            refusals[ticket] = f"is {holder.state}" if holder.attempt == ticket.attempt else "has moved on"
    return refusals


def add_parts(
    connection: Connection, database: Database, parts: Sequence[NewRun], next_check_us: int | None
) -> None:
    """Give rows to messages that came from the broker, unless they have had one."""
    if parts:
        gone = set(
            connection.scalars(
                select(pruned_parts.c.id).where(pruned_parts.c.id.in_([one.id for one in parts]))
            )
        )
        shared = (database.namespace, "waiting", database.clock.now_us(), None, next_check_us, True)
        rows = [one + shared for one in parts if one.id not in gone]
        insert_many(connection, runs, (*NEW_COLUMNS, "is_part"), rows)


def holders(
    connection: Connection, database: Database, ids: Sequence[str], lock: bool = False
) -> dict[str, Holder]:
    query = _READ.order_by(runs.c.id).with_for_update() if lock else _READ
    return {
        row.id: Holder(*row[1:])
        for some in chunks(ids)
        for row in connection.execute(query, {"ids": some, "space": database.namespace})
    }


def hold_retry(connection: Connection, database: Database, ticket: Ticket, retry: NewRun) -> None:
    """Keep a task's own retry as its run's next attempt. A copy, or a cancelled run's retry, is dropped."""
    holder = holders(connection, database, [ticket.id], lock=True).get(ticket.id)
    if holder and ticket.admits(holder.state, holder.attempt):
        cleared = dict.fromkeys(("worker", "sent_us", "started_us", "finished_us"))
        statement = update(runs).where(runs.c.id == ticket.id).values(state="waiting", **cleared)
        statement = statement.values(attempt=ticket.attempt, retry_attempt=ticket.attempt)
        connection.execute(statement.values(next_check_us=retry.due_us, retry_message=retry.message))


def _values(database: Database, claim: Claim, worker: str) -> dict[str, Any]:
    ticket, acks_late, queue, _ = claim
    return {
        "space": database.namespace,
        "of_attempt": ticket.attempt,
        "by": worker,
        "late": acks_late,
        "from_queue": queue,
        "now_us": database.clock.now_us(),
    }
