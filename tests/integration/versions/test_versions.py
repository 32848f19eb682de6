"""The migrations make the declared tables, and what each earlier version wrote can still be used."""

import sqlite3
from contextlib import closing, nullcontext, suppress
from importlib import import_module
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from celery_wheel import StoreError, Wheel
from celery_wheel.db.engine import parse_url
from celery_wheel.db.watchdog import in_background
from celery_wheel.node.maintenance.indexes import IndexBuilder
from celery_wheel.store import migrations, schema
from celery_wheel.store.migrations.indexes import build_missing
from celery_wheel.testing import Timeline
from tests.integration.versions.write_dump import START, WRITTEN_AT, make_app
from tests.support import recording, wait_for

DUMPS = sorted(Path(__file__).parent.glob("*.sql"))


@pytest.fixture
def connection(database_url):
    engine = sa.create_engine(parse_url(database_url), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        yield connection


def definitions(connection):
    """As the database reports them, with collations, defaults and the order of keys."""
    found = sa.MetaData()
    found.reflect(
        connection, only=lambda name, _: name not in (migrations.VERSION_TABLE, migrations.REVISION_TABLE)
    )
    tables = found.tables.values()
    indexes = [sa.schema.CreateIndex(index) for table in tables for index in table.indexes]
    return sorted(str(one.compile(connection)) for one in (*map(sa.schema.CreateTable, tables), *indexes))


@pytest.mark.parametrize(
    "last_words", ["runs_schedule ON", "ADD COLUMN resends", "INTO celery_wheel_version"]
)
def test_the_migrations_make_the_declared_tables_even_after_a_crash(connection, last_words):
    schema.metadata.create_all(connection)
    declared = definitions(connection)
    schema.metadata.drop_all(connection)

    def crash(connection, cursor, statement, *_):
        if last_words in statement:
            raise KeyboardInterrupt

    with connection.engine.connect() as doomed:
        sa.event.listen(doomed, "before_cursor_execute", crash)
        with pytest.raises(KeyboardInterrupt):
            migrations.upgrade(doomed, "here")
    migrations.upgrade(connection, "here")

    assert definitions(connection) == declared


def make_first_tables(connection):
    with Operations.context(MigrationContext.configure(connection)):
        import_module(f"{migrations.__name__}.versions.0001_first_tables").upgrade()
    connection.exec_driver_sql(
        f"CREATE TABLE {migrations.VERSION_TABLE} (version_num VARCHAR(32) PRIMARY KEY)"
    )
    connection.exec_driver_sql(f"INSERT INTO {migrations.VERSION_TABLE} VALUES ('0001')")


def test_the_first_release_goes_on_beside_the_new_tables_and_can_still_start(connection):
    """Its rows name only its own columns, and it refuses any version but its own."""
    make_first_tables(connection)
    released = sa.MetaData()
    released.reflect(connection, only=lambda name, _: name != migrations.VERSION_TABLE)

    def write(number):
        for table in released.tables.values():
            values = {str: str(number), bytes: b"\0", bool: True, int: number}
            connection.execute(table.insert().values({c.name: values[c.type.python_type] for c in table.c}))

    def read():
        return {name: connection.execute(table.select()).all() for name, table in released.tables.items()}

    write(1)
    before = read()
    migrations.upgrade(connection, "here")
    assert read() == before
    write(2)

    assert {len(rows) for rows in read().values()} == {2}
    assert migrations.stored_version(connection) == migrations.HEAD
    assert connection.exec_driver_sql(f"SELECT * FROM {migrations.VERSION_TABLE}").all() == [("0001",)]


def test_a_large_table_on_postgresql_is_indexed_beside_its_writers_even_after_a_crash(postgresql_url):
    engine = sa.create_engine(parse_url(postgresql_url), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    app = recording.make_app(wheel_url=postgresql_url)
    building = "SELECT pid FROM pg_stat_progress_create_index WHERE datname = current_database()"
    with engine.connect() as sql, engine.connect() as writer, closing(Wheel(app).context.store) as store:
        run, (database,) = sql.exec_driver_sql, store.databases
        schema.metadata.create_all(sql)
        declared = definitions(sql)
        schema.metadata.drop_all(sql)
        make_first_tables(sql)
        run(
            "INSERT INTO celery_wheel_runs (namespace, id, partition, rank, attempt, due_us, task, policy, live, "
            "state, created_us) SELECT '', n, 0, 0, 0, 0, '', '', false, '', 0 FROM generate_series(0, 10000) n"
        )
        store.now_us()
        assert migrations.stored_version(sql) == migrations.HEAD
        # A build lasts until the writes that were under way have ended.
        writer.exec_driver_sql("BEGIN; UPDATE celery_wheel_runs SET attempt = 1 WHERE id = '0'")
        first = in_background(lambda: database.execute(build_missing))
        pid = wait_for(lambda: run(building).scalar())
        run("UPDATE celery_wheel_runs SET attempt = 1 WHERE id = '1'")
        assert database.execute(build_missing) is False

        run(f"SELECT pg_terminate_backend({pid})")
        assert isinstance(first.exception(60), StoreError)
        writer.exec_driver_sql("COMMIT")
        wait_for(lambda: not run(building).all())
        builder = IndexBuilder(database, lambda: True)
        wait_for(lambda: builder.step() is None)

        assert definitions(sql) == declared
        assert not run("SELECT FROM pg_index WHERE NOT indisvalid").rowcount


def test_a_migration_that_deadlocks_with_a_running_node_is_run_again(postgresql_url):
    engine = sa.create_engine(parse_url(postgresql_url), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection, engine.connect() as node:
        make_first_tables(connection)
        node.exec_driver_sql("BEGIN; SELECT FROM celery_wheel_partitions FOR UPDATE")
        upgrading = in_background(lambda: migrations.upgrade(connection, "here"))
        waiting = (
            "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'celery_wheel_partitions'::regclass"
        )
        wait_for(lambda: node.exec_driver_sql(waiting).all())
        # The server fails the migration, which has waited longer, unless this machine stalls for a second.
        with suppress(sa.exc.OperationalError):
            node.exec_driver_sql("SELECT FROM celery_wheel_schedules FOR UPDATE")
        node.exec_driver_sql("ROLLBACK")

        upgrading.result(60)
        assert migrations.stored_version(connection) == migrations.HEAD


def test_a_later_revision_that_only_adds_is_accepted(connection):
    migrations.upgrade(connection, "here")
    connection.exec_driver_sql(f"UPDATE {migrations.REVISION_TABLE} SET version_num = '9000'")
    migrations.upgrade(connection, "here")
    assert migrations.stored_version(connection) == "9000"


def test_this_version_has_a_dump():
    assert DUMPS[-1].stem == migrations.HEAD


@pytest.mark.parametrize("dump", DUMPS, ids=lambda path: path.stem)
def test_a_store_of_any_version_opens_whole_and_goes_on(dump, tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "wheel.sqlite3")) as file:
        file.executescript(dump.read_text(encoding="utf-8"))
    monkeypatch.setattr("celery_wheel.testing.timeline.TemporaryDirectory", lambda **_: nullcontext(tmp_path))
    app = make_app()

    with Timeline(app, WRITTEN_AT) as timeline:
        wheel = Wheel(app)
        active = dict.fromkeys(("every", "cron", "crontab", "once", "solar", "custom"), "active")
        assert {one.name: one.state for one in wheel.schedules.list()} == {**active, "paused": "paused"}
        assert wheel.schedules.get("paused").note == "Until the audit."
        runs = {run.key: run for run in wheel.runs.list()}
        assert runs["done"].state == "succeeded"
        assert (runs["broken"].state, runs["broken"].error) == ("failed", "ValueError: no")
        assert list(wheel.workflows.get("flow").steps) == ["first", "then"]
        (flow,) = wheel.workflows.list_runs("flow")
        assert (flow.state, flow.steps["first"].state) == ("running", "succeeded")

        wheel.runs.replay(runs["broken"].id)
        sent = timeline.advance(hours=23)

    firsts = {one.args[0]: f"{one.at:%H:%M}" for one in reversed(sent) if one.args}
    assert firsts == {
        "broken": "14:30",
        "every": "15:00",
        "délai": "15:30",
        "chain": "16:30",
        "countdown": "17:30",
        "once": "18:00",
        "cron": "01:00",
        "crontab": "07:30",
        "solar": "08:43",
    }
    assert [one.kwargs for one in sent if one.args == ["délai"]] == [{"at": START}]
    assert [one.kwargs["video"] for one in sent if not one.args] == [7, 7]
