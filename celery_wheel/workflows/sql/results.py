"""Reads the results of steps. That of a step which is a workflow is put together from that workflow's own steps."""

from collections.abc import Collection, Mapping
from typing import Any

from kombu.utils import json
from sqlalchemy import Connection, bindparam, func, select

from celery_wheel.base.errors import InvalidError
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.store.schema import runs
from celery_wheel.workflows.rules.calls import step_run_ids
from celery_wheel.workflows.rules.graphs import LARGEST_HANDOVER_BYTES, LARGEST_RESULT_BYTES, final_steps
from celery_wheel.workflows.rules.results import Shape
from celery_wheel.workflows.sql import flows

Shapes = Mapping[str, Shape | None]

_SUCCEEDED = (runs.c.id.in_(bindparam("ids")), runs.c.counted == "succeeded")
_RESULTS = using(select(runs.c.id, runs.c.result), runs).where(*_SUCCEEDED)
_RESULTS_SIZE = using(select(func.sum(func.length(runs.c.result))), runs).where(*_SUCCEEDED)


def read(connection: Connection, database: Database, id: str, shapes: Shapes) -> dict[str, Any]:
    """Read the results of some steps of a workflow run. A run that has not succeeded gives None.

    Raises `InvalidError` if they are too large to be read together.
    """
    # The shapes of this run's steps and of those below it, and the ids of each step's runs.
    every, ids = {id: shapes}, dict[tuple[str, str], list[str]]()
    level, of_tasks = dict(every), list[str]()
    while level:
        children = list[str]()
        for flow_id, its_shapes in level.items():
            for step, shape in its_shapes.items():
                if shape is not None:
                    ids[flow_id, step] = step_run_ids(flow_id, step, shape.parts)
                    (children if shape.is_workflow else of_tasks).extend(ids[flow_id, step])
        found = flows.read(connection, database, children).values()
        level = {one.id: one.shapes(final_steps(one.graph)) for one in found if one.state == "succeeded"}
        every |= level
    _check_size(connection, of_tasks, shapes)
    stored = texts(connection, of_tasks)

    def of_run(run: str) -> Any:
        if run in every:
            return {step: of_step(run, step, shape) for step, shape in every[run].items()}
        return json.loads(stored.get(run) or "null")

    def of_step(flow_id: str, step: str, shape: Shape | None) -> Any:
        if shape is None:
            return None
        values = [of_run(run) for run in ids[flow_id, step]]
        return values[0] if shape.parts is None else values

    return dict(of_run(id))


def texts(connection: Connection, ids: Collection[str]) -> dict[str, str | None]:
    """Read as JSON the results of those of some runs that have succeeded."""
    return {
        id: text for some in chunks(list(ids)) for id, text in connection.execute(_RESULTS, {"ids": some})
    }


def _check_size(connection: Connection, ids: list[str], steps: Collection[str]) -> None:
    if len(ids) * LARGEST_RESULT_BYTES > LARGEST_HANDOVER_BYTES:
        size = int(sum(connection.scalar(_RESULTS_SIZE, {"ids": some}) or 0 for some in chunks(ids)))
        if size > LARGEST_HANDOVER_BYTES:
            raise InvalidError(
                f"The results of {', '.join(map(repr, steps))} take {size:,} bytes, and the limit is "
                f"{LARGEST_HANDOVER_BYTES:,}. Store the data elsewhere, and return an id."
            )
