"""A page of one schedule's runs in one state: our choice of an index against the database's own."""

from functools import partial

from sqlalchemy import create_engine, select

from benchmarks.harness.turns import medians_by_turns
from benchmarks.scheduling.filling import BUSY, Filler, schedule_name
from benchmarks.scheduling.stocked import took_ms
from celery_wheel.base.clock import Clock
from celery_wheel.base.ids import run_id
from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.store import Store
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.search import Search
from celery_wheel.runs.sql import paging
from celery_wheel.settings import Settings
from celery_wheel.store.schema import SMALL_RUN_COLUMNS, runs

PAGE = 100
SEARCHES = {
    "a busy schedule's failures": (BUSY, ["failed", "lost"]),
    "a busy schedule's successes": (BUSY, ["succeeded"]),
    "a quiet schedule's failures": (schedule_name(5), ["failed", "lost"]),
    "a quiet schedule's successes": (schedule_name(5), ["succeeded"]),
}


def run(bench):
    count = bench.size(500_000, quick=5000)
    for kind in bench.cases({kind: kind for kind in ("mariadb", "postgresql")}):
        store = Store([bench.database(kind)], Settings(), Clock())
        (database,) = store.databases
        fill(database, count)
        with database.connect() as connection:
            for work, (schedule, states) in SEARCHES.items():
                search = Search(states, {"schedule": schedule})
                ours = partial(paging.page, connection, database, runs, search, PAGE)
                plain = partial(plain_page, connection, database, schedule, states)
                ours_ms, plain_ms = medians_by_turns(took_ms, [ours, plain], turns=7)
                bench.record(
                    f"{work}, {count:,} runs, {kind}", ours_ms, "ms", peers={"plain query": plain_ms}
                )
        store.close()


def plain_page(connection, database, schedule, states):
    query = select(*SMALL_RUN_COLUMNS).where(database.rows_of(runs), runs.c.schedule == schedule)
    query = query.where(runs.c.state.in_(states)).order_by(runs.c.due_us.desc(), runs.c.id.desc())
    return connection.execute(query.limit(PAGE)).all()


def fill(database, count):
    now_us = database.now_us()
    models = [
        RunRecord(run_id(now_us, 0), 0, 2, 0, now_us, "model", task="empty", state=state, finished_us=now_us)
        for state in ("succeeded", "failed")
    ]
    shared = {"namespace": database.namespace, "created_us": now_us}
    database.execute(lambda connection: insert_rows(connection, runs, models, **shared))
    engine = create_engine(database.url, isolation_level="AUTOCOMMIT")
    Filler(engine).history(models[0].id, models[1].id, count, failing_one_in=100)
    engine.dispose()
