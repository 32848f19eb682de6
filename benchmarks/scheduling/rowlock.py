"""The usual home-made scheduler, as a baseline: equal processes that race for the locks of due rows.

It is written to do well: an index on the due time, SKIP LOCKED, batches in SQL and to the broker, and a sleep
that ends when the next row is due.
"""

import json
import sys
import time
from contextlib import closing

import sqlalchemy as sql

from benchmarks.scheduling.contenders import Contender

BATCH = 100
# The longest sleep, which bounds how late a new row is noticed.
POLL_S = 0.2
# The sleep while every due row is locked by another process.
CONTENDED_S = 0.005

_tables = sql.MetaData()
_jobs = sql.Table(
    "jobs",
    _tables,
    sql.Column("id", sql.Integer, primary_key=True),
    sql.Column("task", sql.String(200)),
    sql.Column("args", sql.Text),
    sql.Column("period_s", sql.Double),
    sql.Column("due_s", sql.Double, index=True),
)
_nodes = sql.Table(
    "nodes",
    _tables,
    sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("sent", sql.Integer),
)


class RowLock(Contender):
    """Takes entries whose schedule is in seconds, with or without `start_at`."""

    name = "row-lock scheduler"

    def store(self, workload):
        now_s = time.time()
        rows = [
            {
                "task": entry["task"],
                "args": json.dumps(entry["args"]),
                "period_s": entry["schedule"],
                "due_s": entry["start_at"].timestamp() if "start_at" in entry else now_s + entry["schedule"],
            }
            for entry in workload.entries()
        ]
        with self._engine.begin() as connection:
            connection.execute(_jobs.insert(), rows)

    def launch(self):
        program = f"from proj import *; from {__name__} import serve; record('started'); serve(app, %r, %d)"
        self.nodes = [
            self.project.spawn(sys.executable, "-c", program % (self._url, number), name="rowlock")
            for number in range(self.variant.nodes)
        ]

    def sent_by_node(self):
        """How many messages each process has sent so far."""
        with self._engine.connect() as connection:
            return list(connection.scalars(sql.select(_nodes.c.sent).order_by(_nodes.c.number)))

    def _configure(self):
        self._url = self._link(self.bench.database("mariadb"))
        self._engine = sql.create_engine(self._url, poolclass=sql.NullPool)
        _tables.create_all(self._engine)
        with self._engine.begin() as connection:
            connection.execute(_nodes.insert(), [{"number": n, "sent": 0} for n in range(self.variant.nodes)])


def serve(app, url, number):
    # Without gap locks, which would make the processes wait for each other.
    engine = sql.create_engine(url, isolation_level="READ COMMITTED")
    with closing(engine.connect()) as connection, app.producer_or_acquire() as producer:
        while True:
            with connection.begin():
                if _send_a_batch(app, connection, producer, number):
                    continue
                next_s = connection.scalar(sql.select(sql.func.min(_jobs.c.due_s)))
            wait_s = POLL_S if next_s is None else next_s - time.time()
            time.sleep(min(wait_s, POLL_S) if wait_s > 0 else CONTENDED_S)


def _send_a_batch(app, connection, producer, number):
    due = _jobs.select().where(_jobs.c.due_s <= time.time()).order_by(_jobs.c.due_s).limit(BATCH)
    rows = connection.execute(due.with_for_update(skip_locked=True)).all()
    if rows:
        with producer.batch():
            for row in rows:
                app.send_task(row.task, json.loads(row.args), producer=producer)
        sent = _jobs.c.id.in_([row.id for row in rows])
        connection.execute(_jobs.update().where(sent).values(due_s=_jobs.c.due_s + _jobs.c.period_s))
        connection.execute(
            _nodes.update().where(_nodes.c.number == number).values(sent=_nodes.c.sent + len(rows))
        )
    return len(rows)
