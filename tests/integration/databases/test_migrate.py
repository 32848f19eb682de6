"""`celery wheel migrate`."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from itertools import count

import pytest
import sqlalchemy as sa

from celery_wheel import ConfigError, ConflictError, StoreError
from celery_wheel.cluster.moving import rows as moving_rows
from celery_wheel.cluster.moving.move import StoreMove
from celery_wheel.cluster.rules.nodes import NodeStatus, StoredNode
from celery_wheel.cluster.sql import nodes
from celery_wheel.db.engine import parse_url
from celery_wheel.runs.sql import keys
from celery_wheel.store import migrations, schema
from tests.support import wait_for


class KilledError(Exception):
    pass


def to(*urls):
    return ["migrate", *(f"--to={url}" for url in urls)]


def contents(wheel):
    """The store's id and every row, each of which must be in its partition's database."""
    store, rows, whole = wheel.context.store, [], {}
    for database in store.databases:
        with database.connect() as connection:
            for table in moving_rows.TABLES:
                found = connection.execute(sa.select(table).where(database.rows_of(table))).all()
                if table in moving_rows.PARTITIONED:
                    assert {row.partition for row in found} <= set(store.partitions_of(database))
                    rows += [repr((table.name, *row)) for row in found]
                else:
                    graphs = {row.name: (row.version, row.graph) for row in found}
                    assert whole.setdefault(table.name, graphs) == graphs
    return store.id, sorted(rows), whole


def start(wheel, *urls, watch=lambda description: None, **options):
    """`watch` hears of each stage as it begins."""

    def progress(description, total):
        watch(description)
        return nullcontext(lambda done: None)

    with closing(
        StoreMove(wheel.context.store, urls, wheel.context.settings, progress, keys.index_holders, **options)
    ) as move:
        return move.run()


def interrupt(wheel, *urls):
    def watch(description):
        if description == "Copying celery_wheel_schedules":
            raise KilledError

    with pytest.raises(KilledError):
        start(wheel, *urls, watch=watch)


def test_migrate_makes_the_tables_and_says_their_version(client, command, files):
    assert f"version {migrations.HEAD}" in command(client(files[0]), "migrate").output
    assert "its tables have version" in command(client(files[0]), "check").output


def test_adopt_gives_every_database_to_a_renamed_app(client, command, files):
    command(client(*files[:2]), "migrate", "--adopt")
    renamed = client(*files[:2], name="store")
    assert "belongs to the app 'shop'" in command(renamed, "check", code=1).output

    assert json.loads(command(renamed, "migrate", "--adopt", "--json").stdout)["adopted_by"] == "store"
    command(renamed, "check")
    assert "no name" in command(client(*files[:2], name="__main__"), "migrate", "--adopt", code=1).output


def test_a_table_either_moves_or_is_known_to_stay():
    staying = set(schema.metadata.sorted_tables) - set(moving_rows.TABLES)

    assert staying == {
        schema.namespaces,
        schema.nodes,
        schema.workers,
        schema.samples,
        schema.groups,
        schema.key_locks,
    }


def test_the_data_goes_whole_through_every_kind_of_database(
    client, fill, command, files, mariadb_server, postgresql_url
):
    one, two = (mariadb_server.create_database() for _ in range(2))
    old = [files[0]]
    before, neighbour = contents(fill(client(*old))), contents(fill(client(one, wheel_namespace="other")))

    for new in ([one], [two, one, postgresql_url], [postgresql_url, one], [files[0]]):
        start(client(*old), *new, chunk_rows=50)
        result = command(client(*old), "migrate", "--to-env=NEW", "--json", env={"NEW": " ".join(new)})
        assert json.loads(result.stdout)["rows"]["celery_wheel_runs"] == 12
        assert contents(client(*new)) == before
        with pytest.raises(ConfigError, match="Set wheel_url to the"):
            client(*old).schedules.list()
        old = new
    assert contents(client(one, wheel_namespace="other")) == neighbour


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.soak)])
def test_a_move_that_is_killed_at_any_write_resumes(client, fill, files, monkeypatch, stride):
    client = partial(client, lease_s=0)
    old, new = files[:2], [files[2], files[0]]
    before = contents(fill(client(*old)))
    client(files[2], wheel_namespace="other").context.store.now_us()
    # Each database stays open, so that its copy can be put back quickly.
    live = [sqlite3.connect(parse_url(url).database) for url in files[:3]]
    saved = [sqlite3.connect(":memory:") for _ in live]
    for source, copy in zip(live, saved, strict=True):
        source.backup(copy)
    write = StoreMove._write

    for fatal in count(step=stride):
        writes = count()

        def write_or_die(*arguments, writes=writes, fatal=fatal):
            if next(writes) == fatal:
                raise KilledError
            write(*arguments)

        with monkeypatch.context() as patch, suppress(KilledError):
            patch.setattr(StoreMove, "_write", write_or_die)
            start(client(*old), *new)
            break
        for urls in (old, new):
            with suppress(StoreError, ConfigError):
                assert contents(client(*urls)) == before
        start(client(*old), *new)
        assert contents(client(*new)) == before
        for target, copy in zip(live, saved, strict=True):
            copy.backup(target)
    assert fatal > 15
    for connection in (*live, *saved):
        connection.close()


def test_a_key_that_was_used_again_is_still_held_after_a_move(client, command, files, mariadb_url):
    wheel = client(mariadb_url)
    engine, tick = sa.create_engine(mariadb_url, poolclass=sa.NullPool), wheel.app.tasks["tick"]
    wheel.delay(tick, after=3600, key="order")
    wheel.cancel(key="order")
    with engine.begin() as connection:
        again = wheel.delay(tick, after=3600, key="order", connection=connection)

    command(wheel, *to(files[0]))

    assert client(files[0]).delay(tick, after=3600, key="order").id == again.id


def test_repeating_a_finished_move_changes_nothing(client, fill, command, files):
    command(fill(client(files[0])), *to(*files[:2]))
    after = contents(fill(client(*files[:2]), 20))

    command(client(files[0]), *to(*files[:2]))

    assert contents(client(*files[:2])) == after


def test_a_cancelled_move_opens_the_old_list_and_leaves_nothing_stale(client, fill, command, files):
    before = contents(fill(client(*files[:2])))
    interrupt(client(*files[:2]), *files[:3])
    with pytest.raises(StoreError, match="being moved"):
        client(*files[:2]).schedules.list()
    assert "another list" in command(client(*files[:2]), *to(files[3]), code=1).output

    command(client(*files[:2]), "migrate", "--cancel")

    wheel = client(*files[:2])
    assert contents(wheel) == before
    assert all(wheel.cancel(key=run.key) for run in wheel.runs.list())
    after = contents(wheel)
    command(wheel, *to(*files[:3]))
    assert contents(client(*files[:3])) == after


def test_nothing_that_a_busy_client_was_promised_is_lost(client, mariadb_server):
    one, two = (mariadb_server.create_database() for _ in range(2))
    writer, accepted = client(one), set()

    def write():
        with suppress(StoreError):
            while True:
                accepted.add(writer.delay(writer.app.tasks["tick"], after=3600).id)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        wait_for(lambda: accepted or writing.done())
        start(client(one), one, two)
        writing.result()

    stored = client(one, two).context.store.gather(
        lambda sql, _: sql.scalars(sa.select(schema.runs.c.id)).all()
    )
    assert accepted <= set(stored)
    with pytest.raises(StoreError, match="Set wheel_url"):
        writer.delay(writer.app.tasks["tick"], after=3600)


def test_a_write_that_lands_after_the_move_is_not_reported_as_done(client, fill, files):
    database = fill(client(files[0])).context.store.databases[0]

    with pytest.raises(StoreError, match="has moved"):
        database.execute(lambda connection: start(client(files[0]), files[1]))


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_a_move_waits_for_a_callers_open_transaction(client, files, request, kind):
    url = request.getfixturevalue(f"{kind}_url")
    wheel, engine = client(url), sa.create_engine(url, poolclass=sa.NullPool)

    with engine.begin() as connection:
        run = wheel.delay(wheel.app.tasks["tick"], after=3600, connection=connection)
        with pytest.raises(StoreError, match="Open transactions must end"):
            start(wheel, files[0], writers_wait_s=1)
    with engine.begin() as connection, pytest.raises(StoreError, match="being moved"):
        wheel.delay(wheel.app.tasks["tick"], after=3600, connection=connection)
    start(wheel, files[0])

    assert [one.id for one in client(files[0]).runs.list()] == [run.id]


def test_a_move_waits_for_a_transaction_that_began_just_after_sqlite_was_closed(client, files):
    wheel, accepted = client(files[0], lease_s=3600), []
    wheel.schedules.list()

    with sa.create_engine(files[0], poolclass=sa.NullPool).begin() as connection:

        def write(stage):
            if stage == "Waiting for writers":
                accepted.append(wheel.delay(wheel.app.tasks["tick"], after=3600, connection=connection).id)

        with pytest.raises(StoreError, match="Open transactions must end"):
            start(client(files[0]), files[1], watch=write, writers_wait_s=0)
    start(client(files[0]), files[1])

    assert accepted
    assert [one.id for one in client(files[1]).runs.list()] == accepted


def test_a_second_process_takes_a_move_over(client, fill, files):
    before = contents(fill(client(files[0])))

    def watch(description):
        if description == "Copying celery_wheel_runs":
            start(client(files[0]), files[1])

    with pytest.raises(ConflictError, match="taken over"):
        start(client(files[0]), files[1], watch=watch)
    assert contents(client(files[1])) == before


def test_a_copy_that_lacks_rows_is_not_switched_to(client, fill, command, files, monkeypatch):
    before, scan = contents(fill(client(files[0]))), moving_rows.scan
    with monkeypatch.context() as patch:
        patch.setattr(moving_rows, "scan", lambda *a, **k: (rows[1:] for rows in scan(*a, **k)))
        assert "other counts" in command(client(files[0]), *to(files[1]), code=1).output

    command(client(files[0]), "migrate", "--cancel")
    assert contents(client(files[0])) == before


def test_a_live_node_stops_a_move(client, command, files):
    wheel = client(files[0])
    database, now_us = wheel.context.store.databases[0], wheel.context.store.now_us()
    node = StoredNode("beat@one", now_us, now_us, now_us, now_us * 2, 0, NodeStatus())
    database.execute(lambda connection: nodes.heartbeat(connection, database, node))

    assert "in use by node beat@one" in command(wheel, *to(files[1]), code=1).output


def test_a_wrong_target_is_refused_and_the_old_list_stays_open(client, fill, command, files, tmp_path):
    before = contents(fill(wheel := client(files[0])))
    fill(client(files[1]))
    wheel.context.store.close()
    shutil.copy(parse_url(files[0]).database, parse_url(files[2]).database)
    refusals = {
        "same list": [files[0]],
        "another store": [files[1]],
        "a copy of this store": [files[2]],
        "are one database": [files[3], files[3].replace("/d.", "/./d.")],
        "--to is not a URL": ["nonsense"],
        "unable to open": [f"sqlite:///{tmp_path}/no such folder/b"],
    }

    for refusal, urls in refusals.items():
        assert refusal in command(client(files[0]), *to(*urls), code=1).output
        assert contents(client(files[0])) == before
