"""`insert_rows` and `update_rows`, which write their own SQL, against SQLAlchemy's way for many rows."""

import time
from functools import partial

from sqlalchemy import bindparam, insert, update

from benchmarks.harness.turns import medians_by_turns
from celery_wheel.base.clock import Clock
from celery_wheel.base.ids import PARTITIONS, run_id
from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.store import Store
from celery_wheel.settings import Settings
from celery_wheel.store.schema import runs

DUE_US = 1_800_000_000_000_000


def run(bench):
    count = bench.size(10_000, quick=200)
    rows = sorted((new_run(number) for number in range(count)), key=lambda row: row["id"])
    for kind in bench.cases({kind: kind for kind in ("mariadb", "postgresql")}):
        store = Store([bench.database(kind)], Settings(), Clock())
        with store.databases[0].connect() as connection:
            compare(bench, kind, connection, rows)
        store.close()


def compare(bench, kind, connection, rows):
    def record(work, ours, plain):
        ours_ms, plain_ms = medians_by_turns(partial(rolled_back_ms, connection), [ours, plain], turns=3)
        bench.record(f"{work} {len(rows):,} runs, {kind}", ours_ms, "ms", peers={"SQLAlchemy": plain_ms})

    ours, plain = (
        partial(insert_rows, connection, runs, rows),
        partial(connection.execute, insert(runs), rows),
    )
    record("Insert", ours, plain)
    if kind == "postgresql":
        record("Insert by COPY", partial(ours, strict=True), plain)
    ours()
    changes = [{"id": row["id"], "state": "sent", "sent_us": at_us} for at_us, row in enumerate(rows)]
    by_key = [{"of": one["id"], "state": "sent", "sent_us": one["sent_us"]} for one in changes]
    record(
        "Update",
        partial(update_rows, connection, runs, changes),
        partial(connection.execute, update(runs).where(runs.c.id == bindparam("of")), by_key),
    )


def rolled_back_ms(connection, write):
    connection.exec_driver_sql("BEGIN")
    began_s = time.perf_counter()
    write()
    took_s = time.perf_counter() - began_s
    connection.exec_driver_sql("ROLLBACK")
    return took_s * 1000


def new_run(number):
    return {
        "id": run_id(DUE_US, number % PARTITIONS),
        "namespace": "default",
        "partition": number % PARTITIONS,
        "rank": 1,
        "attempt": 0,
        "due_us": DUE_US,
        "schedule": f"digest:{number}",
        "task": "mail.digest",
        "policy": "{}",
        "call": f'{{"args":[{number}]}}',
        "needs_code": False,
        "state": "sending",
        "next_check_us": DUE_US,
        "created_us": DUE_US,
    }
