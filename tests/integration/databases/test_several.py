"""A list of databases is one whole, fails in parts, and is refused when it has changed."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_wheel import ConfigError, StoreError, every
from celery_wheel.base.ids import partition_of
from celery_wheel.cluster.sql import nodes
from celery_wheel.db import placement
from celery_wheel.db.store import Store
from tests.support import wait_for

NAMES = [f"job {number}" for number in range(12)]
IN_FIRST, IN_SECOND = ([name for name in NAMES if partition_of(name) % 2 == side] for side in (0, 1))


def test_the_client_and_the_commands_show_one_whole(client, fill, command, mariadb_server):
    urls = [mariadb_server.create_database() for _ in range(2)]
    wheel = fill(client(*urls))

    first = wheel.schedules.list(limit=7)
    rest = wheel.schedules.list(limit=7, after=first.next)
    assert [one.name for one in (*first, *rest)] == sorted(NAMES)
    runs = wheel.runs.list()
    assert sorted(run.key for run in runs) == sorted(NAMES)
    assert [wheel.runs.get(run.id) for run in runs] == list(runs)
    assert wheel.overview.count_schedules("active") == len(NAMES)
    assert all(name in command(wheel, "schedules", "list").output for name in (IN_FIRST[0], IN_SECOND[0]))
    versions = json.loads(command(wheel, "migrate", "--json").stdout)["databases"]
    assert [one["url"].rpartition("/")[2] for one in versions] == [url.rpartition("/")[2] for url in urls]


@pytest.mark.parametrize(("down", "fault"), [(0, "cut"), (1, "cut"), (0, "freeze")])
def test_a_new_client_uses_one_database_while_the_other_is_down(
    client, fill, proxy, mariadb_server, down, fault
):
    links = [proxy(mariadb_server.create_database()) for _ in range(2)]
    fill(client(*(link.url for link in links)))
    getattr(links[down], fault)()
    # A client that waited for the frozen one would outlast this test's timeout.
    options = {"connect_args": {"read_timeout": 3600}}
    wheel = client(*(link.url for link in links), wheel_engine_options=options)
    here, there = (IN_SECOND, IN_FIRST) if down == 0 else (IN_FIRST, IN_SECOND)

    wheel.schedules.put(here[0], "tick", every(hours=2))
    wheel.schedules.pause(here[0])
    assert wheel.schedules.get(here[0]).state == "paused"
    assert wheel.cancel(key=here[0])
    assert wheel.runs.get(wheel.delay(wheel.app.tasks["tick"], after=60, key=here[0]).id).state == "waiting"
    links[down].cut()
    for needs_it in (wheel.schedules.list, lambda: wheel.schedules.get(there[0])):
        with pytest.raises(StoreError, match=str(links[down].port)):
            needs_it()


def test_nodes_and_workers_go_on_with_one_database_while_the_other_is_down(
    project, client, proxy, mariadb_server, redis_url
):
    links = [proxy(mariadb_server.create_database()) for _ in range(2)]
    urls = [link.url for link in links]
    source = """
        @app.task(name="tick")
        def tick(name):
            record(name)
    """
    project.write(source, broker_url=redis_url, wheel_url=urls, beat_scheduler="wheel")
    wheel = client(*urls)
    for name in (IN_FIRST[0], IN_SECOND[0]):
        wheel.schedules.put(name, "tick", every(seconds=0.2), args=[name])
    links[0].cut()
    project.beat()
    project.worker()

    wait_for(lambda: len(project.journal(IN_SECOND[0])) > 3, 90)
    assert not project.journal(IN_FIRST[0])
    links[0].heal()
    project.wait_for_journal(IN_FIRST[0])
    links[1].freeze()
    before = len(project.journal(IN_FIRST[0]))
    wait_for(lambda: len(project.journal(IN_FIRST[0])) > before + 5, 20)
    links[1].heal()


def test_a_change_to_all_is_made_in_none_if_one_fails_while_it_waits_for_the_rest(
    client, proxy, mariadb_server
):
    links = [proxy(mariadb_server.create_database()) for _ in range(2)]
    store = client(*(link.url for link in links)).context.store

    def rename(connection, database):
        nodes.update_namespace(connection, database, app="renamed")
        if database.position == 1:
            links[0].cut()

    with pytest.raises(StoreError, match=str(links[0].port)):
        store.transact(store.databases, rename)
    links[0].heal()
    assert store.gather(lambda sql, database: [nodes.check_app(sql, database, None)]) == [None, None]


@pytest.mark.parametrize(
    ("changed", "refusal"),
    [
        ("ba", "was filled as number"),
        ("a", "was filled as number"),
        ("abc", "was filled as number"),
        ("cb", "holds nothing"),
        ("ac", "holds nothing"),
        ("aa", "twice"),
    ],
)
def test_a_changed_list_is_refused_and_the_right_one_still_works(client, fill, files, changed, refusal):
    url = dict(zip("abcd", files, strict=True))
    fill(client(url["a"], url["b"]))

    for _ in range(2):
        with pytest.raises(ConfigError, match=refusal):
            client(*map(url.get, changed)).schedules.list()
    assert len(client(url["a"], url["b"]).schedules.list()) == len(NAMES)


def test_a_database_of_another_store_is_refused(client, fill, files):
    fill(client(*files[:2]))
    fill(client(*files[2:]))

    with pytest.raises(ConfigError, match="another store"):
        client(files[0], files[3]).schedules.list()


def test_an_empty_database_is_not_used_while_the_rest_cannot_vouch_for_it(client, files, tmp_path):
    unreachable = f"sqlite:///{tmp_path}/no such folder/b"

    with pytest.raises(StoreError, match="no such folder"):
        client(files[0], unreachable).schedules.put(IN_FIRST[0], "tick", 60)


def test_check_calls_an_emptied_database_an_error(client, fill, command, files):
    fill(client(*files[:2]))

    assert "holds nothing of the namespace" in command(client(files[0], files[2]), "check", code=1).output


def test_clients_that_start_at_once_found_one_store(client, mariadb_server):
    urls = [mariadb_server.create_database() for _ in range(2)]
    stores = [client(*urls).context.store for _ in range(3)]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda one: one.execute(lambda _: None), [d for s in stores for d in s.databases]))

    assert len({store.id for store in stores}) == 1


def test_a_founding_that_was_interrupted_is_finished(client, fill, files, monkeypatch):
    def insert_into_the_first(connection, *arguments, **shared):
        if connection.engine.url.database not in files[0]:
            raise StoreError("It went down.")
        insert(connection, *arguments, **shared)

    insert = placement.insert_rows
    with monkeypatch.context() as patch:
        patch.setattr(placement, "insert_rows", insert_into_the_first)
        with pytest.raises(StoreError, match="went down"):
            fill(client(*files[:2]))

    assert len(fill(client(*files[:2])).schedules.list()) == len(NAMES)


def test_a_store_finds_its_id_when_another_has_just_set_their_clock(client, files):
    context = client(files[0]).context
    context.store.now_us()
    other = Store(files[:1], context.settings, context.clock)

    assert other.id == context.store.id
    other.close()
