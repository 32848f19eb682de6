"""Makes the workflow runs of steps that are workflows. Each has the id of its step's run."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from kombu.utils import json
from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.call import Call, to_json
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.workflows.rules.calls import StepCall
from celery_wheel.workflows.rules.graphs import ITEM
from celery_wheel.workflows.rules.nesting import MOST_LEVELS
from celery_wheel.workflows.sql import flows, results, workflow_runs
from celery_wheel.workflows.sql.advancing import Start
from celery_wheel.workflows.sql.definitions import StoredWorkflow


class ChildStarts:
    """Works out how steps start their workflows, in one transaction. The elements of a step share the reading."""

    def __init__(
        self, connection: Connection, database: Database, stored: Mapping[str, StoredWorkflow]
    ) -> None:
        self._connection, self._database, self._stored = connection, database, stored
        self._shared_input = lru_cache(maxsize=8)(self._read_shared_input)

    def of(self, run: RunRecord, at_us: int) -> Start:
        """Return the start for a step's run. Raises `InvalidError` with the reason if there can be none."""
        if (workflow := self._stored.get(run.workflow or "")) is None:
            raise InvalidError(f"There is no workflow {run.workflow!r}.")
        step = StepCall.from_text(run.call or "")
        item = {} if step.item is None else {ITEM: json.loads(step.item)}
        input = self._shared_input(step.workflow_run, step.step) | item | Call.from_text(step.call).kwargs
        text = to_json(input, "The kwargs for its workflow, with the results that it needs,")
        return Start(
            workflow, run.id, text, at_us, group=run.group, parent=step.workflow_run, trace=run.trace
        )

    def _read_shared_input(self, id: str, name: str) -> dict[str, Any]:
        connection, database = self._connection, self._database
        self._check_depth(id)
        parent, row = (
            flows.read(connection, database, [id])[id],
            workflow_runs.by_id(connection, database, id),
        )
        step = parent.graph[name]
        needed = parent.shapes(need for need in step.needs if need != step.map)
        failures = {"failures": parent.failures(name)} if step.is_handler else {}
        return (
            dict(json.loads(row.input if row else "{}"))
            | failures
            | results.read(connection, database, id, needed)
        )

    def _check_depth(self, parent: str | None) -> None:
        """Refuse too deep a nesting. Two changes at one instant could make a circle that neither check saw."""
        for _ in range(MOST_LEVELS - 1):
            found = flows.read(self._connection, self._database, [parent or ""]).get(parent or "")
            if found is None:
                raise InvalidError("The workflow run of which it is a step is gone.")
            if (parent := found.parent) is None:
                return
        raise InvalidError(f"It would make more than {MOST_LEVELS} levels of workflows, which is the limit.")
