"""Fixtures for private servers and real processes. docs/development.md lists them."""

import contextlib
import fcntl
import gc
import pickle

import pytest
from celery.result import AsyncResult

from tests.support import PostgreSQL, Project, Proxy, RabbitMQ, Redis, Watcher, ZooKeeper, mysql_family
from tests.support.reaper import run_folder

_PROJECT = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--only-mysql", action="store_true", help="run only tests that use the MariaDB fixtures")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--only-mysql"):
        items[:] = [item for item in items if "mariadb_server" in item.fixturenames or "mariadb" in item.name]


def pytest_configure():
    # Before xdist starts its workers, so that they share the folder and their servers outlast them.
    run_folder()
    # A result unsubscribes when it is freed. Once its Redis has stopped, that would stall a later test for long.
    del AsyncResult.__del__


def pytest_collection_finish():
    # Otherwise each full collection walks every module, while nodes in this process miss their heartbeats.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    project = item.stash.get(_PROJECT, None)
    if report.failed and project is not None:
        for process in project.processes:
            report.sections.append((f"{process.log_path.name} (exit: {process.returncode})", process.tail()))
    return report


def _shared(server_class):
    """The run's one server of this class, started by whichever xdist worker asks first."""
    with (run_folder() / f"{server_class.__name__}.shared").open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if pickled := file.read():
            return pickle.loads(pickled)
        server = server_class().start()
        pickle.dump(server, file)
        return server


# Other tests are using these four at the same time. To stop or freeze a server, start your own.


@pytest.fixture(scope="session")
def mariadb_server():
    return _shared(mysql_family())


@pytest.fixture(scope="session")
def postgresql_server():
    return _shared(PostgreSQL)


@pytest.fixture(scope="session")
def rabbitmq_server():
    return _shared(RabbitMQ)


@pytest.fixture(scope="session")
def zookeeper_server():
    return _shared(ZooKeeper)


@pytest.fixture
def redis_server():
    """Redis starts in milliseconds, so each test has its own and may stop it."""
    with Redis() as server:
        yield server


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'wheel.sqlite3'}"


@pytest.fixture
def mariadb_url(mariadb_server):
    return mariadb_server.create_database()


@pytest.fixture
def postgresql_url(postgresql_server):
    url = postgresql_server.create_database()
    yield url
    # Each takes 7 MB, and a visit from autovacuum every minute.
    postgresql_server.execute(f"DROP DATABASE IF EXISTS {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "mariadb", "postgresql"])
def database_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture
def rabbitmq_url(rabbitmq_server):
    url = rabbitmq_server.create_vhost()
    yield url
    rabbitmq_server.delete_vhost(url)


@pytest.fixture(params=["redis", "rabbitmq"])
def broker_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def zookeeper_hosts(zookeeper_server):
    return zookeeper_server.create_chroot()


@pytest.fixture
def closing():
    """Enters a context manager, such as a server of the test's own, and leaves it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def proxy(closing):
    """Makes a `Proxy` that is closed when the test ends."""
    return lambda target, **options: closing(Proxy(target, **options))


@pytest.fixture
def watch(closing):
    """Makes a `Watcher` that is closed when the test ends."""
    return lambda broker_url, *queues, **options: closing(Watcher(broker_url, *queues, **options))


@pytest.fixture
def project(request, tmp_path):
    with Project(tmp_path) as project:
        request.node.stash[_PROJECT] = project
        yield project
