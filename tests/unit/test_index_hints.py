import pytest
from sqlalchemy import make_url, select, update

from celery_wheel.db.engine import open_engine
from celery_wheel.db.queries import using
from celery_wheel.store.schema import metadata, runs


@pytest.mark.parametrize("statement", [select(runs.c.task), update(runs).values(task="x")])
def test_sqlite_reads_the_index_that_is_named_and_not_the_one_that_it_prefers(statement):
    engine = open_engine(make_url("sqlite://"), {"poolclass": None}, lambda: 0, 1)
    named = using(statement, runs).where(
        runs.c.id.in_([str(n) for n in range(100)]), runs.c.state == "sent", runs.c.namespace == "default"
    )
    with engine.connect() as connection:
        metadata.create_all(connection)
        text = named.compile(engine, compile_kwargs={"literal_binds": True})
        (step,) = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {text}")
    engine.dispose()

    assert step.detail.endswith("sqlite_autoindex_celery_wheel_runs_1 (id=?)")
