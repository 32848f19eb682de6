"""What the store promises, on every database."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from celery_wheel import ConfigError, StoreError
from celery_wheel.base.clock import Clock
from celery_wheel.base.ids import PARTITIONS, partition_of
from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.sql import partitions
from celery_wheel.db import due
from celery_wheel.db.due import Scope
from celery_wheel.db.engine import parse_url
from celery_wheel.db.store import Store
from celery_wheel.node.firing.advancing import ScheduleUpdate, advance_schedules
from celery_wheel.node.firing.probe import probe
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.rules.definition import Definition
from celery_wheel.schedules.rules.stored import Draft, StoredSchedule
from celery_wheel.schedules.rules.timetable import Progress
from celery_wheel.settings import Settings
from celery_wheel.store import migrations, schema


@pytest.fixture
def open_store(database_url):
    opened = []

    def open_store(**settings):
        opened.append(Store([database_url], Settings(**settings), Clock()))
        return opened[-1]

    yield open_store
    for store in opened:
        store.close()


@pytest.fixture
def database(open_store):
    return open_store().databases[0]


@pytest.fixture
def plain(database_url):
    """A connection such as the app's own."""
    engine = sa.create_engine(parse_url(database_url), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection
    engine.dispose()


def add(database, *names, period_s=60, rank=2):
    """Each is first due `period_s` after the start of 1970."""
    definitions = [
        Definition(name, "t", f'{{"every":{period_s}}}', "{}", "[[],{},{}]", rank) for name in names
    ]
    new = [StoredSchedule.create(Draft(definition), 0) for definition in definitions]
    database.transact(lambda connection: schedules.insert(connection, database, new, 0))
    return new


def candidates(database, scope, until_s):
    with database.connect() as connection:
        found = due.candidates(connection, database, schema.schedules, scope, until_s * SECOND_US, range(100))
    return [name for name, _ in found]


def test_processes_that_start_at_once_agree_on_one_store(project, database_url, open_store):
    project.write(wheel_url=database_url)
    program = "from celery_wheel import Wheel; print(Wheel(app).context.store.id)"

    with ThreadPoolExecutor(3) as pool:
        ids = set(pool.map(lambda _: project.python(program).stdout.strip(), range(3)))

    assert ids == {open_store().id}


def test_the_version_can_be_read_while_another_process_changes_its_table(mariadb_url):
    engine = sa.create_engine(mariadb_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as reader, engine.connect() as changer, ThreadPoolExecutor(1) as pool:
        migrations.upgrade(reader, "the database")
        # With any lock in hand, MariaDB fails a DESCRIBE that it would otherwise let wait.
        reader.exec_driver_sql("SELECT GET_LOCK(DATABASE(), 1)")
        rebuild = f"RENAME TABLE {migrations.REVISION_TABLE} TO aside, aside TO {migrations.REVISION_TABLE}"
        changes = pool.submit(lambda: [changer.exec_driver_sql(rebuild) for _ in range(50)])
        versions = {migrations.stored_version(reader)}
        while not changes.done():
            versions.add(migrations.stored_version(reader))

    changes.result()
    assert versions <= {"0001", migrations.HEAD}


def test_the_tables_sit_beside_an_apps_own_and_its_alembic_history(plain, open_store):
    plain.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)")
    plain.exec_driver_sql("INSERT INTO alembic_version VALUES ('theirs')")

    open_store().now_us()

    assert plain.exec_driver_sql("SELECT * FROM alembic_version").all() == [("theirs",)]
    others = {name for name in sa.inspect(plain).get_table_names() if not name.startswith("celery_wheel_")}
    assert others == {"alembic_version"}


def test_a_newer_schema_is_refused(plain, open_store):
    open_store().now_us()
    plain.exec_driver_sql(f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9000'")

    with pytest.raises(ConfigError, match=r"version 9000.*Upgrade celery_wheel"):
        open_store().now_us()


def test_names_compare_byte_for_byte_and_come_back_whole(database):
    names = ["report", "Report", "report ", "repört", "ß", "ss", "🎬", "🎥", "a'%s\\", "x" * 255]
    stored = add(database, *names)

    with database.connect() as connection:
        assert [schedules.load(connection, database, [name]) for name in names] == [[one] for one in stored]


def test_namespaces_do_not_see_each_other(open_store):
    ours, theirs = open_store(), open_store(namespace="Default")
    add(ours.databases[0], "ours")
    add(theirs.databases[0], "theirs")

    assert candidates(ours.databases[0], Scope(), 60) == ["ours"]
    assert ours.id != theirs.id


def test_what_is_due_comes_by_rank_and_then_by_time(database):
    add(database, "low", period_s=10, rank=3)
    add(database, "later", period_s=30)
    add(database, "sooner", period_s=20)
    add(database, "critical", period_s=40, rank=0)
    add(database, "not yet", period_s=41, rank=0)

    assert candidates(database, Scope(), 40) == ["critical", "sooner", "later", "low"]
    assert candidates(database, Scope(ranks=1), 40) == ["critical"]
    assert candidates(database, Scope(frozenset([partition_of("later")])), 40) == ["later"]
    with database.connect() as connection:
        outlooks = probe(connection, database, Scope(), 40 * SECOND_US).outlooks
    assert outlooks == {schema.schedules: (4, 10 * SECOND_US), schema.runs: (0, None)}


@pytest.mark.parametrize("count", [1, 150])
def test_advancing_changes_progress_alone_whether_or_not_many_step_alike(database, count):
    names = [f"it's {number:03d}%" for number in range(count)]
    stored = add(database, *names, "other")

    def advance(progress_of):
        before = database.execute(lambda connection: schedules.load(connection, database, names))
        advances = [
            ScheduleUpdate(one.definition.name, one.progress, progress_of(number), "active", 7)
            for number, one in enumerate(before)
        ]
        database.transact(lambda connection: advance_schedules(connection, database, advances))

    advance(lambda number: Progress(2, 1, number, 0, 1))
    advance(lambda number: Progress(7, None, number + 5, 4, 3))

    advanced = [one._replace(progress=Progress(7, None, n + 5, 4, 3)) for n, one in enumerate(stored[:-1])]
    with database.connect() as connection:
        assert schedules.load(connection, database, [*names, "other"]) == [*advanced, stored[-1]]


def test_taking_a_partition_fences_its_former_owner(database):
    first = database.transact(
        lambda connection: partitions.take(connection, database, range(PARTITIONS), "first")
    )
    database.transact(lambda connection: partitions.take(connection, database, [3, 200], "second"))

    assert database.transact(lambda connection: partitions.fence(connection, database, first)).lost == {
        3,
        200,
    }


def test_a_takeover_waits_for_the_transaction_that_passed_the_fence(open_store):
    old, new = open_store().databases[0], open_store().databases[0]
    epochs = old.transact(lambda connection: partitions.take(connection, old, [1], "old"))
    new.now_us()
    order = []

    def take_over():
        new.transact(lambda connection: partitions.take(connection, new, [1], "new"))
        order.append("taken")

    def commit(connection):
        assert not partitions.fence(connection, old, epochs).lost
        rival.start()
        rival.join(0.3)
        order.append("committed")

    rival = threading.Thread(target=take_over)
    old.transact(commit)
    rival.join()

    assert order == ["committed", "taken"]


def test_a_transaction_that_fails_leaves_nothing_behind(database):
    def work(connection):
        partitions.take(connection, database, [1], "node")
        connection.exec_driver_sql("SELECT * FROM no_such_table")

    with pytest.raises(StoreError, match="no_such_table"):
        database.transact(work)

    assert database.execute(lambda connection: partitions.owners(connection, database)) == {}


@pytest.mark.parametrize(
    "url",
    [
        "mysql://u:hunter2@127.0.0.1:1/d",
        "postgres://u@127.0.0.1:1/d?password=hunter2",
        "mysql://u:x@hunter2@h/d",
        "u:hunter2",
    ],
)
def test_an_error_never_shows_the_password(url):
    with pytest.raises((StoreError, ConfigError)) as raised:
        Store([url], Settings(), Clock()).now_us()

    assert "hunter2" not in str(raised.getrepr(style="native"))
