"""One table governs a run's state: nothing else writes one, and the database enforces the table."""

import ast
from pathlib import Path

import pytest

import celery_wheel
from celery_wheel.base.ids import run_id
from celery_wheel.db.bulk import insert_rows
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RUN_STATES
from celery_wheel.runs.sql import moves, rows
from celery_wheel.store.schema import runs

PACKAGE = Path(celery_wheel.__file__).parent


def one_in_each_state():
    return [RunRecord(run_id(1, 0), 0, 0, 0, 1, state=state) for state in RUN_STATES]


def writes_of_state(source):
    """Name what in a module could write a run's state: an insert of runs, or an update where a state is named."""
    nodes = list(ast.walk(ast.parse(source)))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    on_runs = {
        ast.unparse(call.func).rpartition(".")[2]
        for call in calls
        if "runs" in map(ast.unparse, call.args) or ast.unparse(call.func).startswith("runs.")
    }
    found = on_runs & {"insert", "insert_rows", "update_rows"}
    sets_state = any(
        keyword.arg == "state"
        for call in calls
        if ast.unparse(call.func).endswith((".values", "_update_runs"))
        for keyword in call.keywords
    ) or any(
        isinstance(node, ast.Dict) and "'state'" in map(ast.unparse, filter(None, node.keys))
        for node in nodes
    )
    if "update" in on_runs and sets_state:
        found.add("update")
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return found | {
        "SQL" for text in texts if "celery_wheel_runs SET" in text or "INTO celery_wheel_runs" in text
    }


@pytest.mark.parametrize(
    "source",
    [
        "update(runs).values(state='sent')",
        "connection.execute(runs.update(), {'state': 'sent'})",
        "update_rows(connection, runs, changes)",
        "insert_rows(connection, runs, new)",
        "run('UPDATE celery_wheel_runs SET state = 1')",
    ],
)
def test_the_search_finds_each_way_to_write_a_state(source):
    assert writes_of_state(source)


def test_only_the_two_writers_set_a_runs_state():
    found = {
        str(path.relative_to(PACKAGE)): writes_of_state(path.read_text()) for path in PACKAGE.rglob("*.py")
    }
    assert {name: ways for name, ways in found.items() if ways} == {
        "runs/sql/moves.py": {"update", "update_rows"},
        "runs/sql/rows.py": {"insert_rows"},
        # These keep a log or a message in a locked row, or put back what is left of a cancelled run.
        "runs/sql/attempts.py": {"update_rows"},
        "runs/sql/claims.py": {"update_rows"},
        "groups/sql.py": {"insert_rows"},
    }


def test_each_move_changes_exactly_the_runs_that_the_table_allows(wheel):
    for move in Move:
        before = one_in_each_state()
        ids = [run.id for run in before]
        wheel.database.execute(lambda c, new=before: insert_rows(c, runs, new, namespace="default"))

        assert wheel.in_store(moves.MoveStatement(move, error="moved").apply, ids) == len(move.sources)

        after = wheel.in_store(rows.read, ids)
        expected = [move.target if state in move.sources else state for state in RUN_STATES]
        assert [after[id].state for id in ids] == expected


def test_a_move_or_a_first_state_that_the_table_lacks_is_refused(local):
    (done,) = (run for run in one_in_each_state() if run.state == "succeeded")
    with pytest.raises(ValueError, match="cannot move from succeeded to failed"):
        local.database.transact(
            lambda connection: moves.save(connection, [(done, done._replace(state="failed"))])
        )
    with pytest.raises(ValueError, match="cannot begin as succeeded"):
        local.in_store(rows.insert, [done], 0)
    with pytest.raises(ValueError, match="only by its move"):
        local.in_store(lambda *args: moves.MoveStatement(Move.SEND).apply(*args, [done.id], state="failed"))
