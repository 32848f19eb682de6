"""The table of moves between a run's states. `runs.sql.moves` makes every write of a state obey it."""

from enum import Enum

from celery_wheel.runs.rules.states import FINISHED, RUN_STATES, UNFINISHED, UNSTARTED, RunState

# A run is stored as waiting, or as sending by a process that publishes it straight after the commit.
FIRST_STATES: tuple[RunState, ...] = ("waiting", "sending")
# A worker may get a message before its node has recorded it as sent, or after the node has given it up. A run
# that waits to be sent a second time can still be claimed by its first copy.
_CLAIMABLE: tuple[RunState, ...] = (*UNSTARTED, "untracked")


def _all_but(*states: RunState) -> tuple[RunState, ...]:
    return tuple(state for state in RUN_STATES if state not in states)


class Move(Enum):
    """One kind of change to a run's state: the states in which it may happen, and the state that it leads to."""

    # A node takes a run for sending, or takes it over from a node that never recorded it as sent.
    COMMIT = ("waiting", "sending"), "sending"
    SEND = ("sending",), "sent"
    # It was published, and no worker is expected to report on it.
    SEND_UNTRACKED = ("sending",), "untracked"
    GIVE_UP = ("sent",), "untracked"
    # The same attempt is to be sent later: the broker refused or lost it, or it has to wait for its turn.
    DEFER = _CLAIMABLE, "waiting"

    CLAIM = _CLAIMABLE, "running"
    # The broker has redelivered or dead-lettered the message of an attempt that was claimed before.
    RECLAIM = ("running", "lost", "failed", "missed"), "running"
    # A task's own retry can overtake the report that the attempt before it has ended.
    CLAIM_RETRY = _all_but("cancelled"), "running"
    HOLD_RETRY = _all_but("cancelled"), "waiting"
    # The broker has a message for it again: the one that was given back, or the task's own retry.
    GIVE_BACK = ("running",), "sent"
    RETRY = ("running",), "waiting"
    # An occurrence that starts a workflow is running whenever its workflow run is.
    OPEN = _all_but("running"), "running"

    SUCCEED = ("running",), "succeeded"
    # A worker that was taken for dead has finished the task after all.
    SUCCEED_LATE = _all_but("cancelled", "succeeded"), "succeeded"
    FAIL = (*UNFINISHED, "untracked", "lost"), "failed"
    LOSE = ("running",), "lost"
    MISS = (*UNFINISHED, "untracked"), "missed"
    CANCEL = (*UNFINISHED, "untracked"), "cancelled"
    REPLAY = FINISHED, "waiting"

    def __init__(self, sources: tuple[RunState, ...], target: RunState) -> None:
        self.sources = sources
        self.target = target


# The states that each state can move to.
MOVES: dict[RunState, frozenset[RunState]] = {
    state: frozenset(move.target for move in Move if state in move.sources) for state in RUN_STATES
}
