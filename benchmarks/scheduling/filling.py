"""A large store in little time: the database copies rows that the product wrote, by INSERT ... SELECT.

Only what tells one row from another is named here. Every other column keeps its model's value.
"""

import time
from functools import partial

from sqlalchemy import BigInteger, String, case, column, func, literal, select, text

from celery_wheel.base.ids import PARTITIONS
from celery_wheel.store.schema import limit_keys, limit_places, runs, schedules, workflow_runs

HOUR_US = 3600 * 10**6
# The history reaches this far back, which is within what is kept by default.
SPAN_US = 20 * HOUR_US
# One finished run in ten is of this schedule, and none of those has failed.
BUSY = "stored-0000000"
# A prime, so that each has its share of the failures.
_OTHER_SCHEDULES = 997
_BATCH = 50_000
_SERIES = {
    "mysql": "SELECT seq AS n FROM seq_{0}_to_{1}",
    "postgresql": "SELECT generate_series({0}::bigint, {1}) AS n",
    "sqlite": "WITH RECURSIVE s(n) AS (SELECT {0} UNION ALL SELECT n + 1 FROM s WHERE n < {1}) SELECT n FROM s",
}
_N = column("n", BigInteger)
_substr = partial(func.substr, type_=String)


def schedule_name(number):
    return f"stored-{number:07}"


def delay_key(number):
    return f"order-{number:07}"


class Filler:
    def __init__(self, engine):
        self._engine = engine
        self._kind = engine.dialect.name
        self._now_us = int(time.time()) * 10**6

    def schedules(self, model_name, count):
        own = {"name": self._numbered("stored-", _N), "partition": _N % PARTITIONS}
        self._copy(schedules, self._model(schedules, name=model_name) | own, count)

    def delays(self, model_id, count):
        """They wait, from a day ahead on."""
        due_us = self._now_us + 24 * HOUR_US + _N * 1000
        row = self._moved(self._model(runs, id=model_id), "due_us", due_us)
        self._copy(runs, row | {"key": self._numbered("order-", _N), "created_us": self._now_us}, count)

    def history(self, succeeded_id, failed_id, count, failing_one_in):
        """Runs of schedules, oldest first as they would have come."""
        good, bad = (self._model(runs, id=id) for id in (succeeded_id, failed_id))
        row = self._moved(good, "due_us", self._past_us(count))
        fails = _N % failing_one_in == 1
        for name, value in row.items():
            if isinstance(value, str | None) and value != bad[name]:
                row[name] = case((fails, bad[name]), else_=value)
        number = case((_N % 10 == 0, 0), else_=_N % _OTHER_SCHEDULES + 1)
        self._copy(runs, row | {"schedule": self._numbered("stored-", number)}, count)

    def workflow_runs(self, model_id, count):
        """Without their steps, whose ids are hashes that SQL cannot compute."""
        row = self._moved(self._model(workflow_runs, id=model_id), "created_us", self._past_us(count))
        self._copy(workflow_runs, row, count)

    def waiting_workflow_runs(self, model_id, step_id, count):
        """Each with the run of a step that waits, though not under the id that is a hash of its own."""
        self.workflow_runs(model_id, count)
        row = self._moved(self._model(runs, id=step_id), "due_us", self._past_us(count))
        self._copy(runs, row | {"workflow_run": row["id"]}, count)

    def limit_line(self, model_id, count):
        """Tasks that wait for a fair limit behind the last of their tenant, each in a round of its own."""
        run = self._model(runs, id=model_id)
        row = self._moved(run, "due_us", (run["due_us"] // 1000 + 1) * 1000 + _N * 0)
        self._copy(runs, row | {"task_id": None}, count)
        place = self._model(limit_places, ticket=f"{model_id}:0")
        self._copy(
            limit_places, place | {"ticket": row["id"] + ":0", "round": _N + (place["round"] + 1)}, count
        )
        with self._engine.connect() as connection:
            connection.execute(limit_keys.update().values(waiting=limit_keys.c.waiting + count))

    def _past_us(self, count):
        return self._now_us - SPAN_US - 60 * 10**6 + _N * (SPAN_US // count // 1000 * 1000)

    def _model(self, table, **where):
        with self._engine.connect() as connection:
            row = connection.execute(select(table).filter_by(**where)).one()
        return dict(zip(table.c.keys(), row, strict=True))

    def _moved(self, model, anchor, at_us):
        """The row with all its instants shifted alike, and with the id that it would have then."""
        instants = {
            name: at_us + (value - model[anchor])
            for name, value in model.items()
            if name.endswith("_us") and value is not None
        }
        at_ms, partition = self._hex(at_us // 1000, 12), _N % PARTITIONS
        id = _substr(at_ms, 1, 8) + "-" + _substr(at_ms, 9)
        id += "-8000-8000-" + self._hex(_N * PARTITIONS + partition, 12)
        return model | instants | {"id": id, "partition": partition}

    def _numbered(self, prefix, number):
        return prefix + _substr((number + 10**7).cast(String), 2)

    def _hex(self, number, digits):
        if self._kind == "sqlite":
            return func.printf(f"%0{digits}x", number, type_=String)
        shortest = func.to_hex(number) if self._kind == "postgresql" else func.lower(func.hex(number))
        return func.lpad(shortest, digits, "0", type_=String)

    def _copy(self, table, row, count):
        values = [
            value if hasattr(value, "compile") else literal(value, table.c[name].type)
            for name, value in row.items()
        ]
        with self._engine.connect() as connection:
            for first in range(0, count, _BATCH):
                series = text(_SERIES[self._kind].format(first, min(first + _BATCH, count) - 1))
                copies = select(*values).select_from(series.columns(column("n")).subquery())
                connection.execute(table.insert().from_select(list(row), copies))
            if self._kind == "postgresql":
                # Autovacuum would have done this as the table grew.
                connection.exec_driver_sql(f"VACUUM ANALYZE {table.name}")
